"""Tells a server with wrong weights from one that only rounds differently than the trainer.

A token's *gap* is the absolute difference between its logprob on a server and in the trainer, which
both hold the same version of the weights. An error `e` in the logits gives a token of probability
`p` a gap of about `e * (1 - p) / temperature`. So gaps are turned back into that *logit error*,
which changes little when the policy grows more or less certain.

Rounding gives a logit error that depends on the model and on the number formats. It is therefore
measured during the run, and a server is wrong if its error is far above its own earlier one, or
above that of the other servers.
"""

import math
from collections import defaultdict, deque
from collections.abc import Collection, Mapping, Sequence
from statistics import median_low
from typing import Literal, NamedTuple

import numpy as np

# A gap counts as at most this much. So does a logprob that a server reports as NaN.
LARGEST_TOKEN_GAP = 10.0
# A token that is nearly certain still counts this much, since its logprob is rounded too.
LEAST_UNCERTAINTY = 0.02
# Responses say something about the weights only if 1 - p, summed over their tokens, reaches this.
INFORMATIVE_UNCERTAINTY = 0.25
# One prompt can be far noisier than the others, such as after an MoE's router has flipped a choice.
# So a verdict takes the median over at least this many.
FEWEST_PROMPTS = 3
# An error that was estimated from a total uncertainty of n may be off by a factor 1 + this / √n.
MARGIN = 3.0
# A server is wrong if its error is this many times that of the other servers in the same check.
FACTOR_OVER_OTHERS = 2.0
# It is also wrong if its error is this many times the largest of its own last few.
FACTOR_OVER_HISTORY = 4.0
REMEMBERED_CHECKS = 5
# A server is always allowed these logit errors, by the coarsest number format in use. A model whose
# logits are still small has less, and can gain that much in one large update.
LEAST_ERRORS = {"float32": 5e-5, "bfloat16": 0.025, "fp8": 0.1}

Evidence = Literal["probe", "samples"]


def sum_gaps(trainer: np.ndarray, server: np.ndarray, slot: np.ndarray, slots: int) -> np.ndarray:
    """Add up the gaps of one rank's tokens. The results of all ranks can then be added.

    Args:
        trainer: The trainer's logprobs, [tokens]. A token is skipped if this is not finite.
        server: The server's logprobs, [tokens].
        slot: The row of the result that each token adds to, or -1 to skip it, [tokens].
        slots: The number of rows.

    Returns:
        The last three fields of `Gaps` for each slot, [slots, 3].
    """
    counted = (slot >= 0) & np.isfinite(trainer)
    trainer = trainer[counted].astype(np.float64)
    server = np.nan_to_num(server[counted].astype(np.float64), nan=-np.inf, posinf=-np.inf)
    gap = np.minimum(np.abs(trainer - server), LARGEST_TOKEN_GAP)
    uncertainty = 1 - (np.exp(trainer) + np.exp(np.minimum(server, 0))) / 2
    rows = slot[counted].astype(np.int64)
    sums = [np.bincount(rows, values, slots) for values in (gap, uncertainty, None)]
    return np.stack(sums, axis=1).astype(np.float64)


class Gaps(NamedTuple):
    """The sums over the tokens that one server has sampled for one prompt."""

    temperature: float
    gap: float
    uncertainty: float
    """This sums 1 - p, where p is the mean of the trainer's and the server's probability."""
    tokens: float


def mean_gap(prompts: Sequence[Gaps]) -> float:
    """Return the mean gap of all tokens, or NaN if there are none."""
    tokens = sum(prompt.tokens for prompt in prompts)
    return sum(prompt.gap for prompt in prompts) / tokens if tokens else math.nan


class _Error(NamedTuple):
    """Bounds on a server's logit error. They are far apart if it has sampled few tokens."""

    low: float
    high: float
    visibility: float
    """The bounds show only this share of the error, since nearly certain tokens hide theirs."""


class GapHistory:
    """Remembers the logit errors of servers that were right, and finds those that are wrong.

    Args:
        number_format: A key of `LEAST_ERRORS`.
        largest_gap: A server with no history is wrong only if its mean gap is above this.
    """

    def __init__(self, number_format: str, largest_gap: float) -> None:
        self._least = LEAST_ERRORS[number_format]
        self._largest_gap = largest_gap
        # Probes and samples have different lengths and temperatures, so their errors may differ.
        self._first: dict[Evidence, dict[str, float]] = {"probe": {}, "samples": {}}
        self._recent: dict[str, deque[float]] = defaultdict(lambda: deque(maxlen=REMEMBERED_CHECKS))

    def find_wrong(
        self,
        evidence: Evidence,
        gaps: Mapping[str, Sequence[Gaps]],
        just_probed: Collection[str] = (),
    ) -> list[str]:
        """Return the URLs of the servers that are wrong, and remember the errors of the others.

        Args:
            evidence: Where the gaps come from.
            gaps: Each server's gaps by its URL, with one entry for each prompt.
            just_probed: These servers have passed a probe with this version of the weights. If
                their first samples are far off all the same, the cause is in the data.
        """
        errors = {url: error for url in gaps if (error := _estimate_error(gaps[url]))}
        far_off = {url for url in errors if mean_gap(gaps[url]) > self._largest_gap}
        far_off.difference_update(just_probed)
        wrong = [url for url in errors if self._is_wrong(url, evidence, errors, url in far_off)]
        for url in errors.keys() - wrong:
            allowed = max(errors[url].high, self._least)
            self._first[evidence].setdefault(url, allowed)
            self._recent[url].append(allowed)
        return wrong

    def forget_samples(self, url: str) -> None:
        """Measure the error of a server's samples anew, after it has passed a probe as a newcomer.

        If its samples are then as far off as before, the cause is in the data, not in the weights.
        """
        self._first["samples"].pop(url, None)

    def _is_wrong(
        self, url: str, evidence: Evidence, errors: Mapping[str, _Error], is_far_off: bool
    ) -> bool:
        low = errors[url].low
        first = self._first[evidence].get(url, self._least)
        has_history = url in self._first[evidence]
        # The others' history covers the steps in which this server was away.
        usual = median_low(map(max, self._recent.values())) if self._recent else 0
        has_jumped = low > FACTOR_OVER_HISTORY * max(first, usual, *self._recent.get(url, ()))
        if has_jumped and (has_history or is_far_off):
            return True
        # Servers may differ in their hardware and number formats, which their first probes showed.
        probes = self._first["probe"]
        if url not in probes and not is_far_off:
            return False
        # A server that happened to get easy prompts would otherwise look more exact than this one.
        others = [
            error.high
            * max(1, probes.get(url, 0) / probes[other])
            * max(1, errors[url].visibility / error.visibility)
            for other, error in errors.items()
            if other != url and other in probes
        ]
        return bool(others) and low > FACTOR_OVER_OTHERS * max(first, median_low(others))


def _estimate_error(prompts: Sequence[Gaps]) -> _Error | None:
    """Return bounds on a server's logit error, or None if too few prompts say anything of it."""
    informative = [prompt for prompt in prompts if prompt.uncertainty >= INFORMATIVE_UNCERTAINTY]
    if len(informative) < FEWEST_PROMPTS:
        return None
    gaps = np.array([prompt.gap * prompt.temperature for prompt in informative])
    weights = np.array([one.uncertainty + LEAST_UNCERTAINTY * one.tokens for one in informative])
    uncertainty = sum(prompt.uncertainty for prompt in informative)
    margin = 1 + MARGIN / math.sqrt(uncertainty)
    median = median_low(gaps / weights)
    high = max(median, gaps.sum() / weights.sum()) * margin
    return _Error(median / margin, high, visibility=uncertainty / weights.sum())
