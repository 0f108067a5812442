"""Parse and compare LaTeX formulas, with math-verify and SymPy."""

import dataclasses
import functools
import math
from collections.abc import Callable
from fractions import Fraction
from typing import Any

from megatron_rl.runtime.errors import import_extra

SECONDS_TO_EVALUATE = 5


def import_math_verify() -> Any:
    """Import and return the math-verify package, or raise an error that says how to install it."""
    return import_extra("math_verify", "math", "the `math` reward")


@functools.lru_cache(maxsize=4096)
def parse(formula: str) -> Any:
    """Return a LaTeX formula as an unevaluated SymPy object, or None if it cannot be parsed."""
    library = import_math_verify()
    config = library.LatexExtractionConfig(boxed_match_priority=0)
    # math-verify's list of units to strip has single letters, which would make `2t` equal to 2.
    normalization = dataclasses.replace(config.normalization_config, units=False)
    config = dataclasses.replace(config, normalization_config=normalization)
    parsed = library.parse(
        rf"\boxed{{{formula}}}",
        [config],
        fallback_mode="no_fallback",
        extraction_mode="first_match",
    )
    return parsed[0] if parsed else None


def value_of(formula: str) -> Fraction | None:
    """Return the approximate value of a LaTeX formula, or None if it is not a real number."""
    value = _with_timeout(_as_complex, parse(formula))
    return Fraction(value.real) if value is not None and not value.imag else None


def are_equal(answer: str, reference: str) -> bool:
    """Return whether an answer equals the reference, and has no more arithmetic left to do.

    Both are LaTeX formulas. The result is False if either cannot be parsed.
    """
    parsed_answer = parse(answer)
    parsed_reference = parse(reference)
    if parsed_answer is None or parsed_reference is None:
        return False
    if parsed_answer == parsed_reference:
        return True
    if not import_math_verify().verify(
        parsed_reference, parsed_answer, allow_set_relation_comp=True
    ):
        return False
    return bool(_with_timeout(_is_close_and_worked_out, parsed_answer, parsed_reference))


def _with_timeout(evaluate: Callable[..., Any], *expressions: Any) -> Any:
    """Call `evaluate` on SymPy expressions, and return None if that takes too long.

    A tower of powers, for example, would never finish.
    """
    library = import_math_verify()
    try:
        return library.utils.timeout(SECONDS_TO_EVALUATE)(evaluate)(*expressions)
    except library.errors.TimeoutException:
        return None


def _is_close_and_worked_out(answer: Any, reference: Any) -> bool:
    """Check two expressions that math-verify finds equal, in the ways that it does not.

    Their values must agree to a relative tolerance, and the answer must not leave more operations
    undone than the reference.
    """
    # math-verify rounds to a fixed number of places, so it finds all tiny numbers equal.
    answer_value = _as_complex(answer)
    reference_value = _as_complex(reference)
    both_have_values = answer_value is not None and reference_value is not None
    if both_have_values and abs(answer_value - reference_value) > 1e-5 * abs(reference_value):
        return False
    return _undone_operations(answer) <= _undone_operations(reference)


def _as_complex(expression: Any) -> Any:
    """Return the value of a constant as a finite `complex`, and None for anything else."""
    try:
        value = complex(expression)
    except (TypeError, ValueError, OverflowError, AttributeError):
        return None
    return value if math.isfinite(abs(value)) else None


def _undone_operations(expression: Any) -> int:
    """Count the operations that have only numbers as operands and a rational number as result."""
    if getattr(expression, "is_Matrix", False):
        return sum(map(_undone_operations, expression))
    if not getattr(expression, "args", ()):
        return 0
    operands = expression.args
    if expression.is_Add or expression.is_Mul:
        operands = _flatten(expression)
        numbers = [operand.doit() for operand in operands if _is_rational(operand)]
        if expression.is_Add:
            undone = len(numbers) - 1
        else:
            # A product may have one number above the line and one below, as in 3 * pi / 4.
            fractions = [number.as_numer_denom() for number in numbers]
            above = sum(abs(numerator) != 1 for numerator, _ in fractions)
            below = sum(denominator != 1 for _, denominator in fractions)
            undone = max(above, below) - 1
    else:
        is_denominator = expression.is_Pow and expression.exp == -1
        undone = int(not is_denominator and _is_rational(expression))
    return max(undone, 0) + sum(map(_undone_operations, operands))


def _is_rational(expression: Any) -> bool:
    if not getattr(expression, "is_number", False):
        return False
    value = expression.doit()
    return bool(value.is_Rational or value.is_Float)


def _flatten(expression: Any) -> list[Any]:
    """Return the terms of nested sums, or the factors of nested products."""
    operands = []
    for operand in expression.args:
        operands += _flatten(operand) if operand.func is expression.func else [operand]
    return operands
