"""The calculator tool that the three example agents in this folder give to the model."""

import operator
import re

OPERATIONS = {"+": operator.add, "-": operator.sub, "*": operator.mul}


# The agents send this docstring to the model as the description of the tool.
def calculate(expression: str) -> str:
    """Add, subtract or multiply two whole numbers."""
    parts = re.fullmatch(r"\s*(-?\d{1,9})\s*([-+*])\s*(-?\d{1,9})\s*", str(expression))
    if parts is None:
        return "Error: write two whole numbers, with +, - or * between them."
    left, symbol, right = parts.groups()
    return str(OPERATIONS[symbol](int(left), int(right)))
