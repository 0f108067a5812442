"""Decides from a metric's name whether its lowest or its highest value is the best one."""

import re

# A metric is better when lower if its last part holds one of these words. This is an allowlist.
_WORDS_FOR_BAD_THINGS = frozenset(
    {"loss", "kl", "perplexity", "error", "failure", "failures", "truncated", "unscored", "length"}
)


def lower_is_better(metric: str) -> bool:
    """Return whether the best value of a metric, such as `eval/loss`, is its lowest.

    That holds for losses, divergences, errors, failures, truncation and response length. For all
    other metrics, such as rewards, pass rates, accuracies and margins, the highest value is best.
    Only the part after the last slash counts, since users choose the names of sets and tasks.
    """
    *parents, name = metric.split("/")
    if parents[-1:] == ["reward"]:  # A reward function may have any name, such as `length`.
        return False
    return not _WORDS_FOR_BAD_THINGS.isdisjoint(re.split(r"[_@]", name))
