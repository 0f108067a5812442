"""The reward of the task `reviews` in configs/mix.yaml."""

import re
from typing import Any


def names_the_label(completions: list[Any], label: list[str]) -> list[float]:
    """Reward a response that has the right one of "positive" and "negative", and not the other."""
    texts = [messages[0]["content"].lower() for messages in completions]
    named = [set(re.findall("positive|negative", text)) for text in texts]
    return [float(words == {right}) for words, right in zip(named, label, strict=True)]
