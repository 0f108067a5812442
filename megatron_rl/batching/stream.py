"""The stream of steps: from the data's next groups to each replica's micro-batches.

Several steps may be under way at once. With `rollout.max_staleness`, all of this runs in a
process of its own, beside the training.
"""

import asyncio
import contextlib
import math
from collections import Counter
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import Any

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
from megatron_rl.runtime.event_loop import on_main_thread
from megatron_rl.runtime.hooks import seed_hooks

# For open episodes to close their environments, when the run ends.
SECONDS_TO_CLOSE = 30


@dataclass(frozen=True)
class PreparedStep:
    """All that the trainer needs for one step."""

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


class Stream:
    """Building it checks the data and the hooks. A live source then needs `connect`."""

    def __init__(
        self, config: Config, hf_assets: Path, vocab_size: int, context: int, rules: PackingRules
    ) -> None:
        self._config, self._limits, self._rules = config, (vocab_size, context), rules
        self._filters, self._tokenizer = FilterChain(config.rollout.filters), Tokenizer(hf_assets)
        rollout = config.rollout
        self._source: RolloutFiles | Sampler
        if rollout.path is not None:
            self._source = RolloutFiles(rollout.path, self._tokenizer, rollout.reward_key)
        else:
            self._source = Sampler(config, self._tokenizer, context)
        self._engine: Engine | None = None
        self._position = 0
        # With refills, where a step starts is known only when the one before has its groups.
        self._turn: Any = asyncio.Lock() if rollout.refill_rounds else contextlib.nullcontext()
        self._under_way: set[asyncio.Task[Any]] = set()

    async def connect(self, start_engine: Callable[[], Awaitable[Engine]]) -> None:
        self._engine = await start_engine()
        await on_main_thread(self._sampler.use, self._engine)

    async def prepare(self, step: int) -> PreparedStep | None:
        """Start the steps in order. None if the data is used up."""
        self._close_with_the_stream()
        rollout, rollouts = self._config.rollout, FilteredRollouts(self._filters, *self._limits)
        taken: list[Group] = []
        async with self._turn:
            if self.exhausted():
                return None
            for refill in range(1 + rollout.refill_rounds):
                positions = self._next_positions(rollout.groups_per_step - len(rollouts.survivors))
                groups = await self._groups(positions, step)
                await on_main_thread(self.admit, groups, rollouts, positions, step, refill > 0)
                taken += groups
                # A step ends with its pass over the data, so it never holds one prompt twice.
                is_full = len(rollouts.survivors) == rollout.groups_per_step
                if is_full or positions.stop % self.size() == 0:
                    break
        return await on_main_thread(self.pack, step, taken, rollouts, positions.stop)

    async def evaluate(self, step: int) -> dict[str, float]:
        """On the held-out prompts, with the weights that the engine has."""
        self._close_with_the_stream()
        groups = await self._sampler.held_out_groups(self._state(step, self._position))
        mean = finite_mean([Trajectory(group).reward for group in groups])
        return {"reward_mean": mean} | reward_metrics(groups)

    async def ask_engine(self, method: Callable[..., Awaitable[Any]], *arguments: Any) -> Any:
        """How the trainer reaches an engine that lives in the stream's process."""
        return await method(self._engine, *arguments)

    async def close(self) -> None:
        for task in self._under_way:
            task.cancel()
        if self._under_way:
            await asyncio.wait(self._under_way, timeout=SECONDS_TO_CLOSE)
        if self._engine is not None:
            await self._engine.close()
        self.end_hooks()

    def end_hooks(self) -> None:
        """End the processes of the rewards and the environment."""
        if isinstance(self._source, Sampler):
            self._source.close()

    def size(self) -> int:
        """Groups in one pass over the data."""
        return len(self._source)

    def planned_steps(self) -> int:
        """Refills can use the data up sooner."""
        one_pass = math.ceil(self.size() / self._config.rollout.groups_per_step)
        return self._config.train.steps or one_pass

    def exhausted(self) -> bool:
        return self._ends_at(self._position)

    def seek(self, position: int) -> None:
        self._position = position

    def first_prompt(self) -> np.ndarray:
        return self._sampler.prompts[0].ids

    def longest_prompt(self) -> int:
        return max(len(prompt.ids) for prompt in self._sampler.prompts)

    def _next_positions(self, count: int) -> range:
        start = self._position
        self._position += min(count, self.size() - start % self.size())
        return range(start, self._position)

    async def _groups(self, positions: range, step: int) -> list[Group]:
        source = self._source
        if isinstance(source, Sampler):
            return await source.groups(positions, self._state(step - 1, positions.stop))
        return await on_main_thread(lambda: [source[place % len(source)] for place in positions])

    def admit(
        self,
        groups: Sequence[Group],
        rollouts: FilteredRollouts,
        positions: range,
        step: int,
        is_refill: bool,
    ) -> None:
        """Validate, save and filter."""
        rollouts.validate(groups)
        if self._config.rollout.save:
            path = self._config.output_dir / "rollouts" / f"step_{step}.jsonl"
            with writing(path):
                path.parent.mkdir(parents=True, exist_ok=True)
                with path.open("a" if is_refill else "w") as file:
                    file.writelines(sample_to_line(sample) for group in groups for sample in group)
        seeds = np.random.SeedSequence(self._config.seed, spawn_key=(0, positions.start))
        seed_hooks(int(seeds.generate_state(1)[0]))
        rollouts.filter(groups)

    def pack(
        self, step: int, taken: list[Group], rollouts: FilteredRollouts, position: int
    ) -> PreparedStep:
        """Take the advantages, and deal the survivors out to the replicas as prefix trees."""
        config, batch = self._config, Batch(rollouts.survivors)
        if config.off_policy_correction.enabled and batch.sequences and not batch.has_logprobs:
            raise UserError(f"{NO_LOGPROBS} (first: {next(iter(batch.sequences)).origin})")
        if not config.has_critic:
            batch.add_advantages(config.advantage)
        trace, every = None, config.report.every
        is_last = step == self.planned_steps() or self._ends_at(position)
        if every and (step == 1 or step % every == 0 or is_last):
            trace = Trace(taken[: config.report.groups], rollouts.counts, batch, self._tokenizer)
        plan = StepPlan(batch, config.train.minibatches, self._rules, config.loss.reduction)

        computed, flops = plan.cost() if step > config.critic.warmup_steps else (0, 0.0)
        saved = 1 - computed / rollouts.all_tokens()
        metrics = rollouts.metrics() | {"computed_tokens": computed, "tokens_saved_ratio": saved}
        if isinstance(self._source, Sampler):
            versions = (sample.weights_version for group in taken for sample in group)
            oldest = min((each for each in versions if each is not None), default=step - 1)
            metrics |= reward_metrics(taken) | {"staleness": step - 1 - oldest}
        return PreparedStep(
            replica_batches=plan.replica_batches(),
            plan=plan if config.has_critic else None,
            metrics=metrics,
            filtered=rollouts.counts.trajectories,
            trace=trace,
            flops=flops,
            is_last=is_last,
            has_signal=batch.has_signal(),
            position=position,
        )

    @property
    def _sampler(self) -> Sampler:
        assert isinstance(self._source, Sampler)
        return self._source

    def _ends_at(self, position: int) -> bool:
        return self._config.train.steps is None and position >= self.size()

    def _state(self, completed_steps: int, position: int) -> SimpleNamespace:
        """The fields of Transformers' `TrainerState` that reward functions read."""
        return SimpleNamespace(
            global_step=completed_steps,
            max_steps=self.planned_steps(),
            epoch=position / self.size(),
        )

    def _close_with_the_stream(self) -> None:
        task = asyncio.current_task()
        assert task is not None
        self._under_way.add(task)
        task.add_done_callback(self._under_way.discard)
