"""Comparing a final answer with the key, which is the right answer that the data gives.

An answer is right if it has the key's value and leaves no more arithmetic undone than the key
does. Numbers and words are compared here, and formulas by math-verify.
"""

import functools
import re
from collections.abc import Sequence
from decimal import Decimal
from fractions import Fraction
from typing import Any

import numpy as np

from megatron_rl.rollout.grading import formulas
from megatron_rl.rollout.grading.final_answer import boxed_answers, formulas_in
from megatron_rl.rollout.grading.notation import (
    LONGEST_FORMULA,
    Number,
    have_different_units,
    normalize,
    read_number,
    without_fonts,
    without_labels,
)
from megatron_rl.rollout.grading.restatements import CHOICE, is_rounded

# How pandas and spreadsheets write a float that a person would type in another way.
_FLOAT_IN_A_TABLE = re.compile(r"-?(0|[1-9]\d*)\.0+|-?[1-9](\.\d+)?[eE][-+]\d{1,3}")
# math-verify reads letters as a product, which would make `east` equal to `seat`.
_WORDS = re.compile(r"no|[a-z][a-z ]{2,}", re.IGNORECASE)
_CHOICE_AND_ITS_TEXT = re.compile(r"\(?([A-J])[).:] (?!,|.*\b(?:[A-J][).:]|or\b))(.+)")
# Each of these has a part that must agree, and a part that one side may leave out.
_WITH_A_BASE = re.compile(r"([1-9]\d*|\d[\dA-F]*(?= ?_))(?: ?_ ?\{?(\d+)\}?)?")
_TIME_OF_DAY = re.compile(r"0?(\d\d?:[0-5]\d)(?: ?([ap])\.? ?m\.?)?", re.IGNORECASE)
_OR = re.compile(r"\\text\{ ?or ?\}")
_EQUALS = re.compile(r"(?<![<>!])=")


def spellings_of(key: Any) -> list[str]:
    """Return the texts that stand for a cell of the data, with the plainest first.

    The type that a file format gives to a cell must not matter. So the float 27.0 and the text
    "27.0" of a CSV file are both spelled 27 or 27.0. Other text, such as 007 or 3.10, has only
    the spelling that it was typed in.
    """
    text = str(key).strip()
    if text in ("True", "False", "TRUE", "FALSE"):
        return [text, text.capitalize(), text.lower()]
    if isinstance(key, float) and len(text) > 16 and not key.is_integer():
        # A column of float32 turns 0.1 into 0.10000000149011612.
        text = str(np.float32(key)) if float(np.float32(key)) == key else text
    if _FLOAT_IN_A_TABLE.fullmatch(text):
        return [re.sub(r"\.0+$", "", format(Decimal(text), "f")), text]
    return [text]


def formula_of(key: Any) -> str:
    """Return the answer in a key that may be a whole solution, with a box or GSM8K's `####`."""
    text = spellings_of(key)[0].rpartition("####")[2]
    return ", ".join(dict.fromkeys(boxed_answers(text))) or text.strip()


def can_compare_by_value(key: Any) -> bool:
    """Return whether `is_right` can read this key. If not, only its own spelling is right."""
    formula = normalize(formula_of(key))
    is_plain = read_number(formula) or _WORDS.fullmatch(without_fonts(formula))
    return bool(is_plain) or formulas.parse(without_labels(formula)) is not None


def is_right(answers: Sequence[str], key: str, question: str = "") -> bool:
    """Return whether a response's final answers are right.

    Several answers are right if each of them is, or if the key is the list of them all. One that
    is in another unit than the first, as in "90 minutes or 1.5 hours", is not graded.

    Args:
        answers: What `final_answers` found in the response.
        key: What `formula_of` found in the data.
        question: The prompt's text. A formula that is copied from it is not right, unless the key
            is written in the same way.
    """
    distinct = list(dict.fromkeys(answers))
    if not distinct or "" in distinct:  # An empty one was begun and never finished.
        return False
    if _is_equal(", ".join(distinct), key, question):
        return True
    first, *others = [part for answer in distinct for part in _OR.split(answer)]
    return _is_equal(first, key, question) and all(
        have_different_units(first, other) or _is_equal(other, key, question) for other in others
    )


@functools.lru_cache(maxsize=4096)  # The responses of a group often give the same answer.
def _is_equal(answer: str, key: str, question: str) -> bool:
    if max(len(answer), len(key)) > LONGEST_FORMULA:
        return answer.strip() == key
    answer = normalize(answer)
    key = normalize(key)
    if not answer or not answer.isprintable():
        return False
    if answer == key:
        return True

    plain_key = without_fonts(key)
    if choice := _CHOICE_AND_ITS_TEXT.fullmatch(without_fonts(answer)):
        part = choice[1] if CHOICE.fullmatch(plain_key) else choice[2]
        if _is_equal(part, key, question):
            return True
    if _WORDS.fullmatch(plain_key):
        words = without_fonts(answer).strip("!\"'`()")
        return words.replace(" ", "").casefold() == plain_key.replace(" ", "").casefold()
    for form in (CHOICE, _WITH_A_BASE, _TIME_OF_DAY):
        answer_parts = form.fullmatch(without_fonts(answer).replace(" : ", ":"))
        key_parts = form.fullmatch(plain_key.replace(" : ", ":"))
        if answer_parts and key_parts:
            pairs = zip(answer_parts.groups(), key_parts.groups(), strict=True)
            return all(given.lower() == right.lower() for given, right in pairs if given and right)
    results = [answer] if _EQUALS.search(key) else _results_of(answer)
    return any(_has_the_value(result, key, question) for result in results)


def _results_of(answer: str) -> list[str]:
    r"""Return what a calculation arrives at: 18 for `9 * 2 = 18`.

    Both sides of `\frac{1}{3} \approx 0.33` are results, but only the right one of `17 \approx 18`.
    """
    *earlier, last = _EQUALS.split(answer)
    if re.search(r",(?!\d{3})|;|\b(or|and)\b", "=".join(earlier[1:])):
        return [answer]  # This is a list of equations, as in `x = 17 or x = 18`.
    exact, _, rounded = (side.strip() for side in last.rpartition(r"\approx"))
    return [rounded, exact] if is_rounded(exact, rounded) else [rounded]


def _has_the_value(answer: str, key: str, question: str) -> bool:
    if key_number := read_number(key, bare_letters_are_units=False):
        number = read_number(answer)
        if number is None or have_different_units(answer, key):
            return False
        return (number.is_reduced or not key_number.is_reduced) and _are_equal(number, key_number)

    answer = without_labels(answer)
    key = without_labels(key)
    if _without_spaces(answer) == _without_spaces(key):
        return True
    if number := read_number(answer, bare_letters_are_units=False):
        value = formulas.value_of(key)
        if not number.is_reduced:
            return False
        if value is not None and number.rounding_error:
            return _are_equal(number, Number(value))
    elif _without_spaces(answer) in _formulas_of(question):
        return False
    return formulas.are_equal(answer, key)


def _are_equal(first: Number, second: Number) -> bool:
    """Compare two numbers. If only one is a percentage, then 25% equals both 25 and 0.25."""
    if first.is_percentage and not second.is_percentage:
        return _are_equal(second, first)
    factors = [Fraction(1)]
    if second.is_percentage and not first.is_percentage:
        factors.append(Fraction(1, 100))
    return any(
        abs(first.value - factor * second.value)
        <= max(first.rounding_error, factor * second.rounding_error)
        for factor in factors
    )


def _formulas_of(question: str) -> set[str]:
    return {_without_spaces(normalize(formula)) for formula in formulas_in(question)}


def _without_spaces(formula: str) -> str:
    """Remove the spaces, except between digits: 1 1/2 is not 11/2."""
    return re.sub(r"(?<!\d) | (?!\d)", "", formula)
