"""One reward function as the trainer sees it: its worker processes, and its time limit."""

import functools
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

from megatron_rl.config import Reward
from megatron_rl.rollout import builtin_rewards
from megatron_rl.rollout.answer_checks import check_answers_for_built_in, warn_of_empty_answers
from megatron_rl.rollout.reward_host import CallResult, RewardHost
from megatron_rl.runtime.errors import CallTimedOut
from megatron_rl.runtime.hooks import FailureTracker
from megatron_rl.runtime.launcher import usable_cores
from megatron_rl.runtime.worker import Worker, startup_timeout
from megatron_rl.runtime.worker_pool import WorkerPool
from megatron_rl.sources.prompt_rows import PromptRows

# A function that is called per group gets at most this many worker processes.
MAX_PROCESSES = 16


class Response(NamedTuple):
    """The last response of one episode, in the form that reward functions get it."""

    arguments: dict[str, Any]
    """This holds the response's entry in each list argument, such as `prompts` or a data column."""
    boundaries: builtin_rewards.Boundaries
    """The boundaries say how the response began and ended. Only built-in rewards get them."""


class RewardFunction:
    """A handle on one reward function, which runs in a pool of worker processes.

    A function that scores whole steps has a single worker, so its calls take turns. The pool of a
    function that scores single groups grows when groups have to wait.

    Args:
        name: The function's unique name in metrics and messages.
        reward: The function's entry in the config.
        group_timeout: The seconds that a call with one group may take (`rollout.hook_timeout`).
    """

    def __init__(self, name: str, reward: Reward, group_timeout: float) -> None:
        self.name = name
        self.weight = reward.weight
        self.group_timeout = group_timeout
        short_name = reward.name.removeprefix(f"{builtin_rewards.__name__}:")
        self._is_built_in = short_name in builtin_rewards.BUILT_IN
        self.per_group = reward.per_group or self._is_built_in
        self.failures = FailureTracker(f"the reward `{name}`", "response")
        self.seconds_per_response: dict[str, float] = {}
        """This is the pace measured on the latest whole step, for "train" and for "eval"."""

        # Unpickling the built-ins makes a worker import the graders, so send them only if needed.
        built_in = {} if ":" in reward.name else builtin_rewards.BUILT_IN
        build = functools.partial(RewardHost, name, reward.spec("reward"), built_in)
        max_processes = MAX_PROCESSES if self.per_group else 1
        if self._is_built_in:  # Built-ins only compute, so more processes than cores cannot help.
            max_processes = min(max_processes, usable_cores())
        start_worker = functools.partial(Worker, f"the reward `{name}`", build)
        self.pool = WorkerPool(start_worker, max_processes)

    def check(self, rows: PromptRows, origin: str) -> None:
        """Raise a `UserError` if the function cannot score a data set, and warn of empty answers.

        Args:
            rows: The data set.
            origin: Names the data set in messages.
        """
        worker = self.pool.first_worker
        timeout = startup_timeout(self.group_timeout)
        names = worker.call(RewardHost.check_signature, list(rows.columns), origin, timeout=timeout)
        if self._is_built_in:
            answers = rows.gold.get("answer")
            worker.call(check_answers_for_built_in, answers, origin, timeout=timeout)
            return
        for column, answers in rows.gold.items():
            if column in names:
                warn_of_empty_answers(answers, column, f"which the reward `{self.name}` reads")

    async def call(
        self,
        worker: Worker,
        responses: Sequence[Response],
        state: SimpleNamespace,
        seed: int,
        timeout: float,
    ) -> CallResult:
        """Call the function once with these responses, and return its scores.

        Args:
            worker: A worker that the caller has borrowed from `pool`.
            responses: The responses to score.
            state: What the function gets as `trainer_state`.
            seed: The seed for the global random generators during the call.
            timeout: The limit in seconds. Starting the worker does not count towards it.

        Raises:
            CallTimedOut: If the time ran out. The worker is killed, and the message has its stack.
            CallFailed: If the function raised, or its process died.
        """
        columns = {
            name: [response.arguments[name] for response in responses]
            for name in responses[0].arguments
        }
        if self._is_built_in:
            columns["boundaries"] = [response.boundaries for response in responses]
        try:
            return await worker.ask(RewardHost.call, columns, state, seed, timeout=timeout)
        except CallTimedOut:
            raise CallTimedOut(worker.end_stuck(f"was ended after {timeout:g} s")) from None
