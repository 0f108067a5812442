"""Set up a run's tasks with the processes that they share, and sample or evaluate them."""

import asyncio
import contextlib
import logging
from types import SimpleNamespace

from megatron_rl.chat.tokenizer import Tokenizer
from megatron_rl.config import Config, RolloutConfig
from megatron_rl.config.tasks import ONLY_TASK
from megatron_rl.data.routes import RouteShape
from megatron_rl.inference.engine import Engine
from megatron_rl.rollout.agents.endpoint import prepare_to_serve
from megatron_rl.rollout.agents.host import AgentHost
from megatron_rl.rollout.environments import EnvironmentHost
from megatron_rl.rollout.episode_host import Host
from megatron_rl.rollout.episode_processes import Code, start_players
from megatron_rl.rollout.evaluation import Evaluation
from megatron_rl.rollout.rewards import start_rewards
from megatron_rl.rollout.task import Rollouts, SharedByTasks, Task
from megatron_rl.rollout.tools.host import ToolHost
from megatron_rl.runtime.errors import UserError
from megatron_rl.runtime.event_loop import run_concurrently
from megatron_rl.sources.prompts import Prompt

log = logging.getLogger(__name__)


class RolloutGenerator:
    """The source of a run's live rollouts, which turns the prompts of its tasks into episodes.

    The constructor loads the prompts, starts the processes for users' code, and checks that the
    two fit together. It needs no inference engine, so mistakes show before a model is loaded. Call
    `use` before sampling, and `close` at the end.

    Args:
        config: The run's config.
        tokenizer: The policy's tokenizer, with its chat template.
        context: The model's context length in tokens.
        trains: Whether to load the training prompts. If false, only `evaluate` can sample.
    """

    def __init__(
        self, config: Config, tokenizer: Tokenizer, context: int, trains: bool = True
    ) -> None:
        self.config = config
        configs = config.task_configs
        trained = config.task_weights if trains else {}
        slots = asyncio.Semaphore(config.rollout.max_concurrent_episodes)
        shared = SharedByTasks(config, tokenizer, context, slots)
        self.tasks: dict[str, Task] = {}
        """These are the run's tasks by name. A config without `tasks` has only `ONLY_TASK`."""
        with contextlib.ExitStack() as cleanup:
            # All processes start before the first check waits for one, so they import at once.
            lists = {name: task.rewards for name, task in configs.items()}
            rewards = start_rewards(lists, config.rollout.hook_timeout, cleanup)
            hooks = {name: _player_of(task.rollout) for name, task in configs.items()}
            players = start_players(hooks, config.rollout, cleanup)
            for name, task in configs.items():
                try:
                    self.tasks[name] = Task(
                        name, task, shared, rewards[name], players.get(name), name in trained
                    )
                except UserError as error:
                    raise UserError(f"tasks.{name}: {error}") if name else error from None
            self._cleanup = cleanup.pop_all()
        if config.eval.samples > 1 and not config.eval.temperature:
            log.warning("eval.temperature is 0, so a prompt's eval.samples will all be alike")
        _warn_of_unread_settings(config)

    def close(self) -> None:
        """Kill the processes that run the reward functions, the agents and the environments."""
        self._cleanup.close()

    def use(self, engine: Engine, routes: RouteShape | None = None) -> None:
        """Set the inference engine that generates the responses.

        Args:
            engine: Anything with `generate` and `context`. Prompts are limited to that context.
            routes: The shape of the MoE routing to ask the engine for, if training replays it.
        """
        for task in self.tasks.values():
            task.use(engine, routes)

    def limit_context(self, context: int) -> None:
        """Leave out the prompts that leave no room for a response within so many tokens."""
        for task in self.tasks.values():
            task.limit_context(context)

    async def sample(
        self, prompts: dict[int, Prompt], state: SimpleNamespace, task: str = ONLY_TASK
    ) -> Rollouts:
        """Play and score `rollout.group_size` training episodes for each prompt of one task.

        Args:
            prompts: The prompts by their position in the task's data. Seeds follow from positions.
            state: What reward functions get as `trainer_state`.
            task: The task's name.
        """
        return await self.tasks[task].sample(prompts, state)

    async def evaluate(self, state: SimpleNamespace) -> Evaluation:
        """Play and score the episodes of all tasks' held-out sets, concurrently.

        Args:
            state: What reward functions get as `trainer_state`. Its `global_step` sets the seeds.
        """
        results = await run_concurrently(task.evaluate(state) for task in self.tasks.values())
        sets = {name: groups for result in results for name, groups in result.items()}
        return Evaluation(self.config.eval, sets)


def _player_of(rollout: RolloutConfig) -> tuple[type[Host], Code] | None:
    """Return the user's code that plays a task's episodes, and the class that calls that code."""
    if rollout.agent:
        prepare_to_serve(rollout.agent_host)
        return AgentHost, rollout.agent
    if rollout.environment:
        return EnvironmentHost, rollout.environment
    if rollout.has_tools:
        return ToolHost, rollout.toolkit
    return None


def _warn_of_unread_settings(config: Config) -> None:
    """Warn of top-level data or rewards that every task replaces."""
    tasks = config.tasks.values()
    unread = [
        f"data.{key}"
        for key in config.data.changed("path", "eval_path")
        if all(key in task.data.model_fields_set for task in tasks)
    ]
    if config.rewards and all(task.rewards is not None for task in tasks):
        unread.append("rewards")
    if tasks and unread:
        log.warning(f"every task has its own {' and '.join(unread)}, so the top level's go unused")
