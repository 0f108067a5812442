"""How far a gradient is from the reference's, and how far it may be."""

import contextlib
import itertools
import math
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from megatron_rl.batching.balance import plan_update
from megatron_rl.batching.batch import Batch
from megatron_rl.batching.rules import packing_rules
from megatron_rl.batching.step_plan import ReplicaBatch, StepPlan
from megatron_rl.config import Config
from megatron_rl.engine.trainable import Gradient
from megatron_rl.engine.verification import routes, synthetic
from megatron_rl.engine.verification.adapted import Adaptation
from megatron_rl.engine.verification.criteria import (
    GRADIENT_NORM,
    KEPT_TOKENS,
    LOSS,
    WHOLE_GRADIENT,
    Criteria,
    Report,
)
from megatron_rl.engine.verification.reference import (
    Example,
    load_baseline,
    load_reference,
    policy_backward_by_sample,
)
from megatron_rl.model.architecture import Architecture
from megatron_rl.model.lora.adapter import Adapter


class Judge:
    """Holds the batch and the reference, on rank 0's CPU."""

    def __init__(
        self,
        config: Config,
        model: Architecture,
        adapter: Adapter | None,
        folder: Path,
        world_size: int,
        criteria: Criteria,
    ) -> None:
        self._config = config
        self._model = model
        self._folder = folder
        self._criteria = criteria
        self._rules = packing_rules(config, model, world_size, torch.cuda.is_available())
        self._adaptation = Adaptation(adapter, model) if adapter else None
        rounded_to = torch.bfloat16 if config.model.dtype == "bfloat16" else torch.float64
        self._reference = self._adapted(load_reference(folder, rounded_to))

        groups = synthetic.random_groups(
            model, criteria.groups, config.rollout, criteria.seed, config.train.micro_batch_tokens
        )
        batch = Batch(groups, routes=self._rules.routes)
        batch.add_advantages(config.advantage)
        self._examples = [
            Example(sample, torch.tensor(sequence.per_target["advantages"]))
            for sample, sequence in batch.sequences.items()
        ]
        self._routes = routes.settled(list(batch.sequences)) if self._rules.routes else {}
        if not criteria.on_policy or config.distillation.teacher or config.loss.own_function:
            with self._replaying(self._reference):
                synthetic.with_other_logprobs(
                    self._reference, self._examples, config, off_policy=not criteria.on_policy
                )
        for example in self._examples:
            batch.sequences[example.sample].per_target |= _logprobs_of(example)
        busy_rules = replace(self._rules, ranks=criteria.busy_replicas)
        self._plan = StepPlan(batch, 1, busy_rules, config.loss.reduction)
        self._limits: dict[str, float] = {}
        self._errors: dict[str, float] = {}
        self._norm = math.nan

    def replica_batches(self) -> list[ReplicaBatch]:
        """Return each replica's micro-batches. Those of an idle replica hold only padding."""
        batches = self._plan.replica_batches()
        (update,) = batches[0]
        # When two replicas share one sequence, the second gets a micro-batch of padding.
        sequence = next(iter(self._plan.batch.sequences.values()))
        padding = plan_update([sequence], replace(self._rules, ranks=2))[1][0].pack
        idle = [update._replace(packs=[padding] * len(update.packs))]
        return batches + [idle] * (self._rules.ranks - len(batches))

    def work_out_reference(self, choices_by_rank: list[list[routes.Choice]]) -> None:
        """Compute the reference's gradient, and the baseline's if there is one.

        With a baseline, both take the experts that the ranks chose. Without one, the reference
        chooses its own experts, and so also checks the ranks' choice.
        """
        baseline = self._criteria.baseline
        if baseline and self._model.experts and not self._routes:
            packs = [self._plan.packs_of(each) for each in range(self._criteria.busy_replicas)]
            ids_of = {
                sequence: (*sample.prompt_ids, *sample.response_ids)
                for sample, sequence in self._plan.batch.sequences.items()
            }
            self._routes = routes.by_sample([*itertools.chain(*choices_by_rank)], packs, ids_of)
        self._loss, self._kept, self._gradients = self._differentiate(self._reference)
        if baseline:
            model = self._adapted(load_baseline(self._folder, baseline))
            self._limits = self._rounding_limits(model)

    def compare_gradients(self, gradients: Iterator[tuple[str, Tensor]]) -> None:
        self._errors, self._norm = self._relative_errors(gradients)

    def report(self, gradient: Gradient) -> Report:
        """Return every error with its limit, given the loss and the norm that the ranks found."""
        errors = self._errors | {
            # Advantages are near 1 in size and cancel, so a loss near 0 is judged against 1.
            LOSS: abs(gradient.loss - self._loss) / max(abs(self._loss), 1),
            # Against the gradient that the ranks sent, so rounding is no excuse in any dtype.
            GRADIENT_NORM: abs(gradient.norm - self._norm) / max(self._norm, 1e-12),
            KEPT_TOKENS: float(abs(gradient.kept_tokens - self._kept)),
        }
        return Report(errors, dict.fromkeys(errors, self._criteria.tolerance) | self._limits)

    def _adapted(self, model: Any) -> Any:
        return self._adaptation.merge_into(model) if self._adaptation else model

    def _replaying(self, model: Any) -> contextlib.AbstractContextManager[Any]:
        return routes.Replayed(model, self._routes) if self._routes else contextlib.nullcontext()

    def _differentiate(self, model: Any) -> tuple[float, int, dict[str, Tensor]]:
        with self._replaying(model):
            loss, kept = policy_backward_by_sample(model, self._examples, self._config)
        gradients = self._model.storage.views(
            {name: each.grad for name, each in model.named_parameters() if each.grad is not None}
        )
        if self._adaptation:
            gradients = self._adaptation.gradients(gradients)
        return loss, kept, gradients

    def _rounding_limits(self, baseline: Any) -> dict[str, float]:
        """Return each limit, as a multiple of the error that Transformers itself makes."""
        errors, _ = self._relative_errors(self._differentiate(baseline)[2].items())
        errors[LOSS] = errors[WHOLE_GRADIENT]
        # A small error in one parameter may be luck, so none counts as less than the whole's.
        least = self._criteria.margin * errors[WHOLE_GRADIENT]
        if self._criteria.baseline == torch.float32:
            least = max(least, self._criteria.tolerance)
        return {name: max(self._criteria.margin * error, least) for name, error in errors.items()}

    def _relative_errors(
        self, gradients: Iterable[tuple[str, Tensor]]
    ) -> tuple[dict[str, float], float]:
        """Return the error of each parameter and of the whole gradient, and the gradient's norm."""
        missed: Counter[Any] = Counter()
        wanted: Counter[Any] = Counter()
        squares = 0.0
        for name, gradient in gradients:
            actual = gradient.double()
            expected = self._gradients[name]
            squares += float(actual.square().sum())
            if self._criteria.baseline:
                # An expert may have too few tokens for their rounding to average out.
                name = re.sub(r"experts\.\d+", "experts.*", name)
            keys = name, WHOLE_GRADIENT
            missed.update(dict.fromkeys(keys, float((actual - expected).square().sum())))
            wanted.update(dict.fromkeys(keys, float(expected.square().sum())))
        names = sorted(missed, key=WHOLE_GRADIENT.__eq__)
        errors = {name: math.sqrt(missed[name] / max(wanted[name], 1e-24)) for name in names}
        return errors, math.sqrt(squares)


def _logprobs_of(example: Example) -> dict[str, np.ndarray]:
    """Return an example's made-up logprobs, as the columns that the ranks read."""
    sample = example.sample
    given = {name: getattr(example, name) for name in ("old", "old_whole", "ref", "teacher")}
    if sample.rollout_logprobs is not None:
        given["rollout"] = sample.rollout_logprobs[sample.trainable]
    return {
        f"{name}_logprobs": np.asarray(each) for name, each in given.items() if each is not None
    }
