"""The tool that the three agents beside this file share."""

import operator
import re

OPERATIONS = {"+": operator.add, "-": operator.sub, "*": operator.mul}


def calculate(expression: str) -> str:
    """Add, subtract or multiply two whole numbers."""
    parts = re.fullmatch(r"\s*(-?\d{1,9})\s*([-+*])\s*(-?\d{1,9})\s*", str(expression))
    if parts is None:
        return "Error: write two whole numbers, with +, - or * between them."
    left, sign, right = parts.groups()
    return str(OPERATIONS[sign](int(left), int(right)))
