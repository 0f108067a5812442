"""Decides from a metric's name whether its lowest or its highest value is the best one."""

import re

# A metric is better when lower if its last part holds one of these words. This is an allowlist.
_WORDS_FOR_BAD_THINGS = frozenset(
    {
        *("loss", "losses", "nll", "perplexity", "ppl", "kl"),
        *("error", "errors", "failure", "failures", "truncated", "unscored", "length"),
    }
)
# A metric under `loss/` is better when lower, unless its last part holds one of these words.
_WORDS_FOR_GOOD_THINGS = frozenset({"accuracy", "margin", "reward"})


def lower_is_better(metric: str) -> bool:
    """Return whether the best value of a metric, such as `eval/loss`, is its lowest.

    That holds for losses, divergences, errors, failures, truncation and response length. For all
    other metrics, such as rewards, pass rates, accuracies and margins, the highest value is best.
    Only the part after the last slash counts, since users choose the names of sets and tasks. The
    exception is a name such as `Loss/validation`, which is TensorBoard's convention.
    """
    *parents, name = metric.lower().split("/")
    if parents[-1:] == ["reward"]:  # A reward function may have any name, such as `length`.
        return False
    words = re.findall("[a-z]+", name)
    if parents[:1] == ["loss"] and _WORDS_FOR_GOOD_THINGS.isdisjoint(words):
        return True
    return not _WORDS_FOR_BAD_THINGS.isdisjoint(words)
