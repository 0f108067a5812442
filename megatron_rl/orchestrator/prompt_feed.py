"""The feed of a run that samples: it chooses prompts from the tasks, and has them played."""

import asyncio
import functools
import time
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any

from megatron_rl.chat.tokenizer import Tokenizer
from megatron_rl.config import Config
from megatron_rl.config.tasks import ONLY_TASK
from megatron_rl.data.sample import Group, trajectories
from megatron_rl.orchestrator.feeds import DataState, Draw, Feed, Place, trainer_state
from megatron_rl.orchestrator.prompt_order import Chosen, NotScoredYet, PromptOrder
from megatron_rl.orchestrator.task_schedule import ScheduleState, TaskSchedule
from megatron_rl.rollout.generator import RolloutGenerator
from megatron_rl.rollout.metrics import reward_metrics, task_metrics
from megatron_rl.runtime.event_loop import on_main_thread, run_concurrently, task_group
from megatron_rl.sources.prompts import Prompt


@dataclass(eq=False)
class _Round:
    """Prompts whose episodes start together.

    A draw has one round, unless it holds a prompt whose last group is in the same draw, and so
    needs that group's rewards to know whether the prompt sits out.
    """

    chosen: list[Chosen] = field(default_factory=list)
    state: SimpleNamespace = field(default_factory=SimpleNamespace)
    """The state is what reward functions get as `trainer_state`."""
    groups: list[Group] = field(default_factory=list)
    reward_seconds: float = 0.0
    end: Place | None = None
    """This is the place after the round's prompts were chosen."""
    is_recorded: asyncio.Event = field(default_factory=asyncio.Event)


class PromptFeed(Feed):
    """Generates and scores a group of episodes for each prompt, of one task or of a mix."""

    def __init__(self, config: Config, tokenizer: Tokenizer, context: int) -> None:
        super().__init__(config)
        self.generator = RolloutGenerator(config, tokenizer, context)
        self._tasks = {name: self.generator.tasks[name] for name in config.task_weights}
        self._skips_flat = any(task.config.data.skip_flat_passes for task in self._tasks.values())
        self._choosing = asyncio.Lock()
        self._last_round: _Round | None = None
        self._round_of: dict[tuple[str, int], _Round] = {}
        """This maps a task and a prompt's index to the round that has yet to record its group."""

    async def draw(self, count: int, completed_steps: int) -> Draw | None:
        """Play and score the episodes of the next `count` prompts, as `Feed.draw` describes."""
        rounds = [_Round()]
        async with task_group() as playing, self._choosing:
            start, skipped_before = await on_main_thread(lambda: (self.place, self._skipped()))
            if not (self._config.train.steps or start.groups_left):
                return None
            total_steps = start.total_steps(completed_steps, self._config)

            def play(current: _Round) -> None:
                current.end = self.place
                current.state = trainer_state(completed_steps, total_steps, current.end.epoch)
                playing.create_task(self._play_and_record(current, self._last_round))
                self._last_round = current

            while awaited := await on_main_thread(self._choose, rounds[-1], count):
                if awaited is rounds[-1]:
                    play(awaited)
                    count -= len(awaited.chosen)
                    rounds.append(_Round())
                await awaited.is_recorded.wait()
            if not rounds[-1].chosen:
                return None
            play(rounds[-1])
            skipped = {name: now - skipped_before[name] for name, now in self._skipped().items()}
        return self._as_draw(rounds, start.state.position, skipped)

    def limit_length(self, max_tokens: int) -> None:
        """Leave out the prompts that would not leave room for a response within this length."""
        self.generator.limit_context(max_tokens)

    def step_metrics(self, draws: list[Draw], completed_steps: int) -> dict[str, float]:
        """Return the metrics of each reward and task, the staleness, and the skipped prompts."""
        groups = [group for draw in draws for group in draw.groups]
        versions = {sample.weights_version for group in groups for sample in group}
        oldest = min((number for number in versions if number is not None), default=completed_steps)
        metrics = reward_metrics(groups) | {
            "staleness": completed_steps - oldest,
            **{name: sum(draw.skipped[name] for draw in draws) for name in draws[0].skipped},
            "time_reward": sum(draw.reward_seconds for draw in draws),
        }
        if self._config.tasks:
            by_task: dict[str, list[Group]] = {name: [] for name in self._tasks}
            names = (chosen.task for draw in draws for chosen in draw.chosen)
            for name, group in zip(names, groups, strict=True):
                by_task[name].append(group)
            metrics |= task_metrics(by_task)
        return metrics

    @property
    def has_rewards(self) -> bool:
        """Whether any task has a reward function."""
        return any(task.config.rewards for task in self._tasks.values())

    @property
    def place(self) -> Place:
        """The place after the last draw that has started. It lacks the flat prompts."""
        cursors = {name: order.cursor for name, order in self._orders.items()}
        orders = {name: order.state for name, order in self._orders.items()}
        position = sum(cursor.state.position for cursor in cursors.values())
        left = {name: cursor.left_in_first_pass for name, cursor in cursors.items()}
        epoch = min(cursor.epoch for cursor in cursors.values())
        if not self._config.tasks:
            ends_pass = not cursors[ONLY_TASK].left_in_pass
            return Place(DataState(position, orders), epoch, ends_pass, left[ONLY_TASK])
        state = DataState(position, orders, self._schedule.state, self._resting_tasks)
        return Place(state, epoch, False, self._schedule.groups_until(left))

    def describe(self) -> dict[str, Any]:
        """Describe the prompts for a checkpoint: their number, and a checksum of their tokens."""
        prompt_sets = [task.prompts for task in self._tasks.values()]
        description = {
            "groups": sum(map(len, prompt_sets)),
            "rows": sum(len(prompts.rows) for prompts in prompt_sets),
            "checksum": sum(prompts.checksum for prompts in prompt_sets),
        }
        if self._config.tasks:
            return description
        return description | {"all_tried": prompt_sets[0].all_tried}

    def resume(self, progress: Mapping[str, Any]) -> Place:
        """Continue from a checkpoint's place, and number the prompts as its run did."""
        # A run that rendered all prompts at its start numbered only those that fit. The first
        # release always did that, and its checkpoints do not say so.
        is_one_task = not self._config.tasks and "tasks" not in progress
        if is_one_task and progress.get("data", {}).get("all_tried", True):
            self._tasks[ONLY_TASK].prompts.try_all()
        return self._with_flat_prompts(super().resume(progress))

    def distrust(self, draws: list[Draw]) -> None:
        """Keep these draws' prompts from sitting out, since wrong weights make most groups flat."""
        saved = draws[-1].end.state.orders
        for chosen in (chosen for draw in draws for chosen in draw.chosen):
            self._orders[chosen.task].forget(chosen, saved[chosen.task])

    def close(self) -> None:
        """End the processes of the rewards, the environments and the agents."""
        self.generator.close()

    @functools.cached_property
    def _orders(self) -> dict[str, PromptOrder]:
        """Create the orders on first use, since `limit_length` can change the data until then."""
        saved = self._saved_tasks()
        return {name: PromptOrder(task, saved.get(name)) for name, task in self._tasks.items()}

    @functools.cached_property
    def _schedule(self) -> TaskSchedule:
        saved = (self._resumed or {}).get("task_schedule")
        return TaskSchedule(self._config.task_weights, saved and ScheduleState(**saved))

    @functools.cached_property
    def _resting_tasks(self) -> dict[str, Any]:
        """The saved places of the tasks that this start does not train on, for when they return."""
        saved = self._saved_tasks().items()
        return {name: place for name, place in saved if name and name not in self._tasks}

    def _saved_tasks(self) -> Mapping[str, Any]:
        if self._resumed is None:
            return {}
        return self._resumed.get("tasks", {ONLY_TASK: self._resumed})

    def _skipped(self) -> dict[str, int]:
        """Count the prompts that have been skipped since the start, by the name of their metric."""
        orders = self._orders.values()
        skipped = {"prompts_left_out": sum(order.left_out for order in orders)}
        if self._skips_flat:
            skipped["prompts_sitting_out"] = sum(order.sat_out for order in orders)
        return skipped

    def _choose(self, current: _Round, count: int) -> _Round | None:
        """Fill a round with `count` prompts, or return the round whose rewards are needed first."""
        try:
            if self._config.tasks:
                while len(current.chosen) < count:
                    task = self._schedule.next_task()
                    if self._take(task, 1, current):
                        self._schedule.count(task)
            else:
                # This repeats only if all the rows that were left of a pass had to be skipped.
                while not current.chosen and (self._config.train.steps or self.place.groups_left):
                    self._take(ONLY_TASK, count, current)
        except NotScoredYet as unscored:
            return self._round_of[unscored.prompt_key]
        return None

    def _take(self, task: str, count: int, current: _Round) -> bool:
        """Add up to `count` of a task's prompts to a round, and return whether there were any."""
        taken = self._orders[task].take(count)
        current.chosen += taken
        if self._skips_flat:
            self._round_of |= {(task, chosen.prompt_index): current for chosen in taken}
        return bool(taken)

    async def _play_and_record(self, current: _Round, previous: _Round | None) -> None:
        await self._play(current)
        if self._skips_flat:
            # A step's checkpoint must hold the groups of all earlier steps, and of no later one.
            if previous is not None:
                await previous.is_recorded.wait()
            await on_main_thread(self._record, current)
        current.is_recorded.set()

    def _record(self, current: _Round) -> None:
        for chosen, group in zip(current.chosen, current.groups, strict=True):
            rewards = [episode.reward for episode in trajectories(group)]
            self._orders[chosen.task].record(chosen, rewards)
            self._round_of.pop((chosen.task, chosen.prompt_index), None)
        assert current.end is not None
        current.end = self._with_flat_prompts(current.end)

    def _with_flat_prompts(self, place: Place) -> Place:
        orders = {
            name: self._orders[name].with_flat_prompts(state)
            for name, state in place.state.orders.items()
        }
        return place._replace(state=place.state._replace(orders=orders))

    async def _play(self, current: _Round) -> None:
        """Play all tasks' prompts at once, and store the groups in the order of the prompts."""
        by_task: dict[str, dict[int, Prompt]] = defaultdict(dict)
        for chosen in current.chosen:
            by_task[chosen.task][chosen.position] = chosen.prompt
        groups = {}

        async def play_task(task: str) -> float:
            rollouts = await self.generator.sample(by_task[task], current.state, task)
            groups[task] = dict(zip(by_task[task], rollouts.groups, strict=True))
            return time.perf_counter() - rollouts.reward_seconds

        last_episode_end = max(await run_concurrently(map(play_task, by_task)))
        current.reward_seconds = time.perf_counter() - last_episode_end
        current.groups = [groups[chosen.task][chosen.position] for chosen in current.chosen]

    def _as_draw(self, rounds: list[_Round], position: int, skipped: dict[str, int]) -> Draw:
        groups = [group for played in rounds for group in played.groups]
        for played in rounds:
            played.groups = []  # A draw may be kept for `sample_again` without its samples.

        async def sample_again() -> Draw:
            await run_concurrently(map(self._play, rounds))
            return self._as_draw(rounds, position, skipped)

        assert rounds[-1].end is not None
        return Draw(
            groups,
            position,
            rounds[-1].end,
            chosen=[chosen for played in rounds for chosen in played.chosen],
            skipped=skipped,
            reward_seconds=sum(played.reward_seconds for played in rounds),
            sample_again=sample_again,
        )
