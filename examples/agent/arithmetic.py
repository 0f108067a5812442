"""The calculator tool of the example agents in this folder, and of configs/mix.yaml."""

import operator
import re

OPERATIONS = {"+": operator.add, "-": operator.sub, "*": operator.mul}


# `rollout.tools` and most agent frameworks describe the tool to the model from this docstring.
def calculate(expression: str) -> str:
    """Add, subtract or multiply two whole numbers.

    Args:
        expression: The calculation, such as 23 * 41.
    """
    parts = re.fullmatch(r"\s*(-?\d{1,9})\s*([-+*])\s*(-?\d{1,9})\s*", str(expression))
    if parts is None:
        return "Error: write two whole numbers, with +, - or * between them."
    left, symbol, right = parts.groups()
    return str(OPERATIONS[symbol](int(left), int(right)))
