"""Rewards and filters of the kind that users write."""

import random


def share_of_letters(completions, **_):
    texts = [text if isinstance(text, str) else text[0]["content"] for text in completions]
    return [sum(map(str.isalpha, text)) / max(len(text), 1) for text in texts]


def noisy(completions, **_):
    return [random.random() for _ in completions]


def place_in_the_step(completions, **_):
    """No group is flat, whatever was sampled."""
    return list(range(len(completions)))


def constant(completions, **_):
    return [0.35] * len(completions)


def drops_the_second_prompt(group):
    return [] if group[0].group_id.endswith(":2") else group


_groups_seen = 0


def fails_on_second_group(group):
    global _groups_seen
    _groups_seen += 1
    if _groups_seen == 2:
        raise KeyError("the filter's own words")
    return group


class Echo:
    def reset(self, prompt, **_):
        return prompt

    def step(self, response):
        return "Again.", 0.0, False
