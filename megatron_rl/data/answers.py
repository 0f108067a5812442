"""The forms that a row's correct answer can have. Reward processes import this, so it is small."""

from typing import Any


def classify_answer(value: Any) -> str:
    """Classify a row's correct answer as "empty", "nested" or "plain".

    Returns:
        "empty" for None, NaN, blank text or an empty list. "nested" for a dict, or for a list with
        anything but numbers. "plain" otherwise, which includes a vector or an interval.
    """
    if isinstance(value, str):
        return "plain" if value.strip() else "empty"
    if value is None or value != value or value == []:
        return "empty"
    if isinstance(value, list):
        return "plain" if all(isinstance(item, int | float) for item in value) else "nested"
    return "nested" if isinstance(value, dict) else "plain"
