"""Where a run's groups come from: responses that are generated for prompts, or rollout files."""

import abc
import functools
import math
from collections.abc import Callable, Mapping
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple, TypeVar

import numpy as np

from megatron_rl.chat.tokenizer import Tokenizer
from megatron_rl.config import Config
from megatron_rl.data.sample import Group
from megatron_rl.orchestrator.cursor import CursorState, DataCursor, Sizes, state_from_checkpoint
from megatron_rl.rollout.generator import RolloutGenerator
from megatron_rl.rollout.metrics import reward_metrics
from megatron_rl.runtime.errors import UserError
from megatron_rl.runtime.event_loop import on_main_thread
from megatron_rl.runtime.seeds import shuffled_order
from megatron_rl.sources.rollout_files import RolloutFiles

Item = TypeVar("Item")


class Place(NamedTuple):
    """A run's place in its data: the cursor's state, and how much of the data is used up."""

    cursor: CursorState
    epoch: float
    ends_pass: bool
    groups_left: int
    """The number of groups that the run has not used even once."""

    def total_steps(self, completed_steps: int, config: Config) -> int:
        """Return the length of a run that has reached this place after so many steps."""
        steps_left = math.ceil(self.groups_left / config.rollout.groups_per_step)
        return config.train.steps or completed_steps + steps_left


class Draw(NamedTuple):
    """The groups that a feed has supplied for one request."""

    groups: list[Group]
    positions: range
    """The positions in the data that were used, including those of any skipped rows."""
    end: Place
    reward_seconds: float = 0.0


class Feed(abc.ABC):
    """Supplies groups in the order of the data. Creating one checks its data and users' code."""

    def __init__(self, config: Config) -> None:
        self._config = config
        self._resumed: Mapping[str, Any] | None = None

    @abc.abstractmethod
    async def draw(self, count: int, completed_steps: int) -> Draw | None:
        """Return up to `count` groups from one pass over the data, or None if the run has no more.

        Calls take their places in the data in the order in which they start.
        """

    @abc.abstractmethod
    def limit_length(self, max_tokens: int) -> None:
        """Leave out the data that would give samples of more tokens than this."""

    @abc.abstractmethod
    def step_metrics(self, draws: list[Draw], completed_steps: int) -> dict[str, float]:
        """Return the metrics that only this kind of feed has, for all the draws of a step."""

    @property
    @abc.abstractmethod
    def has_rewards(self) -> bool:
        """Whether the groups are meant to come with rewards."""

    @abc.abstractmethod
    def _sizes(self) -> Sizes: ...

    @abc.abstractmethod
    def _shuffle(self, size: int, pass_number: int, file: int) -> np.ndarray: ...

    @property
    def extended_template(self) -> str | None:
        """The chat template that shows the tools of SFT rows, if the run's own ignores them."""
        return None

    @property
    def place(self) -> Place:
        """The place after the last draw that has started."""
        cursor = self._cursor
        return Place(cursor.state, cursor.epoch, not cursor.left_in_pass, cursor.left_in_first_pass)

    def describe(self) -> dict[str, Any]:
        """Describe the data for a checkpoint, so that a resume can tell if it has changed."""
        return {"groups": sum(self._sizes().values())}

    def resume(self, progress: Mapping[str, Any]) -> None:
        """Continue from the place that a checkpoint's progress records. Call it before `draw`."""
        self._resumed = progress

    def close(self) -> None:  # noqa: B027
        """End any processes that run users' code."""

    @functools.cached_property
    def _cursor(self) -> DataCursor:
        """Create the cursor on first use, since `limit_length` can change the data until then."""
        sizes = self._sizes()
        state = state_from_checkpoint(self._resumed, sizes) if self._resumed else None
        from_files = self._config.rollout.path is not None
        shuffles = self._config.rollout.shuffle if from_files else self._config.data.shuffle
        return DataCursor(sizes, self._shuffle if shuffles else None, state)

    def _take(
        self, count: int, load: Callable[[int], Item | None], may_skip: bool = True
    ) -> tuple[dict[int, Item], Place, Place]:
        """Return the next items by position, and the places before and after them."""
        start = self.place
        items: dict[int, Item] = {}
        # This repeats only if all the rows that were left of a pass had to be skipped.
        while not items and (self._config.train.steps or self._cursor.left_in_first_pass):
            items = self._cursor.take(count, load, may_skip)
        return items, start, self.place


class PromptFeed(Feed):
    """Generates and scores a group of episodes for each prompt of `data.path`."""

    def __init__(self, config: Config, tokenizer: Tokenizer, context: int) -> None:
        super().__init__(config)
        self.generator = RolloutGenerator(config, tokenizer, context)

    async def draw(self, count: int, completed_steps: int) -> Draw | None:
        """Play and score the episodes of the next `count` prompts, as `Feed.draw` describes."""
        prompts, start, end = await on_main_thread(self._take, count, self.generator.prompts.get)
        if not prompts:
            return None
        total_steps = start.total_steps(completed_steps, self._config)
        state = trainer_state(completed_steps, total_steps, end.epoch)
        rollouts = await self.generator.sample(prompts, state)
        positions = range(start.cursor.position, end.cursor.position)
        return Draw(rollouts.groups, positions, end, rollouts.reward_seconds)

    def limit_length(self, max_tokens: int) -> None:
        """Leave out the prompts that would not leave room for a response within this length."""
        self.generator.limit_context(max_tokens)

    def step_metrics(self, draws: list[Draw], completed_steps: int) -> dict[str, float]:
        """Return the metrics of each reward function, the staleness, and the skipped prompts."""
        groups = [group for draw in draws for group in draw.groups]
        versions = {sample.weights_version for group in groups for sample in group}
        oldest = min((number for number in versions if number is not None), default=completed_steps)
        return reward_metrics(groups) | {
            "staleness": completed_steps - oldest,
            "prompts_left_out": sum(len(draw.positions) for draw in draws) - len(groups),
            "time_reward": sum(draw.reward_seconds for draw in draws),
        }

    @property
    def has_rewards(self) -> bool:
        """Whether the config names a reward function."""
        return bool(self._config.rewards)

    def describe(self) -> dict[str, Any]:
        """Describe the prompts for a checkpoint: their number, and a checksum of their tokens."""
        prompts = self.generator.prompts
        details = {"rows": len(prompts.rows), "checksum": prompts.checksum}
        return super().describe() | details | {"all_tried": prompts.all_tried}

    def resume(self, progress: Mapping[str, Any]) -> None:
        """Continue from a checkpoint's place, and number the prompts as its run did."""
        super().resume(progress)
        # A run that rendered all prompts at its start numbered only those that fit. The first
        # release always did that, and its checkpoints do not say so.
        if progress.get("data", {}).get("all_tried", True):
            self.generator.prompts.try_all()

    def close(self) -> None:
        """End the processes of the rewards, the environment and the agent."""
        self.generator.close()

    def _sizes(self) -> Sizes:
        return {"prompts": len(self.generator.prompts)}

    def _shuffle(self, size: int, pass_number: int, file: int) -> np.ndarray:
        return shuffled_order(size, self._config.seed, pass_number)


class FileFeed(Feed):
    """Reads finished rollouts or SFT examples from `rollout.path`."""

    def __init__(self, config: Config, tokenizer: Tokenizer, context: int) -> None:
        super().__init__(config)
        rollout = config.rollout
        assert rollout.path is not None
        self._files = RolloutFiles(
            rollout.path,
            tokenizer,
            rollout.reward_key,
            needs_rewards=config.needs_rewards,
            max_tokens=context,
        )
        saved = (config.output_dir / "rollouts").resolve()
        if rollout.save and any(path.resolve().parent == saved for path in self._files.paths):
            raise UserError(f"rollout.save would write over rollout.path, in {saved}: change one")

    async def draw(self, count: int, completed_steps: int) -> Draw | None:
        """Read the next `count` groups, as `Feed.draw` describes."""
        files = self._files
        may_skip = not files.all_tried
        groups, start, end = await on_main_thread(self._take, count, files.__getitem__, may_skip)
        positions = range(start.cursor.position, end.cursor.position)
        return Draw(list(groups.values()), positions, end) if groups else None

    def limit_length(self, max_tokens: int) -> None:
        """Leave out the SFT rows that have more tokens than this."""
        self._files.shorten_to(max_tokens)

    def step_metrics(self, draws: list[Draw], completed_steps: int) -> dict[str, float]:
        """Return the number of SFT rows that have been left out so far."""
        return {} if self._config.needs_rewards else {"rows_left_out": len(self._files.left_out)}

    def describe(self) -> dict[str, Any]:
        """Describe the files for a checkpoint: their groups, and whether all rows were checked."""
        return super().describe() | {"all_tried": self._files.all_tried}

    def resume(self, progress: Mapping[str, Any]) -> None:
        """Continue from a checkpoint's place, and number the groups as its run did."""
        super().resume(progress)
        if progress.get("data", {}).get("all_tried"):
            self._files.try_all()

    @property
    def has_rewards(self) -> bool:
        """Whether any row has a reward."""
        return self._files.has_rewards

    @property
    def extended_template(self) -> str | None:
        """The chat template that shows the tools of SFT rows, if the run's own ignores them."""
        return self._files.extended_template

    def _sizes(self) -> Sizes:
        sizes = self._files.groups_by_file
        return dict(zip(_short_names(self._files.paths) or ["rows"], sizes, strict=True))

    def _shuffle(self, size: int, pass_number: int, file: int) -> np.ndarray:
        return shuffled_order(size, self._config.seed, pass_number, file)


def open_feed(config: Config, tokenizer: Tokenizer, context: int) -> Feed:
    """Create the feed that `rollout.source` asks for, for samples of up to `context` tokens."""
    kind = PromptFeed if config.rollout.path is None else FileFeed
    return kind(config, tokenizer, context)


def trainer_state(completed_steps: int, total_steps: int, epoch: float) -> SimpleNamespace:
    """Return the fields of Transformers' `TrainerState` that reward functions read."""
    return SimpleNamespace(
        global_step=completed_steps,
        max_steps=total_steps,
        epoch=epoch,
        is_world_process_zero=True,
        is_local_process_zero=True,
    )


def _short_names(paths: list[Path]) -> list[str]:
    """Name files without their folder where that is unambiguous, so the folder can be moved."""
    names = [path.name for path in paths]
    return names if len(set(names)) == len(names) else list(map(str, paths))
