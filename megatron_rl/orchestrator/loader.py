"""The loader, on rank 0: it orders steps from the stream, and hands them out in turn."""

import contextlib
import functools
import json
import logging
from collections import Counter, deque
from collections.abc import Awaitable, Callable, Sequence
from concurrent.futures import Future
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from megatron_rl.batching.rules import PackingRules
from megatron_rl.batching.step_plan import Columns, RankValues, ReplicaBatch
from megatron_rl.batching.trace import Traced
from megatron_rl.checkpoint.atomic import replace_file
from megatron_rl.config import Config
from megatron_rl.inference.engine import Engine
from megatron_rl.model.architecture import Architecture
from megatron_rl.orchestrator.stream import SECONDS_TO_CLOSE, PreparedStep, Stream
from megatron_rl.orchestrator.teaching import TeacherFacts
from megatron_rl.rollout.evaluation import Scores
from megatron_rl.runtime.errors import CallFailed, RunError
from megatron_rl.runtime.worker import InProcess, Worker

log = logging.getLogger(__name__)

STEPS_WITHOUT_SIGNAL_TO_WARN = 5


class Outcome(NamedTuple):
    """What every rank needs to know of a step's rollouts."""

    metrics: dict[str, float]
    flops: float
    position: int
    """In the data, past this step. What was only ordered is ordered again after a resume."""
    planned_steps: int


class Loader:
    """With staleness, the stream has a process of its own. Without, it runs while this waits."""

    def __init__(
        self, config: Config, model: Architecture, hf_assets: Path, rules: PackingRules
    ) -> None:
        self._config = config
        build = functools.partial(Stream, config, hf_assets, model.vocab, model.context, rules)
        self._stream: Worker | InProcess
        if config.rollout.max_staleness:
            self._stream = Worker("the loader", build, calls_servers=True)
            self._stream.end_if_silent_for(config.train.stall_timeout, "train.stall_timeout")
        else:
            self._stream = InProcess(build)
        self._stream.call(Stream.size)  # which raises what the stream's checks found
        self._ordered: deque[Future[Any]] = deque()
        """In the order that they will be collected."""
        self._last_ordered = self._steps_without_signal = 0
        self._empty_steps: list[Counter[str]] = []
        self._is_closed = False

    def meet_teacher(self, local: TeacherFacts | None) -> list[int]:
        return self._stream.call(Stream.meet_teacher, local)

    def connect(self, start_engine: Callable[[], Awaitable[Engine]]) -> None:
        self._stream.call(Stream.connect, start_engine)

    def ask_engine(self, method: Callable[..., Awaitable[Any]], *arguments: Any) -> Future[Any]:
        return self._stream.submit(Stream.ask_engine, method, *arguments)

    def planned_steps(self, step: int, position: int) -> int:
        return self._stream.call(Stream.planned_steps, step, position)

    def describe_data(self) -> dict[str, Any]:
        return self._stream.call(Stream.describe_data)

    def extended_template(self) -> str | None:
        return self._stream.call(Stream.extended_template)

    def first_prompt(self) -> np.ndarray:
        return self._stream.call(Stream.first_prompt)

    def seek(self, step: int, position: int, saved_data: dict[str, Any]) -> None:
        self._last_ordered = step
        self._stream.call(Stream.seek, position, saved_data)

    def order_steps(self, last: int) -> None:
        """All up to that one which have not been ordered."""
        while self._last_ordered < last:
            self._last_ordered += 1
            self._ordered.append(self._stream.submit(Stream.prepare, self._last_ordered))

    def order_evaluation(self, step: int, position: int, save_to: Path | None) -> None:
        self._ordered.appendleft(self._stream.submit(Stream.evaluate, step, position, save_to))

    def wait(self, *interruptions: Future[Any]) -> bool:
        """For the next order to be collected. False if one of these came first."""
        self._stream.wait(self._ordered[0], *interruptions)
        if not self._ordered[0].done():
            return False
        self._ordered[0].result()  # raises what went wrong
        return True

    def evaluation(self) -> Scores:
        return self._ordered.popleft().result()

    def next_step(self) -> list[ReplicaBatch]:
        """Each replica's micro-batches. With GAE, the advantages follow in `finish_gae`."""
        self._step: PreparedStep = self._ordered.popleft().result()
        return self._step.replica_batches

    def outcome(self) -> Outcome:
        step = self._step
        return Outcome(step.metrics, step.flops, step.position, step.planned_steps)

    def finish_gae(self, values: Sequence[RankValues]) -> list[Columns]:
        plan = self._step.plan
        assert plan is not None
        plan.take_values(values)
        plan.batch.add_advantages(self._config.advantage)
        has_signal = plan.batch.has_signal() or not self._config.learns_from_advantages_alone
        self._step = replace(self._step, has_signal=has_signal)
        returns = plan.batch.column("returns")
        if len(returns) and returns.var() > 0:
            unexplained = (returns - plan.batch.column("values")).var() / returns.var()
            self._step.metrics["critic/explained_variance"] = 1 - unexplained
        return plan.columns("advantages", "returns")

    def save_trace(self, step: int, traced: Sequence[Traced], histogram: list[int] | None) -> None:
        """If the step has one."""
        if self._step.trace is not None:
            path = self._config.output_dir / "traces" / f"step_{step}.json"
            replace_file(path, json.dumps(self._step.trace.filled(traced, histogram)))

    def note_outcome(self, trained: bool) -> None:
        """Warn of a run that learns nothing, and fail one that has nothing to learn from."""
        self._steps_without_signal = 0 if self._step.has_signal else self._steps_without_signal + 1
        if (
            self._steps_without_signal
            and self._steps_without_signal % STEPS_WITHOUT_SIGNAL_TO_WARN == 0
        ):
            log.warning(
                f"no learning signal for {self._steps_without_signal} steps: every advantage is 0, "
                "so the task is too hard or too easy, or the reward does not tell responses apart"
            )
        self._empty_steps = [] if trained else [*self._empty_steps, self._step.filtered]
        if len(self._empty_steps) >= self._config.rollout.max_empty_steps:
            counts = {
                name: sum(step[name] for step in self._empty_steps) for name in self._step.filtered
            }
            listed = ", ".join(f"{name}: {count}" for name, count in counts.items())
            raise RunError(
                f"{len(self._empty_steps)} steps in a row had nothing to train on "
                f"(rollout.max_empty_steps). Trajectories filtered out: {listed or 'none'}"
            )

    def close(self) -> None:
        if self._is_closed:
            return
        self._is_closed = True
        with contextlib.suppress(CallFailed, TimeoutError):
            self._stream.submit(Stream.close).result(SECONDS_TO_CLOSE + 5)
        self._stream.close()
