"""From the data's next groups to a planned step. With overlap, this runs in a worker process."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace

import numpy as np

from megatron_rl.algorithms.corrections import NO_LOGPROBS
from megatron_rl.batching.batch import Batch
from megatron_rl.batching.filtered import FilteredRollouts
from megatron_rl.batching.filters import FilterChain
from megatron_rl.batching.rules import PackingRules
from megatron_rl.batching.step_plan import ReplicaBatch, StepPlan
from megatron_rl.batching.trace import Trace
from megatron_rl.config import Config
from megatron_rl.data.rollout_files import RolloutFiles
from megatron_rl.data.rows import sample_to_line
from megatron_rl.data.sample import Group, Trajectory
from megatron_rl.data.tokenizer import Tokenizer
from megatron_rl.inference.engine import Engine
from megatron_rl.rollout.sampler import Sampler, finite_mean, reward_metrics
from megatron_rl.runtime.errors import UserError, writing
from megatron_rl.runtime.hooks import seed_hooks


@dataclass(frozen=True)
class PreparedStep:
    replica_batches: list[ReplicaBatch]
    plan: StepPlan | None
    """Kept only for GAE, whose advantages wait for the critic."""
    metrics: dict[str, float]
    filtered: Counter[str]
    trace: Trace | None
    flops: float
    is_last: bool
    has_signal: bool
    """Whether any advantage can differ from 0."""
    position: int
    """Groups taken so far, over all passes. With the seed, it decides all that comes next."""


class Producer:
    def __init__(
        self,
        config: Config,
        hf_assets: Path,
        vocab_size: int,
        context: int,
        rules: PackingRules,
        start_engine: Callable[[], Engine],
    ) -> None:
        self._config, self._limits, self._rules = config, (vocab_size, context), rules
        self._filters, self._tokenizer = FilterChain(config.rollout.filters), Tokenizer(hf_assets)
        self._source: RolloutFiles | Sampler
        if config.rollout.path is not None:
            self._source = RolloutFiles(
                config.rollout.path, self._tokenizer, config.rollout.reward_key
            )
            self._size = len(self._source)
        else:
            self._source = Sampler(config, self._tokenizer, context, start_engine)
            self._size = len(self._source.prompts)
        self._position = 0

    def size(self) -> int:
        """Groups in one pass over the data."""
        return self._size

    def planned_steps(self) -> int:
        """Refills can use the data up sooner."""
        return self._config.train.steps or math.ceil(
            self._size / self._config.rollout.groups_per_step
        )

    def exhausted(self) -> bool:
        return self._config.train.steps is None and self._position >= self._size

    def seek(self, position: int) -> None:
        self._position = position

    def first_prompt(self) -> np.ndarray:
        assert isinstance(self._source, Sampler)
        return self._source.prompts[0].ids

    def longest_prompt(self) -> int:
        assert isinstance(self._source, Sampler)
        return max(len(prompt.ids) for prompt in self._source.prompts)

    def prepare(self, step: int, weights_version: int) -> PreparedStep | None:
        """None if the data is used up."""
        config = self._config
        if self.exhausted():
            return None
        rollouts, taken = self._collect(step, weights_version)
        batch = Batch(rollouts.survivors)
        if config.off_policy_correction.enabled and batch.sequences and not batch.has_logprobs:
            raise UserError(f"{NO_LOGPROBS} (first: {next(iter(batch.sequences)).origin})")
        if not config.has_critic:
            batch.add_advantages(config.advantage)
        trace, every = None, config.report.every
        is_last = step == self.planned_steps() or self.exhausted()
        if every and (step == 1 or step % every == 0 or is_last):
            shown = taken[: config.report.groups]
            trace = Trace(shown, rollouts.counts, batch, self._tokenizer)
        plan = StepPlan(batch, config.train.minibatches, self._rules, config.loss.reduction)

        computed, flops = plan.cost() if step > config.critic.warmup_steps else (0, 0.0)
        saved = 1 - computed / rollouts.all_tokens()
        metrics = rollouts.metrics() | {"computed_tokens": computed, "tokens_saved_ratio": saved}
        if isinstance(self._source, Sampler):
            metrics |= reward_metrics(taken) | {"staleness": step - 1 - weights_version}
        return PreparedStep(
            replica_batches=plan.replica_batches(),
            plan=plan if config.has_critic else None,
            metrics=metrics,
            filtered=rollouts.counts.trajectories,
            trace=trace,
            flops=flops,
            is_last=is_last,
            has_signal=batch.has_signal(),
            position=self._position,
        )

    def evaluate(self, step: int) -> dict[str, float]:
        assert isinstance(self._source, Sampler)
        groups = self._source.sample_held_out(self._state(step), self._seed(1, step))
        mean = finite_mean([Trajectory(group).reward for group in groups])
        return {"reward_mean": mean} | reward_metrics(groups)

    def close(self) -> None:
        if isinstance(self._source, Sampler):
            self._source.close()

    def _collect(self, step: int, weights_version: int) -> tuple[FilteredRollouts, list[Group]]:
        rollout, rollouts = self._config.rollout, FilteredRollouts(self._filters, *self._limits)
        taken: list[Group] = []
        for round_ in range(1 + rollout.refill_rounds):
            wanted = rollout.groups_per_step - len(rollouts.survivors)
            # A step ends with its pass over the data, so it never holds one prompt twice.
            if not wanted or (round_ and self._position % self._size == 0):
                break
            groups = self._take(wanted, step, weights_version)
            rollouts.validate(groups)
            if rollout.save:
                self._save(groups, step, append=round_ > 0)
            rollouts.filter(groups)
            taken += groups
        return rollouts, taken

    def _take(self, count: int, step: int, weights_version: int) -> list[Group]:
        seed_hooks(seed := self._seed(0, self._position))
        epoch, start = divmod(self._position, self._size)
        indices = range(start, min(start + count, self._size))
        self._position += len(indices)
        if isinstance(self._source, RolloutFiles):
            return [self._source[index] for index in indices]
        order = np.arange(self._size)
        if self._config.data.shuffle:
            np.random.default_rng([self._config.seed, epoch]).shuffle(order)
        groups = self._source.sample(order[indices].tolist(), self._state(step - 1), seed)
        for sample in (sample for group in groups for sample in group):
            sample.weights_version = weights_version
        return groups

    def _seed(self, *key: int) -> int:
        return int(np.random.SeedSequence(self._config.seed, spawn_key=key).generate_state(1)[0])

    def _state(self, completed_steps: int) -> SimpleNamespace:
        """The fields of Transformers' `TrainerState` that reward functions read."""
        epoch = self._position / self._size
        return SimpleNamespace(
            global_step=completed_steps, max_steps=self.planned_steps(), epoch=epoch
        )

    def _save(self, groups: Sequence[Group], step: int, append: bool) -> None:
        path = self._config.output_dir / "rollouts" / f"step_{step}.jsonl"
        with writing(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            with path.open("a" if append else "w") as file:
                file.writelines(sample_to_line(sample) for group in groups for sample in group)
