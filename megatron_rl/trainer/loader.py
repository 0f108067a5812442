"""The loader, on rank 0: it orders steps from the producer, and hands them out in turn."""

import functools
import json
import logging
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from torch import Tensor

from megatron_rl.batching.rules import PackingRules
from megatron_rl.batching.step_plan import Columns, RankValues, ReplicaBatch
from megatron_rl.batching.stream import PreparedStep, Producer
from megatron_rl.batching.trace import Traced
from megatron_rl.checkpoint.atomic import replace_file
from megatron_rl.config import Config
from megatron_rl.inference.engine import Engine
from megatron_rl.inference.servers.pool import ServerEngine
from megatron_rl.model.architecture import Architecture
from megatron_rl.runtime.errors import RunError
from megatron_rl.runtime.worker import InProcess, Worker
from megatron_rl.trainer.probe import Probe

log = logging.getLogger(__name__)

STEPS_WITHOUT_SIGNAL_TO_WARN = 5


class Outcome(NamedTuple):
    metrics: dict[str, float]
    flops: float
    is_last: bool


class Loader:
    """The engine's weights change only while nothing is on order, so each step has one version."""

    def __init__(
        self,
        config: Config,
        model: Architecture,
        hf_assets: Path,
        rules: PackingRules,
        start_engine: Callable[[], Engine],
    ) -> None:
        self._config, self._rules = config, rules
        self._engine = functools.cache(start_engine)
        build = functools.partial(Producer, config, hf_assets, model.vocab, model.context, rules)
        self._producer: Worker[Producer] | InProcess[Producer]
        if config.rollout.max_staleness:
            self._producer = Worker("the loader", functools.partial(build, start_engine))
        else:
            self._producer = InProcess(functools.partial(build, self._engine))
        self._steps = self._producer.call(Producer.planned_steps)
        self._on_order, self._arrived = 0, deque[PreparedStep | None]()
        self._position = self._steps_without_signal = 0
        self._empty_steps: list[Counter[str]] = []

    def planned_steps(self) -> int:
        return self._steps

    def exhausted(self) -> bool:
        return self._producer.call(Producer.exhausted)

    def position(self) -> int:
        """Past the last step handed out. What was only ordered is ordered again after a resume."""
        return self._position

    def seek(self, position: int) -> None:
        self._position = position
        self._producer.call(Producer.seek, position)

    def idle(self) -> bool:
        """Whether no step is waiting or on its way."""
        return not (self._on_order or self._arrived)

    def order(self, first_step: int, count: int, weights_version: int) -> None:
        for step in range(first_step, min(first_step + count, self._steps + 1)):
            self._producer.submit(Producer.prepare, step, weights_version)
            self._on_order += 1

    def await_orders(self, count: int | None = None) -> None:
        for _ in range(self._on_order if count is None else count):
            self._arrived.append(self._producer.result())
            self._on_order -= 1

    def next_step(self) -> list[ReplicaBatch]:
        """Each data-parallel rank's share. With GAE, the advantages follow in `finish_gae`."""
        self.await_orders(0 if self._arrived else 1)
        step = self._arrived.popleft()
        assert step is not None
        self._step, self._position = step, step.position
        return step.replica_batches

    def finish_gae(self, values: Sequence[RankValues]) -> list[Columns]:
        plan = self._step.plan
        assert plan is not None
        plan.take_values(values)
        plan.batch.add_advantages(self._config.advantage)
        self._step = replace(self._step, has_signal=plan.batch.has_signal())
        returns = plan.batch.column("returns")
        if len(returns) and returns.var() > 0:
            unexplained = (returns - plan.batch.column("values")).var() / returns.var()
            self._step.metrics["critic/explained_variance"] = 1 - unexplained
        return plan.columns("advantages", "returns")

    def finish_step(
        self, step: int, traced: Sequence[Traced], histogram: list[int] | None
    ) -> Outcome:
        """Save the step's trace, if it has one."""
        if self._step.trace is not None:
            path = self._config.output_dir / "traces" / f"step_{step}.json"
            replace_file(path, json.dumps(self._step.trace.filled(traced, histogram)))
        return Outcome(self._step.metrics, self._step.flops, self._step.is_last)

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

    def evaluate(self, step: int) -> dict[str, float]:
        self.await_orders()
        return self._producer.call(Producer.evaluate, step)

    def receive_weights(self, weights: Iterator[tuple[str, Tensor]]) -> None:
        assert not self._on_order
        self._engine().receive_weights(weights)

    def use_weights(self) -> None:
        self._engine().use_weights()

    def probe(self) -> Probe:
        engine = self._engine()
        assert isinstance(engine, ServerEngine)
        prompt = self._producer.call(Producer.first_prompt)
        return Probe(engine, prompt, self._config.rollout, self._rules)

    def close(self) -> None:
        self._producer.close()
