"""How far a gradient is from the reference's, and how far it may be."""

import contextlib
import itertools
import math
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from megatron_rl.batching.batch import Batch
from megatron_rl.batching.rules import packing_rules
from megatron_rl.batching.step_plan import ReplicaBatch, StepPlan
from megatron_rl.config import Config
from megatron_rl.model.architecture import Architecture
from megatron_rl.model.lora import Adapter
from megatron_rl.model.trainable import Gradient
from megatron_rl.runtime.errors import RunError
from megatron_rl.trainer.verification import routes, synthetic
from megatron_rl.trainer.verification.adapted import Adaptation
from megatron_rl.trainer.verification.reference import (
    Example,
    load_plain,
    load_reference,
    policy_backward,
)

# In bfloat16 an error may be this many times Transformers' own.
ROUNDING_MARGIN = 3
WHOLE = "whole gradient"
OWN_LOSS_ADVICE = (
    ". The reference calls the loss `{}` on one whole sample at a time: whatever spans tokens "
    "must go through its `sample_mean` and `sample_sum`"
)


class Judge:
    """Holds the reference, on rank 0's CPU."""

    def __init__(
        self,
        config: Config,
        model: Architecture,
        adapter: Adapter | None,
        folder: Path,
        world_size: int,
        tolerance: float,
    ) -> None:
        self._config, self._model, self._folder, self._tolerance = config, model, folder, tolerance
        self._rounds = config.model.dtype == "bfloat16"
        rules = packing_rules(config, model, world_size, torch.cuda.is_available())
        self._adaptation = Adaptation(adapter, model) if adapter else None
        reference = self._adapted(
            load_reference(folder, torch.bfloat16 if self._rounds else torch.float64)
        )
        groups = rules.ranks + config.parallel.pipeline + 1
        batch = Batch(synthetic.random_groups(model, groups, config.rollout), routes=rules.routes)
        batch.add_advantages(config.advantage)
        self._examples = [
            Example(sample, torch.tensor(sequence.per_target["advantages"]))
            for sample, sequence in batch.sequences.items()
        ]
        self._routes = routes.settled(list(batch.sequences)) if rules.routes else {}
        with self._replaying(reference):
            # In bfloat16, rounding would carry tokens across the bounds of clips and masks.
            synthetic.with_other_logprobs(reference, self._examples, config, not self._rounds)
        for example in self._examples:
            batch.sequences[example.sample].per_target |= _logprobs_of(example)
        self._plan = StepPlan(batch, 1, rules, config.loss.reduction)
        self._reference, self._replicas = reference, rules.ranks
        self._limits: dict[str, float] = {}
        self._errors: dict[str, float] = {}
        self._norm = math.nan

    def replica_batches(self) -> list[ReplicaBatch]:
        return self._plan.replica_batches()

    def work_out_reference(self, choices_by_rank: list[list[routes.Choice]]) -> None:
        """In float32 the reference chooses its own experts, and so checks the ranks' choice."""
        if self._rounds and self._model.experts and not self._routes:
            packs = [self._plan.packs_of(replica) for replica in range(self._replicas)]
            ids_of = {
                sequence: (*sample.prompt_ids, *sample.response_ids)
                for sample, sequence in self._plan.batch.sequences.items()
            }
            self._routes = routes.by_sample([*itertools.chain(*choices_by_rank)], packs, ids_of)
        self._loss, self._kept, self._gradients = self._differentiate(self._reference)
        if self._rounds:
            self._limits = self._rounding_limits(
                self._adapted(load_plain(self._folder, torch.bfloat16))
            )

    def compare_gradients(self, gradients: Iterator[tuple[str, Tensor]]) -> None:
        self._errors, self._norm = self._relative_errors(gradients)

    def verdict(self, gradient: Gradient, kernels: str) -> None:
        errors = self._errors | {
            # Advantages are near 1 in size and cancel, so a loss near 0 is judged against 1.
            "loss": abs(gradient.loss - self._loss) / max(abs(self._loss), 1),
            # Against the gradient that the ranks sent, so rounding is no excuse in any dtype.
            "gradient norm": abs(gradient.norm - self._norm) / max(self._norm, 1e-12),
            "kept tokens": float(abs(gradient.kept_tokens - self._kept)),
        }
        limits = dict.fromkeys(errors, self._tolerance) | self._limits
        failed = [name for name in errors if not errors[name] <= limits[name]]
        width = max(map(len, errors))
        for name, error in errors.items():
            limit = f"  of {limits[name]:.1e} allowed" * self._rounds
            print(f"{name:{width}}  {error:.1e}{limit}{'  too large' * (name in failed)}")
        if failed:
            bound = "what rounding explains" if self._rounds else f"{self._tolerance:g}"
            raise RunError(
                f"{len(failed)} of {len(errors)} errors are over {bound} ({kernels}); "
                f"the first is that of {failed[0]}"
                + (
                    OWN_LOSS_ADVICE.format(own.name)
                    if (own := self._config.loss.own_function)
                    else ""
                )
            )
        print(f"verified ({kernels}): the largest error is {max(errors.values()):.1e}")

    def _adapted(self, model: Any) -> Any:
        return self._adaptation.merge_into(model) if self._adaptation else model

    def _replaying(self, model: Any) -> contextlib.AbstractContextManager[Any]:
        return routes.Replayed(model, self._routes) if self._routes else contextlib.nullcontext()

    def _differentiate(self, model: Any) -> tuple[float, int, dict[str, Tensor]]:
        with self._replaying(model):
            loss, outcomes = policy_backward(model, self._examples, self._config)
        gradients = self._model.storage.views(
            {name: each.grad for name, each in model.named_parameters() if each.grad is not None}
        )
        if self._adaptation:
            gradients = self._adaptation.gradients(gradients)
        kept = sum(int(outcome.kept.sum()) for outcome in outcomes)
        return loss, kept, gradients

    def _rounding_limits(self, plain: Any) -> dict[str, float]:
        """No less than that of the whole, since a small error of Transformers' may be luck."""
        own, _ = self._relative_errors(self._differentiate(plain)[2].items())
        own["loss"] = own[WHOLE]
        return {name: ROUNDING_MARGIN * max(error, own[WHOLE]) for name, error in own.items()}

    def _relative_errors(
        self, gradients: Iterable[tuple[str, Tensor]]
    ) -> tuple[dict[str, float], float]:
        """Each parameter's and that of the whole, and the gradients' norm."""
        missed: Counter[Any] = Counter()
        wanted: Counter[Any] = Counter()
        squares = 0.0
        for name, gradient in gradients:
            actual, expected = gradient.cpu().double(), self._gradients[name]
            squares += float(actual.square().sum())
            # An expert may have too few tokens for their rounding to average out.
            pooled = re.sub(r"experts\.\d+", "experts.*", name) if self._rounds else name
            keys = pooled, WHOLE
            missed.update(dict.fromkeys(keys, float((actual - expected).square().sum())))
            wanted.update(dict.fromkeys(keys, float(expected.square().sum())))
        names = sorted(missed, key=WHOLE.__eq__)
        errors = {name: math.sqrt(missed[name] / max(wanted[name], 1e-24)) for name in names}
        return errors, math.sqrt(squares)


def _logprobs_of(example: Example) -> dict[str, np.ndarray]:
    """As the columns that the ranks read."""
    sample = example.sample
    given = {name: getattr(example, name) for name in ("old", "old_whole", "ref", "teacher")}
    if sample.rollout_logprobs is not None:
        given["rollout"] = sample.rollout_logprobs[sample.trainable]
    return {
        f"{name}_logprobs": np.asarray(each) for name, each in given.items() if each is not None
    }
