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
from megatron_rl.algorithms.group_estimators import group_estimator
from megatron_rl.batching.batch import Batch
from megatron_rl.batching.filters import FilterChain
from megatron_rl.batching.rules import PackingRules
from megatron_rl.batching.step_plan import Cost, ReplicaBatch, StepPlan
from megatron_rl.batching.trace import Trace
from megatron_rl.chat.tokenizer import Tokenizer
from megatron_rl.checkpoint.atomic import replace_file
from megatron_rl.config import Config
from megatron_rl.data.sample import Group
from megatron_rl.data.validation import NO_MASK, refuse
from megatron_rl.inference.engine import Engine
from megatron_rl.orchestrator.filtered import FilteredRollouts
from megatron_rl.orchestrator.teaching import TeacherFacts, Teaching
from megatron_rl.rollout.evaluation import Scores
from megatron_rl.rollout.metrics import reward_metrics
from megatron_rl.rollout.sampler import Sampler
from megatron_rl.runtime.errors import UserError, warn_once, writing
from megatron_rl.runtime.event_loop import on_main_thread
from megatron_rl.runtime.randomness import seed_hooks
from megatron_rl.sources.prompts import Prompt
from megatron_rl.sources.rollout_files import RolloutFiles
from megatron_rl.sources.saved_rows import lines_of_group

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
    planned_steps: int
    """The run's, as they now stand: refills and prompts that do not fit use the data up sooner."""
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
        rollout = config.rollout
        self._filters = FilterChain(rollout.filters, rollout.hook_timeout)
        self._estimator = group_estimator(config.advantage, rollout.hook_timeout)
        self._teaching = Teaching(config)
        self._tokenizer = Tokenizer(hf_assets, config.data.chat_template_kwargs)
        self._source: RolloutFiles | Sampler
        if rollout.path is not None:
            self._source = RolloutFiles(
                rollout.path,
                self._tokenizer,
                rollout.reward_key,
                needs_rewards=config.needs_rewards,
                max_tokens=context,
            )
            _refuse_saving_over(self._source.paths, config)
        else:
            self._source = Sampler(config, self._tokenizer, context)
        self._engine: Engine | None = None
        self._position = 0
        # With refills, where a step starts is known only when the one before has its groups.
        self._turn: Any = asyncio.Lock() if rollout.refill_rounds else contextlib.nullcontext()
        self._under_way: set[asyncio.Task[Any]] = set()

    async def meet_teacher(self, local: TeacherFacts | None) -> list[int]:
        """Check the teacher, before `connect`. Returns the ids that count as the same end."""
        context = await self._teaching.meet(self._tokenizer, local)
        self._limits = self._limits[0], min(self._limits[1], context or self._limits[1])
        if isinstance(self._source, RolloutFiles):
            await on_main_thread(self._source.shorten_to, self._limits[1])
        if isinstance(self._source, Sampler):
            await on_main_thread(self._source.keep_within, context)
        return self._teaching.end_ids

    async def connect(self, start_engine: Callable[[], Awaitable[Engine]]) -> None:
        self._engine = await start_engine()
        await on_main_thread(self._sampler.use, self._engine, self._rules.routes)

    async def prepare(self, step: int) -> PreparedStep | None:
        """Start the steps in order. None if the data is used up."""
        self._close_with_the_stream()
        rollout, rollouts = self._config.rollout, FilteredRollouts(self._filters, *self._limits)
        taken: list[Group] = []
        places, reward_seconds = 0, 0.0
        async with self._turn:
            for refill in range(1 + rollout.refill_rounds):
                missing = rollout.groups_per_step - len(rollouts.survivors)
                positions, groups, seconds = await self._next_groups(missing, step)
                if not positions:
                    return None
                reward_seconds += seconds
                await on_main_thread(self.admit, groups, rollouts, positions, step, refill > 0)
                taken, places = taken + groups, places + len(positions)
                # A step ends with its pass over the data, so it never holds one prompt twice.
                is_full = len(rollouts.survivors) == rollout.groups_per_step
                if is_full or positions.stop % self.size() == 0:
                    break
        batch = await on_main_thread(self._batch_of, rollouts)
        await self._teaching.add_logprobs(batch.sequences.values())
        prepared = await on_main_thread(self.pack, step, taken, rollouts, batch, positions.stop)
        if isinstance(self._source, Sampler):
            prepared.metrics["prompts_left_out"] = places - len(taken)
            prepared.metrics["time_reward"] = reward_seconds
        elif not self._config.needs_rewards:
            prepared.metrics["rows_left_out"] = len(self._source.left_out)
        return prepared

    async def evaluate(self, step: int, position: int, save_to: Path | None) -> Scores:
        """On the held-out prompts, with the weights that the engine has."""
        self._close_with_the_stream()
        evaluation = await self._sampler.evaluate(self._state(step, range(position, position)))
        if save_to is not None:
            await on_main_thread(lambda: replace_file(save_to, "".join(evaluation.lines())))
        return evaluation.scores()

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
        await self._teaching.close()
        self.end_hooks()

    def end_hooks(self) -> None:
        """End the processes of the rewards, the environment and the agent."""
        if isinstance(self._source, Sampler):
            self._source.close()

    def size(self) -> int:
        """Groups in one pass over the data."""
        return len(self._source)

    def planned_steps(self, step: int, position: int) -> int:
        """For a run that has reached this place in the data after that many steps."""
        left = math.ceil((self.size() - position) / self._config.rollout.groups_per_step)
        return self._config.train.steps or step + max(left, 0)

    def describe_data(self) -> dict[str, Any]:
        """For a checkpoint, whose data position has no meaning without it."""
        if isinstance(self._source, RolloutFiles):
            return {"groups": self.size()}
        prompts = self._source.prompts
        sizes = {"groups": self.size(), "rows": len(prompts.rows)}
        return sizes | {"checksum": prompts.checksum, "all_tried": prompts.all_tried}

    def seek(self, position: int, saved_data: dict[str, Any]) -> None:
        self._position = position
        # Checkpoints that do not say are from runs that tried all prompts at their start.
        if isinstance(self._source, Sampler) and saved_data.get("all_tried", True):
            prompts = self._source.prompts
            if saved_data.get("rows", len(prompts.rows)) == len(prompts.rows):
                prompts.try_all()

    def extended_template(self) -> str | None:
        """Return the template that shows SFT rows' tools, if the run's own ignores them."""
        return self._source.extended_template if isinstance(self._source, RolloutFiles) else None

    def first_prompt(self) -> np.ndarray:
        return next(iter(self._sampler.prompts)).ids

    def longest_prompt(self) -> int:
        return self._sampler.prompts.longest()

    async def _next_groups(self, count: int, step: int) -> tuple[range, list[Group], float]:
        """Return the next places in the data, their groups, and the seconds that scoring took.

        The places lie within one pass. There are none once the data is used up.
        """
        source = self._source
        if isinstance(source, RolloutFiles):
            return *await on_main_thread(self._take_groups, source, count), 0.0
        positions, prompts = await on_main_thread(self._take_prompts, count)
        if not positions:
            return positions, [], 0.0
        rollouts = await source.sample(prompts, self._state(step - 1, positions))
        return positions, rollouts.groups, rollouts.reward_seconds

    def _take_prompts(self, count: int) -> tuple[range, dict[int, Prompt]]:
        start = self._position
        prompts: dict[int, Prompt] = {}
        if self._is_used_up():
            return range(0), {}
        # After a change of the data, all that is left of a pass may be too long.
        while not prompts:
            prompts, self._position = self._sampler.take(self._position, count)
        return range(start, self._position), prompts

    def _take_groups(self, files: RolloutFiles, count: int) -> tuple[range, list[Group]]:
        start = self._position
        seed = self._config.seed if self._config.rollout.shuffle else None
        groups: list[Group] = []
        # All the rows that remain of a pass may be left out.
        while not groups and not self._is_used_up():
            groups, self._position = files.take(self._position, count, seed)
        return range(start, self._position) if groups else range(0), groups

    def _is_used_up(self) -> bool:
        return self._config.train.steps is None and self._position >= self.size()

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
                    for group in groups:
                        file.writelines(lines_of_group(group, step, self._tokenizer))
        seeds = np.random.SeedSequence(self._config.seed, spawn_key=(0, positions.start))
        seed_hooks(int(seeds.generate_state(1)[0]))
        rollouts.filter(groups)

    def pack(
        self, step: int, taken: list[Group], rollouts: FilteredRollouts, batch: Batch, position: int
    ) -> PreparedStep:
        """Take the advantages, and deal the survivors out to the replicas as prefix trees."""
        config = self._config
        if not config.has_critic:
            batch.add_advantages(config.advantage, self._estimator)
        trace, every = None, config.report.every
        planned_steps = self.planned_steps(step, position)
        if every and (step == 1 or step % every == 0 or step == planned_steps):
            trace = Trace(taken[: config.report.groups], rollouts.counts, batch, self._tokenizer)
        plan = StepPlan(batch, config.train.minibatches, self._rules, config.loss.reduction)

        cost = plan.cost() if step > config.critic.warmup_steps else Cost()
        metrics = rollouts.metrics(batch.needs_rewards) | {
            "computed_tokens": cost.computed_tokens,
            "backward_tokens": cost.backward_tokens,
            "tokens_saved_ratio": 1 - cost.computed_tokens / rollouts.all_tokens(),
        }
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
            flops=cost.flops,
            planned_steps=planned_steps,
            has_signal=batch.has_signal() or not config.learns_from_advantages_alone,
            position=position,
        )

    def _batch_of(self, rollouts: FilteredRollouts) -> Batch:
        """Refuses rollouts that lack what the config needs of the sampler."""
        config = self._config
        self._teaching.mask_unreadable(rollouts.survivors)
        batch = Batch(rollouts.survivors, self._needs_rewards(), self._rules.routes)
        if batch.sequences and not batch.has_logprobs:
            origin = next(iter(batch.sequences)).origin
            if config.off_policy_correction.enabled:
                raise UserError(f"{NO_LOGPROBS} (first: {origin})")
            if config.loss.anchors_on_rollout:
                warn_once("there are no rollout_logprobs, so the ratio is to the old ones", origin)
        if config.rollout.truncates:
            refuse([f"{s.origin}: {NO_MASK}" for s in batch.sequences if s.sampling_mask is None])
        return batch

    def _needs_rewards(self) -> bool:
        """Beside a teacher they are optional. Where there are some, a missing one is a failure."""
        config, source = self._config, self._source
        if not config.distillation.teacher or config.advantage.estimator == "given":
            return config.needs_rewards
        return source.has_rewards if isinstance(source, RolloutFiles) else bool(config.rewards)

    @property
    def _sampler(self) -> Sampler:
        assert isinstance(self._source, Sampler)
        return self._source

    def _state(self, completed_steps: int, positions: range) -> SimpleNamespace:
        """The fields of Transformers' `TrainerState` that reward functions read."""
        return SimpleNamespace(
            global_step=completed_steps,
            max_steps=self.planned_steps(completed_steps, positions.start),
            epoch=positions.stop / self.size(),
            is_world_process_zero=True,
            is_local_process_zero=True,
        )

    def _close_with_the_stream(self) -> None:
        task = asyncio.current_task()
        assert task is not None
        self._under_way.add(task)
        task.add_done_callback(self._under_way.discard)


def _refuse_saving_over(paths: Sequence[Path], config: Config) -> None:
    saved = (config.output_dir / "rollouts").resolve()
    if config.rollout.save and any(path.resolve().parent == saved for path in paths):
        raise UserError(f"rollout.save would write over rollout.path, in {saved}: change one")
