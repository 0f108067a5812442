"""Compare a response's final answer with the reference, which is the data's correct answer.

An answer is correct if it has the reference's value, and leaves no more arithmetic undone than the
reference does. Numbers and words are compared here, and formulas by math-verify.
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

# This matches a float as pandas and spreadsheets write it, such as 27.0 for 27 or 2e-05.
_FLOAT_IN_A_TABLE = re.compile(r"-?(0|[1-9]\d*)\.0+|-?[1-9](\.\d+)?[eE][-+]\d{1,3}")
# math-verify reads letters as a product, which would make `east` equal to `seat`.
_WORDS = re.compile(r"no|[a-z][a-z ]{2,}", re.IGNORECASE)
_CHOICE_AND_ITS_TEXT = re.compile(r"\(?([A-J])[).:] (?!,|.*\b(?:[A-J][).:]|or\b))(.+)")
# These two patterns have a part that must agree, and a part that either side may leave out: the
# base of a number such as 52_8, and the "p.m." of a time.
_WITH_A_BASE = re.compile(r"([1-9]\d*|\d[\dA-F]*(?= ?_))(?: ?_ ?\{?(\d+)\}?)?")
_TIME_OF_DAY = re.compile(r"0?(\d\d?:[0-5]\d)(?: ?([ap])\.? ?m\.?)?", re.IGNORECASE)
_OR = re.compile(r"\\text\{ ?or ?\}")
_EQUALS = re.compile(r"(?<![<>!])=")


def accepted_spellings(reference: Any) -> list[str]:
    """Return the texts that count as an exact match of a reference answer, the plainest first.

    The type that a file format gives to a cell must not matter. So the float 27.0 and the text
    "27.0" from a CSV file both give "27" and "27.0". Other text, such as 007 or 3.10, is matched
    only as it was typed.

    Args:
        reference: A cell of the `answer` column: a string, a number or a boolean.
    """
    text = str(reference).strip()
    if text in ("True", "False", "TRUE", "FALSE"):
        return [text, text.capitalize(), text.lower()]
    if isinstance(reference, float) and len(text) > 16 and not reference.is_integer():
        # A column of float32 turns 0.1 into 0.10000000149011612.
        text = str(np.float32(reference)) if float(np.float32(reference)) == reference else text
    if _FLOAT_IN_A_TABLE.fullmatch(text):
        return [re.sub(r"\.0+$", "", format(Decimal(text), "f")), text]
    return [text]


def reference_formula(reference: Any) -> str:
    """Return the final answer in a cell of the `answer` column, as text.

    The cell may hold a whole solution that ends in a box or in GSM8K's `####`.
    """
    text = accepted_spellings(reference)[0].rpartition("####")[2]
    return ", ".join(dict.fromkeys(boxed_answers(text))) or text.strip()


def can_compare_by_value(reference: Any) -> bool:
    """Return whether a cell of the `answer` column can be read as a number, words or a formula.

    If it cannot, only an answer that is written in the same way will be rewarded.
    """
    formula = normalize(reference_formula(reference))
    is_plain = read_number(formula) or _WORDS.fullmatch(without_fonts(formula))
    return bool(is_plain) or formulas.parse(without_labels(formula)) is not None


def is_correct(answers: Sequence[str], reference: str, question: str = "") -> bool:
    """Return whether a response's final answers match the reference.

    Several answers are correct if each of them is, or if the reference is the list of them all. An
    answer in another unit than the first, as in "90 minutes or 1.5 hours", is not graded.

    Args:
        answers: What `final_answers` found in the response.
        reference: What `reference_formula` found in the data.
        question: The prompt's text. A formula that is copied from it is not correct, unless the
            reference is written in the same way.
    """
    distinct = list(dict.fromkeys(answers))
    if not distinct or "" in distinct:  # An empty answer was begun and never finished.
        return False
    if _is_equal(", ".join(distinct), reference, question):
        return True
    # The answers are not the reference's list, so each of them must be correct by itself.
    first, *others = [part for answer in distinct for part in _OR.split(answer)]
    return _is_equal(first, reference, question) and all(
        have_different_units(first, other) or _is_equal(other, reference, question)
        for other in others
    )


@functools.lru_cache(maxsize=4096)  # The responses of a group often give the same answer.
def _is_equal(answer: str, reference: str, question: str) -> bool:
    """Return whether one answer matches the reference, as a choice, as words or by value."""
    if max(len(answer), len(reference)) > LONGEST_FORMULA:
        return answer.strip() == reference
    answer = normalize(answer)
    reference = normalize(reference)
    if not answer or not answer.isprintable():
        return False
    if answer == reference:
        return True

    plain_reference = without_fonts(reference)
    if choice := _CHOICE_AND_ITS_TEXT.fullmatch(without_fonts(answer)):
        part = choice[1] if CHOICE.fullmatch(plain_reference) else choice[2]
        if _is_equal(part, reference, question):
            return True
    if _WORDS.fullmatch(plain_reference):
        words = without_fonts(answer).strip("!\"'`()")
        return words.replace(" ", "").casefold() == plain_reference.replace(" ", "").casefold()
    for form in (CHOICE, _WITH_A_BASE, _TIME_OF_DAY):
        answer_parts = form.fullmatch(without_fonts(answer).replace(" : ", ":"))
        reference_parts = form.fullmatch(plain_reference.replace(" : ", ":"))
        if answer_parts and reference_parts:
            pairs = zip(answer_parts.groups(), reference_parts.groups(), strict=True)
            return all(
                given.lower() == expected.lower() for given, expected in pairs if given and expected
            )
    results = [answer] if _EQUALS.search(reference) else _results_of(answer)
    return any(_has_same_value(result, reference, question) for result in results)


def _results_of(answer: str) -> list[str]:
    r"""Return the results of a calculation, such as 18 for `9 * 2 = 18`.

    Both sides of `\frac{1}{3} \approx 0.33` are results. In `17 \approx 18` only the right side is,
    since it is not a rounding of the left.
    """
    *earlier, last = _EQUALS.split(answer)
    if re.search(r",(?!\d{3})|;|\b(or|and)\b", "=".join(earlier[1:])):
        return [answer]  # This is a list of equations, as in `x = 17 or x = 18`.
    exact, _, rounded = (side.strip() for side in last.rpartition(r"\approx"))
    return [rounded, exact] if is_rounded(exact, rounded) else [rounded]


def _has_same_value(answer: str, reference: str, question: str) -> bool:
    """Return whether a normalized answer has the reference's value, and is fully worked out."""
    if reference_number := read_number(reference, bare_letters_are_units=False):
        number = read_number(answer)
        if number is None or have_different_units(answer, reference):
            return False
        return (number.is_reduced or not reference_number.is_reduced) and _numbers_are_equal(
            number, reference_number
        )

    answer = without_labels(answer)
    reference = without_labels(reference)
    if _without_spaces(answer) == _without_spaces(reference):
        return True
    if number := read_number(answer, bare_letters_are_units=False):
        value = formulas.value_of(reference)
        if not number.is_reduced:
            return False
        if value is not None and number.rounding_error:
            return _numbers_are_equal(number, Number(value))
    elif _without_spaces(answer) in _formulas_of(question):
        return False
    return formulas.are_equal(answer, reference)


def _numbers_are_equal(first: Number, second: Number) -> bool:
    """Return whether two numbers are equal, to within their rounding errors.

    If only one is a percentage, then 25% equals both 25 and 0.25.
    """
    if first.is_percentage and not second.is_percentage:
        return _numbers_are_equal(second, first)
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
