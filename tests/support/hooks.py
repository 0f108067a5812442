"""Rewards, filters and an environment of the kind that users write, for tests to name in configs.

Worker processes import this module, so it must not import torch.
"""

import random


def share_of_letters(completions, **_):
    """Reward each response with the share of its characters that are letters."""
    texts = [text if isinstance(text, str) else text[0]["content"] for text in completions]
    return [sum(map(str.isalpha, text)) / max(len(text), 1) for text in texts]


def noisy(completions, **_):
    """Reward each response with a random number, which follows from the run's seed."""
    return [random.random() for _ in completions]


def place_in_the_step(completions, **_):
    """Reward each response with its index, so that rewards differ within every group."""
    return list(range(len(completions)))


def constant(completions, **_):
    """Give all responses the same reward, so that every advantage is zero."""
    return [0.35] * len(completions)


def by_step(completions, trainer_state, scores, **_):
    """Give all responses the entry of `scores` for the number of completed steps."""
    return [scores[trainer_state.global_step]] * len(completions)


def drops_the_second_prompt(group):
    """Filter out the group whose prompt is on line 2 of the data file."""
    return [] if group[0].group_id.endswith(":2") else group


_groups_seen = 0


def fails_on_second_group(group):
    """Keep every group, but raise on the second one that this process filters."""
    global _groups_seen
    _groups_seen += 1
    if _groups_seen == 2:
        raise KeyError("the filter's own words")
    return group


class Echo:
    """An environment that answers "Again." to everything, and never ends an episode."""

    def reset(self, prompt, **_):
        """Return the row's prompt unchanged."""
        return prompt

    def step(self, response):
        """Ask for another turn, with no reward."""
        return "Again.", 0.0, False


class Twice:
    """An environment that ends an episode after two turns, and answers the first with `reply`."""

    def __init__(self, reply="Again"):
        self._reply = reply
        self._turns = 0

    def reset(self, prompt):
        """Return the row's prompt unchanged."""
        return prompt

    def step(self, response):
        """Count the turn, and give no reward."""
        self._turns += 1
        return self._reply, 0, self._turns == 2
