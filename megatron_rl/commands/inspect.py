"""`megatron-rl inspect`: what is in a rollout file, and what training would make of it."""

import copy
import operator
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from megatron_rl.batching.balance import plan_update
from megatron_rl.batching.batch import Batch
from megatron_rl.batching.filters import BUILT_IN, FilterChain
from megatron_rl.batching.rules import PackingRules
from megatron_rl.batching.tree import in_tree_order, shared_lengths
from megatron_rl.chat.tokenizer import Tokenizer
from megatron_rl.checkpoint.source import ModelSource
from megatron_rl.config import Config, TrainConfig
from megatron_rl.config.prompts import Source
from megatron_rl.data.left_out import describe_left_out
from megatron_rl.data.sample import Group, Sample, trajectories
from megatron_rl.data.validation import NO_MASK, PROBLEMS_SHOWN, advantage_problems, problems_of
from megatron_rl.model.architecture import Architecture
from megatron_rl.runtime.errors import UserError
from megatron_rl.sources.rollout_files import RolloutFiles

FORMAT_VERSION = 1


def inspect_rollouts(pattern: Source, config: Config | None) -> dict[str, Any]:
    """With a config, its filters run in order. Without, each built-in one runs by itself."""
    problems: dict[str, None] = {}
    chains = (
        [FilterChain(config.rollout.filters, config.rollout.hook_timeout)]
        if config
        else [FilterChain([name]) for name in BUILT_IN]
    )
    needs_rewards = config is None or config.needs_rewards
    train = config.train if config else TrainConfig()
    rules = PackingRules(train.micro_batch_tokens, train.share_prefixes)
    removals = [chain.new_counts() for chain in chains]
    prompts, responses, rewards, counts = [], [], list[float](), Counter[str]()
    left_out: dict[str, dict[str, Any]] = {}
    for group in _valid_groups(pattern, config, problems, left_out):
        prompts += [len(sample.prompt_ids) for sample in group]
        responses += [len(sample.response_ids) for sample in group]
        rewards += [trajectory.reward for trajectory in trajectories(group)]
        counts["groups"] += 1
        counts["truncated"] += sum(sample.truncated for sample in group)
        counts["with_logprobs"] += sum(sample.rollout_logprobs is not None for sample in group)
        for chain, removed in zip(chains, removals, strict=True):
            left = chain.apply([[copy.copy(sample) for sample in group]], removed)
            removed.by_sample.clear()
        sequences = in_tree_order(
            list(Batch(left if config else [group], needs_rewards).sequences.values())
        )
        counts["unshared"] += sum(len(sequence.inputs) for sequence in sequences)
        counts["repeated"] += int(shared_lengths(sequences).sum())
        for pack, _ in plan_update(sequences, rules)[0]:
            counts["computed"] += pack.size
            counts["largest"] = max(counts["largest"], pack.size)
    scored = [reward for reward in rewards if not np.isnan(reward)]
    return {
        "format_version": FORMAT_VERSION,
        "problems": list(problems),
        "left_out": left_out,
        "groups": counts["groups"],
        "trajectories": len(rewards),
        "unscored_trajectories": len(rewards) - len(scored),
        "samples": len(prompts),
        "truncated_samples": counts["truncated"],
        "samples_with_logprobs": counts["with_logprobs"],
        "prompt_length": _spread(prompts),
        "response_length": _spread(responses),
        "longest_sample": max(map(operator.add, prompts, responses), default=0),
        "reward": _spread(scored),
        "filters": {
            name: {"trajectories": count, "tokens": removed.tokens[name]}
            for removed in removals
            for name, count in removed.trajectories.items()
        },
        "tokens": {
            "all": sum(prompts) + sum(responses),
            "needed": counts["unshared"],
            "with_sharing": counts["unshared"] - counts["repeated"],
            "computed": counts["computed"],
        },
        "micro_batch_tokens": train.micro_batch_tokens,
        "largest_micro_batch": counts["largest"],
    }


def describe(found: dict[str, Any]) -> Iterator[str]:
    problems, tokens = found["problems"], found["tokens"]
    yield f"{len(problems)} problems" + (", whose rows are left out below:" if problems else "")
    yield from (f"  {problem}" for problem in problems[:PROBLEMS_SHOWN])
    if len(problems) > PROBLEMS_SHOWN:
        yield "  and more, which --json lists"
    yield from describe_rows_left_out(found)
    yield (
        "{groups:,} groups, {trajectories:,} trajectories ({unscored_trajectories:,} unscored), "
        "{samples:,} samples ({truncated_samples:,} truncated, "
        "{samples_with_logprobs:,} with logprobs)"
    ).format(**found)
    for name in ("prompt_length", "response_length", "reward"):
        if spread := found[name]:
            yield f"{name.replace('_', ' ')}: " + ", ".join(
                f"{key} {value:g}" for key, value in spread.items()
            )
    for name, removed in found["filters"].items():
        yield f"{name} would remove " + ", ".join(f"{n:,} {what}" for what, n in removed.items())
    yield (
        f"of {tokens['all']:,} tokens, {tokens['needed']:,} can reach the loss, and with prefixes "
        f"shared within groups {tokens['with_sharing']:,} are distinct"
    )
    budget, largest = found["micro_batch_tokens"], found["largest_micro_batch"]
    yield (
        f"in micro-batches of {budget:,} tokens, {tokens['computed']:,} are computed "
        f"({1 - tokens['computed'] / max(tokens['all'], 1):.0%} saved)"
        + f"; long samples make the largest grow to {largest:,}"
        * (largest > budget)
    )


def describe_rows_left_out(found: dict[str, Any]) -> Iterator[str]:
    """Yield the number of rows that training would leave out, and a line for each reason."""
    if count := sum(entry["rows"] for entry in found["left_out"].values()):
        yield f"rows that cannot be trained as written, and are left out: {count:,}"
        yield from describe_left_out(found["left_out"])


def _valid_groups(
    pattern: Source,
    config: Config | None,
    problems: dict[str, None],
    left_out: dict[str, dict[str, Any]],
) -> Iterator[Group]:
    """Yield the usable samples of each group, and fill in `problems` and `left_out`."""
    tokenizer = vocab_size = context = reward_key = None
    if config:
        folder = ModelSource.find(config.model.path, weights=False).hf_assets
        model = Architecture.read(folder)
        tokenizer = Tokenizer(folder, config.data.chat_template_kwargs)
        vocab_size, context, reward_key = model.vocab, model.context, config.rollout.reward_key

    def note(error: UserError) -> None:
        problems[str(error)] = None

    def problems_in(sample: Sample) -> list[str]:
        found = list(problems_of(sample, vocab_size, context))
        if config and not found and sample.trainable.any():
            if config.advantage.estimator == "given" and not config.rollout.has_own_filters:
                found += advantage_problems(sample)
            if config.rollout.replay_routing:
                found += model.route_shape.problems_of(sample)
            if config.rollout.truncates and sample.sampling_mask is None:
                found.append(NO_MASK)
        return found

    needs_rewards = config is None or config.needs_rewards
    files = RolloutFiles(
        pattern, tokenizer, reward_key, note, needs_rewards=needs_rewards, max_tokens=context
    )
    for group in files:
        found = {sample: problems_in(sample) for sample in group}
        problems.update({f"{s.origin}: {problem}": None for s in group for problem in found[s]})
        if valid := [sample for sample in group if not found[sample]]:
            yield valid
    left_out.update(files.left_out.by_reason)


def _spread(values: Sequence[float]) -> dict[str, float] | None:
    measures: dict[str, Any] = {"min": np.min, "median": np.median, "mean": np.mean, "max": np.max}
    return (
        {name: round(float(measure(values)), 4) for name, measure in measures.items()}
        if values
        else None
    )
