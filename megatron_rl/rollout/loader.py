"""The loader: it alone reads data, samples, filters and plans. It runs on rank 0."""

import math
import random
from collections import Counter
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from megatron_rl.algorithms.corrections import NO_LOGPROBS
from megatron_rl.config import Config
from megatron_rl.errors import RunError, UserError, writing
from megatron_rl.model.architecture import Architecture
from megatron_rl.packing.plan import PackingRules
from megatron_rl.rollout.batch import Batch
from megatron_rl.rollout.engines import Engine
from megatron_rl.rollout.filters import FilterChain
from megatron_rl.rollout.sampler import Sampler, finite_mean, reward_metrics
from megatron_rl.rollout.screening import Screening
from megatron_rl.rollout.step_plan import Columns, RankValues, Share, StepPlan
from megatron_rl.samples.files import RolloutFiles
from megatron_rl.samples.record import Group, trajectory_reward
from megatron_rl.samples.rows import sample_to_line
from megatron_rl.samples.text import Tokenizer


class Loader:
    def __init__(
        self,
        config: Config,
        model: Architecture,
        tokenizer: Tokenizer,
        rules: PackingRules,
        start_engine: Callable[[], Engine],
    ) -> None:
        self._config, self._model, self._rules = config, model, rules
        self._filters = FilterChain(config.rollout.filters)
        self._source: RolloutFiles | Sampler
        if config.rollout.path is not None:
            self._source = RolloutFiles(config.rollout.path, tokenizer)
            self._size = len(self._source)
        else:
            self._source = Sampler(config, tokenizer, model.context, start_engine)
            self._size = len(self._source.prompts)
        self._position = 0
        """Groups taken so far, over all passes. With the seed, it decides all that comes next."""
        self._empty_steps: list[Counter[str]] = []
        self._metrics: dict[str, float] = {}

    def planned_steps(self) -> int:
        """Refills can use the data up sooner."""
        return self._config.train.steps or math.ceil(
            self._size / self._config.rollout.groups_per_step
        )

    def exhausted(self) -> bool:
        return self._config.train.steps is None and self._position >= self._size

    def position(self) -> int:
        return self._position

    def seek(self, position: int) -> None:
        self._position = position

    def load_weights(self, weights: Iterator[tuple[str, Tensor]]) -> None:
        assert isinstance(self._source, Sampler)
        self._source.engine.load_weights(weights)

    def next_step(self, step: int) -> list[Share]:
        """Each data-parallel rank's share. With GAE, the advantages follow in `finish_gae`."""
        config = self._config
        self._screening = self._collect(step)
        batch = Batch(self._screening.survivors)
        if config.off_policy_correction.enabled and batch.sequences and not batch.has_logprobs:
            raise UserError(f"{NO_LOGPROBS} (first: {next(iter(batch.sequences)).origin})")
        if not config.has_critic:
            batch.add_advantages(config.advantage)
        self._plan = StepPlan(batch, config.train.minibatches, self._rules, config.loss.reduction)
        return self._plan.shares()

    def finish_gae(self, values: Sequence[RankValues]) -> list[Columns]:
        batch = self._plan.batch
        self._plan.take_values(values)
        batch.add_advantages(self._config.advantage)
        returns = batch.column("returns")
        if len(returns) and returns.var() > 0:
            unexplained = (returns - batch.column("values")).var() / returns.var()
            self._metrics["critic/explained_variance"] = 1 - unexplained
        return self._plan.columns("advantages", "returns")

    def metrics(self) -> dict[str, float]:
        return self._screening.metrics() | self._metrics

    def note_outcome(self, trained: bool) -> None:
        """Fail a run that only burns compute."""
        self._empty_steps = [] if trained else [*self._empty_steps, self._screening.filtered]
        if len(self._empty_steps) >= self._config.rollout.max_empty_steps:
            counts = {
                name: sum(step[name] for step in self._empty_steps)
                for name in self._screening.filtered
            }
            listed = (
                ", ".join(f"{name}: {count}" for name, count in counts.items())
                or "no filter is set"
            )
            raise RunError(
                f"{len(self._empty_steps)} steps in a row had nothing to train on "
                f"(rollout.max_empty_steps). Trajectories removed by each filter: {listed}"
            )

    def evaluate(self, step: int) -> dict[str, float]:
        assert isinstance(self._source, Sampler)
        groups = self._source.sample_held_out(self._reseed(1, step))
        mean = finite_mean([trajectory_reward(group) for group in groups])
        return {"reward_mean": mean} | reward_metrics(groups)

    def _collect(self, step: int) -> Screening:
        rollout = self._config.rollout
        screening = Screening(self._filters, self._model.vocab, self._model.context)
        taken: list[Group] = []
        for round_ in range(1 + rollout.refill_rounds):
            wanted = rollout.groups_per_step - len(screening.survivors)
            # A step ends with its pass over the data, so it never holds one prompt twice.
            if not wanted or (round_ and self._position % self._size == 0):
                break
            groups = self._take(wanted)
            screening.validate(groups)
            if rollout.save:
                self._save(groups, step, append=round_ > 0)
            screening.filter(groups)
            taken += groups
        self._metrics = reward_metrics(taken) if isinstance(self._source, Sampler) else {}
        return screening

    def _take(self, count: int) -> list[Group]:
        seed = self._reseed(0, self._position)
        epoch, start = divmod(self._position, self._size)
        indices = range(start, min(start + count, self._size))
        self._position += len(indices)
        if isinstance(self._source, RolloutFiles):
            return [self._source[index] for index in indices]
        order = np.arange(self._size)
        if self._config.data.shuffle:
            np.random.default_rng([self._config.seed, epoch]).shuffle(order)
        return self._source.sample(order[indices].tolist(), seed)

    def _reseed(self, *key: int) -> int:
        """Seed users' hooks and the engine from the run's progress, so that a resume repeats it."""
        seed = int(np.random.SeedSequence(self._config.seed, spawn_key=key).generate_state(1)[0])
        random.seed(seed)
        np.random.seed(seed)
        torch.manual_seed(seed)
        return seed

    def _save(self, groups: Sequence[Group], step: int, append: bool) -> None:
        path = self._config.output_dir / "rollouts" / f"step_{step}.jsonl"
        with writing(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            with path.open("a" if append else "w") as file:
                file.writelines(sample_to_line(sample) for group in groups for sample in group)
