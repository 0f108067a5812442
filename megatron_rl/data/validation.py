"""The checks that every step's rollouts pass before anything trains on them."""

import logging
import numbers
import reprlib
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import numpy as np

from megatron_rl.data.sample import Sample, trajectories
from megatron_rl.data.sampling_mask import SamplingMask
from megatron_rl.runtime.errors import UserError

log = logging.getLogger(__name__)

# Low-precision samplers round the logprob of a certain token to slightly above 0.
LOGPROB_SLACK = 1e-3
PROBLEMS_SHOWN = 100
NO_MASK = "rollout.top_p and top_k need a sampling_mask, or every ratio would be biased"


def validate_rollout_for_grpo_training_step(
    samples: Sequence[Sample],
    *,
    vocab_size: int | None = None,
    max_length: int | None = None,
    warn: bool = True,
) -> None:
    """Raise one `ValueError` that names every problem of every sample.

    An all-zero loss mask or an empty response is no error: each kind is logged once as a
    warning, unless `warn` is false.
    """
    names = [sample.origin or f"sample {index}" for index, sample in enumerate(samples)]
    problems = [
        f"{name}: {problem}"
        for name, sample in zip(names, samples, strict=True)
        for problem in problems_of(sample, vocab_size, max_length)
    ]
    refuse(problems)
    if warn:
        _warn_of_untrained(samples, names)


def refuse(problems: list[str]) -> None:
    if problems:
        lines = problems[:PROBLEMS_SHOWN]
        if len(problems) > len(lines):
            lines.append(f"and {len(problems) - len(lines)} more")
        raise UserError("\n  ".join(["invalid rollouts:", *lines]))


def problems_of(sample: Sample, vocab_size: int | None, max_length: int | None) -> Iterator[str]:
    if not isinstance(sample.reward, float | int | None):
        yield f"reward is {reprlib.repr(sample.reward)}, not a number, a boolean or null"
    arrays = {}
    for name in ("prompt_ids", "response_ids", "loss_mask", "rollout_logprobs"):
        values = getattr(sample, name)
        if _is_list_of_numbers(values):
            arrays[name] = np.asarray(values)
        elif values is not None or name.endswith("_ids"):
            yield f"{name} is {reprlib.repr(values)}, not a list of numbers"
    yield from _length_problems({name: len(array) for name, array in arrays.items()}, max_length)
    for name, array in arrays.items():
        wrong, rule = _wrong_values(name, array, vocab_size)
        if wrong.any():
            at = wrong.argmax()
            yield f"{name}[{at}] is {array[at]}, not {rule}"
    if sample.sampling_mask is not None and "response_ids" in arrays:
        yield from _mask_problems(sample.sampling_mask, arrays["response_ids"], vocab_size)


def advantage_problems(sample: Sample) -> Iterator[str]:
    """Apart from the others, since only `advantage.estimator: given` reads that column."""
    given, tokens = sample.advantages, len(sample.response_ids)
    if given is None:
        yield "`advantage.estimator: given` needs `advantages`, and the sample has none"
    elif not (isinstance(given, numbers.Real) or _is_list_of_numbers(given)):
        yield f"advantages is {reprlib.repr(given)}, not a number or a list of numbers"
    elif np.shape(given) not in ((), (tokens,)):
        yield f"advantages has {np.size(given)} entries for {tokens} response tokens"
    elif (is_wrong := ~np.isfinite(given) & sample.trainable).any():
        yield f"the advantage of response token {is_wrong.argmax()} is not a finite number"


def _mask_problems(mask: Any, response: np.ndarray, vocab_size: int | None) -> Iterator[str]:
    if not isinstance(mask, SamplingMask):
        yield f"sampling_mask is {reprlib.repr(mask)}, not a list of ids or null for each token"
    elif len(mask) != len(response):
        yield f"sampling_mask has {len(mask)} entries for {len(response)} response tokens"
    elif vocab_size and (largest := mask.ids.max(initial=0)) >= vocab_size:
        yield f"sampling_mask holds {largest}, not an integer in [0, {vocab_size})"
    elif (excluded := mask.excludes(response)).any():
        at = excluded.argmax()
        yield f"response_ids[{at}] is {response[at]}, which sampling_mask[{at}] does not allow"


def _is_list_of_numbers(values: Any) -> bool:
    try:
        array = np.asarray(values)
    except ValueError:
        return False
    return array.ndim == 1 and array.dtype.kind in "biuf"


def _length_problems(lengths: dict[str, int], max_length: int | None) -> Iterator[str]:
    if lengths.get("prompt_ids") == 0:
        yield "prompt_ids is empty, so nothing would score the first response token"
    response = lengths.get("response_ids")
    if response is None:
        return
    for name in ("loss_mask", "rollout_logprobs"):
        if lengths.get(name, response) != response:
            yield f"{name} has {lengths[name]} entries for {response} response tokens"
    total = lengths.get("prompt_ids", 0) + response
    if max_length is not None and total > max_length:
        yield f"prompt_ids and response_ids have {total} tokens; the context is {max_length}"


def _wrong_values(name: str, array: np.ndarray, vocab_size: int | None) -> tuple[np.ndarray, str]:
    if name == "loss_mask":
        return (array != 0) & (array != 1), "0 or 1"
    if name == "rollout_logprobs":
        return (array > LOGPROB_SLACK) & (array < np.inf), "a logprob, which is at most 0"
    limit = vocab_size or np.iinfo(np.int32).max
    wrong = (array < 0) | (array >= limit)
    if array.dtype.kind in "bf":
        wrong |= True if array.dtype.kind == "b" else array != np.floor(array)
    return wrong, f"an integer in [0, {limit})"


def _warn_of_untrained(samples: Sequence[Sample], names: list[str]) -> None:
    groups: dict[Hashable, list[Sample]] = {}
    for sample in samples:
        groups.setdefault(sample.group_id, []).append(sample)
    episodes = [episode for group in groups.values() for episode in trajectories(group)]
    unscored = {turn for episode in episodes if np.isnan(episode.reward) for turn in episode.turns}
    found: dict[tuple[str, bool], list[str]] = {}
    for name, sample in zip(names, samples, strict=True):
        if len(sample.response_ids) == 0:
            reason = "an empty response"
        elif sample.remove_sample:
            reason = "an all-zero loss mask because a filter or the file set remove_sample"
        elif not sample.trainable.any():
            reason = "an all-zero loss mask that no filter explains"
        else:
            continue
        found.setdefault((reason, sample in unscored), []).append(name)
    for (reason, is_unscored), affected in found.items():
        rewards = "their rewards still count in the baseline"
        if is_unscored:
            rewards = "their episodes are unscored, so they stay out of the baseline"
        log.warning(
            f"{len(affected)} of {len(samples)} samples have {reason} (first: {affected[0]}); "
            f"they add no gradient, and {rewards}"
        )
