"""Checks, before training, that each inference server gives the same logprobs as the trainer."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from megatron_rl.batching.batch import Batch
from megatron_rl.batching.rules import PackingRules
from megatron_rl.batching.step_plan import RankValues, StepPlan
from megatron_rl.config import RolloutConfig
from megatron_rl.data.sample import Sample
from megatron_rl.engine.train_engine import TrainEngine
from megatron_rl.inference.engine import Request
from megatron_rl.inference.servers.dialects import DIALECTS
from megatron_rl.inference.servers.sampler import ServerSampler
from megatron_rl.runtime.errors import UserError

RESPONSES = 4
TOKENS = 16
# The largest mean absolute difference of logprobs. A server with 8-bit weights stays well under it.
LARGEST_GAP = 0.15


def check_servers(
    sampler: ServerSampler,
    engine: TrainEngine,
    prompt: np.ndarray,
    rollout: RolloutConfig,
    rules: PackingRules,
    version: int,
) -> None:
    """Send the servers the trainer's weights, and compare a few of their tokens' logprobs.

    Args:
        sampler: The servers.
        engine: The trainer.
        prompt: The token ids to sample from.
        rollout: The run's sampling settings.
        rules: How samples are packed for the run's layout.
        version: The number of completed steps.

    Raises:
        UserError: A server has another model, or leaves the temperature out of its logprobs.
    """
    # At 2, a server that ignores the temperature cannot pass. In a run at 1, that does no harm.
    temperature = 1.0 if rollout.temperature == 1 else 2.0
    tokens = min(TOKENS, rollout.max_new_tokens)
    request = Request(prompt, tokens, temperature, (), 0, top_p=rollout.top_p, top_k=rollout.top_k)
    # The requests ask for the sampling masks and the experts' routes if training will replay them.
    request = replace(request, is_replayed=True, routes=rules.routes)

    sampler.update_weights(engine, version)
    completions = sampler.generate_on_each([replace(request, seed=n) for n in range(RESPONSES)])
    sampler.sleep()
    samples = {url: [one.as_sample(prompt) for one in completions[url]] for url in completions}

    batch = Batch(list(samples.values()), needs_rewards=False, routes=rules.routes)
    plan = StepPlan(batch, 1, rules, "token_mean")
    engine.scatter(plan.replica_batches())
    gaps = _mean_gaps(samples, plan, engine.logprobs(temperature))
    untempered_gaps = _mean_gaps(samples, plan, engine.logprobs(1.0))
    engine.release_batch()
    for url in samples:
        judge_server(url, gaps[url], untempered_gaps[url], rollout.source)


def judge_server(url: str, gap: float, untempered_gap: float, kind: str) -> None:
    """Raise a `UserError` if a server's logprobs are too far from the trainer's.

    Args:
        url: The server's address.
        gap: The mean absolute difference from the trainer's logprobs at the requested temperature.
        untempered_gap: The same difference from the trainer's logprobs at a temperature of 1.
        kind: `vllm` or `sglang`.
    """
    if untempered_gap < gap / 2:
        raise UserError(
            f"{url} reports logprobs that leave the temperature out, which would make "
            f"every ratio wrong: {DIALECTS[kind].untempered_remedy}"
        )
    if not gap <= LARGEST_GAP:
        raise UserError(
            f"{url} does not serve the same model: with the trainer's weights, its "
            f"logprobs are off by {gap:.2f} on average. Start it from model.path. If it "
            "was, it leaves out something that the model's config.json asks for, or "
            "ties an output layer that the weights do not"
        )


def _mean_gaps(
    samples: Mapping[str, list[Sample]], plan: StepPlan, logprobs: Sequence[RankValues]
) -> dict[str, float]:
    plan.take_values(logprobs)
    gaps = {}
    for url, server_samples in samples.items():
        differences = [
            plan.batch.sequences[sample].per_target["values"] - sample.rollout_logprobs
            for sample in server_samples
        ]
        gaps[url] = float(np.abs(np.concatenate(differences)).mean())
    return gaps
