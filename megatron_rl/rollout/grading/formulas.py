"""Parsing and comparing LaTeX formulas, with math-verify and SymPy."""

import dataclasses
import functools
import math
from collections.abc import Callable
from fractions import Fraction
from typing import Any

from megatron_rl.runtime.errors import import_extra

SECONDS_TO_EVALUATE = 5

math_verify = functools.partial(import_extra, "math_verify", "math", "the `math` reward")


@functools.lru_cache(maxsize=4096)
def parse(formula: str) -> Any:
    """Return a formula as an unevaluated SymPy object, or None if it cannot be read as a whole."""
    library = math_verify()
    config = library.LatexExtractionConfig(boxed_match_priority=0)
    # Its list of units has single letters, and would make `2t` equal to 2.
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
    """Return the approximate value of a formula, or None unless it is a real number."""
    value = _in_time(_as_complex, parse(formula))
    return Fraction(value.real) if value is not None and not value.imag else None


def are_equal(answer: str, key: str) -> bool:
    """Return whether the answer equals the key, and has no more arithmetic left to do."""
    parsed_answer = parse(answer)
    parsed_key = parse(key)
    if parsed_answer is None or parsed_key is None:
        return False
    if parsed_answer == parsed_key:
        return True
    if not math_verify().verify(parsed_key, parsed_answer, allow_set_relation_comp=True):
        return False
    return bool(_in_time(_is_close_and_worked_out, parsed_answer, parsed_key))


def _in_time(evaluate: Callable[..., Any], *expressions: Any) -> Any:
    """Return the function's result, or None if it takes too long, as a tower of powers does."""
    library = math_verify()
    try:
        return library.utils.timeout(SECONDS_TO_EVALUATE)(evaluate)(*expressions)
    except library.errors.TimeoutException:
        return None


def _is_close_and_worked_out(answer: Any, key: Any) -> bool:
    """Apply the checks that math-verify lacks to two expressions that it finds equal."""
    # math-verify rounds to a fixed number of places, so it finds all tiny numbers equal.
    answer_value = _as_complex(answer)
    key_value = _as_complex(key)
    both_have_values = answer_value is not None and key_value is not None
    if both_have_values and abs(answer_value - key_value) > 1e-5 * abs(key_value):
        return False
    return _undone_operations(answer) <= _undone_operations(key)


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
        operands = _flattened(expression)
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


def _flattened(expression: Any) -> list[Any]:
    """Return the terms of nested sums, or the factors of nested products."""
    operands = []
    for operand in expression.args:
        operands += _flattened(operand) if operand.func is expression.func else [operand]
    return operands
