"""Recognize one answer that is given in two forms, so that it is not mistaken for a hedge."""

import re
from fractions import Fraction

from megatron_rl.rollout.grading import formulas
from megatron_rl.rollout.grading.notation import (
    LONGEST_FORMULA,
    normalize,
    read_number,
    without_fonts,
    without_labels,
)

CHOICE = re.compile(r"\(? ?([A-Z]) ?\)?")
_DOUBT = re.compile(r"\b(?:or|maybe|perhaps|not?|wrong|mistake|wait|but|actually)\b", re.IGNORECASE)


def as_one_answer(first: str, second: str, text: str) -> str | None:
    r"""Merge two answers if the second only restates the first.

    That is the case if the second is a rounding of the first, as `0.33` is of `\frac{1}{3}`. It is
    also the case if exactly one of them is a multiple-choice letter, and the text between them has
    no word of doubt such as "or" or "wait".

    Args:
        first: The earlier answer.
        second: The later answer.
        text: The response that contains both.

    Returns:
        One answer that holds both, such as `(B) 18`, or None if they are different answers.
    """
    if not (first and second) or max(len(first), len(second)) > LONGEST_FORMULA:
        return None
    between = text.rpartition(second)[0].rpartition(first)[2]
    first = normalize(first)
    second = normalize(second)
    for letter, value in ((first, second), (second, first)):
        choice = CHOICE.fullmatch(without_fonts(letter))
        if choice and not CHOICE.fullmatch(without_fonts(value)) and not _DOUBT.search(between):
            return f"({choice[1]}) {value}"
    return rf"{first} \approx {second}" if is_rounded(first, second) else None


def is_rounded(exact: str, rounded: str) -> bool:
    """Return whether `rounded` is a decimal approximation of the formula `exact`.

    `exact` must contain a fraction, a root or pi. The decimal may be off by less than one in its
    last place, or by less than 0.1%.
    """
    if not re.search(r"\\(frac|sqrt|pi)|\d ?/ ?\d", exact) or not (number := read_number(rounded)):
        return False
    exact_number = read_number(exact)
    value = exact_number.value if exact_number else formulas.value_of(without_labels(exact))
    digits = re.match(r"-?[\d,]*(?:\.(\d+))?(?![\d,]* ?/)", rounded)
    if value is None or not digits or not digits[0].strip("-"):
        return False
    if number.is_percentage and not (exact_number and exact_number.is_percentage):
        value *= 100
    # Models often cut a decimal off, or work with 3.14 for pi.
    last_place = Fraction(1, 10 ** len(digits[1] or ""))
    return abs(value - number.value) < max(last_place, abs(value) / 1000)
