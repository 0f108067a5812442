"""Measuring how far the ranks' gradient is from that of the float64 reference."""

import contextlib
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
from megatron_rl.chat.image_processor import ImageProcessor
from megatron_rl.config import Config
from megatron_rl.data.trunk import TrunkRole
from megatron_rl.engine.trainable import Gradient
from megatron_rl.engine.verification import routes, synthetic
from megatron_rl.engine.verification.criteria import (
    GRADIENT_NORM,
    KEPT_TOKENS,
    LOSS,
    WHOLE_GRADIENT,
    Criteria,
    Report,
)
from megatron_rl.engine.verification.key_replay import KeyReplay
from megatron_rl.engine.verification.layer_outputs import layer_errors
from megatron_rl.engine.verification.recording import Choice, Recording
from megatron_rl.engine.verification.reference import Example, policy_backward_by_sample
from megatron_rl.engine.verification.reference_adapter import ReferenceAdapter
from megatron_rl.engine.verification.reference_model import load_baseline, load_reference
from megatron_rl.engine.verification.reference_pairs import dpo_backward
from megatron_rl.model.architecture import Architecture
from megatron_rl.model.lora.adapter import Adapter


class GradientChecker:
    """The reference side of a gradient check, which lives on rank 0's CPU.

    It makes up a batch, computes that batch's gradient with Transformers in float64, and measures
    the errors of the gradient that the ranks computed. Call `replica_batches`,
    `compute_reference`, `compare_gradients` and `report`, in that order.

    Args:
        config: The config with which the ranks compute the batch.
        model: The architecture of the model that is checked.
        adapter: The LoRA adapter whose gradients are checked, or None to check all weights.
        folder: The folder with the model's Hugging Face weights.
        world_size: The number of ranks in the job.
        criteria: The batch to use, and the errors to accept.
        processor: The model's image processor, if the batch is to have images.
    """

    def __init__(
        self,
        config: Config,
        model: Architecture,
        adapter: Adapter | None,
        folder: Path,
        world_size: int,
        criteria: Criteria,
        processor: ImageProcessor | None,
    ) -> None:
        self._config = config
        self._model = model
        self._folder = folder
        self._criteria = criteria
        self._rules = packing_rules(config, model, world_size, torch.cuda.is_available(), processor)
        self._image_options = processor.options if processor else None
        self._adaptation = ReferenceAdapter(adapter, model) if adapter else None
        rounded_to = torch.bfloat16 if config.model.dtype == "bfloat16" else torch.float64
        self._reference = self._with_adapter(
            load_reference(folder, rounded_to, self._image_options)
        )

        budget = config.train.micro_batch_tokens
        groups = synthetic.random_groups(
            model, criteria.groups, config.rollout, criteria.seed, budget, processor
        )
        if config.loss.compares_pairs:
            groups = [pair for group in groups for pair in (group[:2], group[2:])]
        batch = Batch.under(self._rules, groups)
        batch.add_advantages(config.advantage)
        self._examples = [
            Example(sample, torch.tensor(sequence.per_target["advantages"]))
            for sample, sequence in batch.sequences.items()
        ]
        self._routes = (
            routes.routes_from_samples(list(batch.sequences), processor)
            if self._rules.routes
            else {}
        )
        self._blocks: routes.Routes = {}
        may_read_reference = config.loss.user_function or config.loss.compares_pairs
        if not criteria.on_policy or config.distillation.teacher or may_read_reference:
            with self._replaying_choices(self._reference):
                synthetic.add_logprobs(
                    self._reference, self._examples, config, off_policy=not criteria.on_policy
                )
        for example in self._examples:
            batch.sequences[example.sample].per_target |= _logprob_columns(example)
            batch.sequences[example.sample].teacher_top = example.teacher_top
        busy_rules = replace(self._rules, ranks=criteria.busy_replicas)
        self._plan = StepPlan(batch, 1, busy_rules, config.loss.reduction)
        self._limits: dict[str, float] = {}
        self._errors: dict[str, float] = {}
        self._norm = math.nan

    def replica_batches(self) -> list[ReplicaBatch]:
        """Return the micro-batches of the check's batch, for each data-parallel replica.

        The replicas after the first `criteria.busy_replicas` get only padding.
        """
        batches = self._plan.replica_batches()
        (update,) = batches[0]
        # Planning one sequence for two replicas gives the second a micro-batch of padding.
        sequence = next(iter(self._plan.batch.sequences.values()))
        padding = plan_update([sequence], replace(self._rules, ranks=2))[1][0].pack
        no_images: list[Any] | None = None if update.images is None else []
        # Under expert parallelism, they must leave out the same backward passes as the others.
        roles = (pack.role if pack.role is TrunkRole.KEEP else None for pack in update.packs)
        packs = [replace(padding, role=role) for role in roles]
        idle = [update._replace(packs=packs, images=no_images)]
        return batches + [idle] * (self._rules.ranks - len(batches))

    def compute_reference(self, recorded: Recording) -> None:
        """Compute the batch's gradient in float64, and the limits that rounding can explain.

        The limits come from the *baseline*, which is Transformers in the lower precision of
        `criteria.baseline`. With a baseline, both models use the experts that the ranks chose.
        Without one, the reference chooses experts itself, and so also checks the ranks' choice.

        Args:
            recorded: What all ranks recorded while they computed the batch.
        """
        baseline = self._criteria.baseline
        self._outputs = recorded.outputs
        if baseline and self._model.experts and not self._routes:
            self._routes = self._by_sample(recorded.experts)
        if recorded.blocks:
            self._blocks = self._by_sample(recorded.blocks)
        self._loss, self._kept_tokens, self._gradients = self._differentiate(self._reference)
        if baseline:
            model = self._with_adapter(load_baseline(self._folder, baseline, self._image_options))
            self._limits = self._rounding_limits(model)

    def compare_gradients(self, gradients: Iterator[tuple[str, Tensor]]) -> None:
        """Measure the errors of the ranks' gradients, given whole and by Hugging Face name."""
        self._errors, self._norm = self._relative_errors(gradients)

    def report(self, gradient: Gradient) -> Report:
        """Return every error of the gradient check, with its limit.

        Args:
            gradient: The loss, the gradient norm and the count of kept tokens from the ranks.
        """
        errors = self._errors | {
            # Advantages are near 1 in size and cancel, so a loss near 0 is judged against 1.
            LOSS: abs(gradient.loss - self._loss) / max(abs(self._loss), 1),
            # `_norm` is that of the ranks' own gradient, so the two must agree in any dtype.
            GRADIENT_NORM: abs(gradient.norm - self._norm) / max(self._norm, 1e-12),
            KEPT_TOKENS: float(abs(gradient.kept_tokens - self._kept_tokens)),
        }
        report = Report(errors, dict.fromkeys(errors, self._criteria.tolerance) | self._limits)
        if not report.failed or self._criteria.baseline:
            return report
        first_sequence = next(part[0] for _, part in self._plan.packs_for_rank(0) if part)
        sequences = self._plan.batch.sequences
        sample = next(sample for sample in sequences if sequences[sample] is first_sequence)
        with self._replaying_choices(self._reference):
            by_layer = layer_errors(self._reference, self._model, sample, self._outputs)
        return replace(report, layer_errors=by_layer)

    def _by_sample(self, choices: list[Choice]) -> routes.Routes:
        replicas = range(self._criteria.busy_replicas)
        packs = [self._plan.packs_for_rank(replica) for replica in replicas]
        ids_by_sequence = {
            sequence: (*sample.prompt_ids, *sample.response_ids)
            for sample, sequence in self._plan.batch.sequences.items()
        }
        return routes.routes_from_choices(choices, packs, ids_by_sequence)

    def _with_adapter(self, model: Any) -> Any:
        return self._adaptation.merge_into(model) if self._adaptation else model

    @contextlib.contextmanager
    def _replaying_choices(self, model: Any) -> Iterator[None]:
        """Let `model` use the check's fixed experts and chosen keys, if any, in the block."""
        with contextlib.ExitStack() as modes:
            if self._routes:
                modes.enter_context(routes.RoutingReplay(model, self._routes))
            if self._blocks:
                # In bfloat16, the lead exceeds any difference between two scores.
                lead = 4.0 if self._criteria.on_policy else self._criteria.tolerance
                modes.enter_context(KeyReplay(model, self._blocks, lead))
            yield

    def _differentiate(self, model: Any) -> tuple[float, int, dict[str, Tensor]]:
        """Return a Transformers model's loss on the batch, its kept tokens and its gradients."""
        backward = dpo_backward if self._config.loss.compares_pairs else policy_backward_by_sample
        with self._replaying_choices(model):
            loss, kept = backward(model, self._examples, self._config)
        gradients = self._model.storage.views(
            {
                name: weight.grad
                for name, weight in model.named_parameters()
                if weight.grad is not None
            }
        )
        if self._adaptation:
            gradients = self._adaptation.gradients(gradients)
        return loss, kept, gradients

    def _rounding_limits(self, baseline: Any) -> dict[str, float]:
        """Return each limit, as a multiple of the error that Transformers itself makes."""
        _, _, gradients = self._differentiate(baseline)
        errors, _ = self._relative_errors(gradients.items())
        errors[LOSS] = errors[WHOLE_GRADIENT]
        # A small error in one parameter may be luck, so the whole gradient's limit is a floor.
        floor = self._criteria.margin * errors[WHOLE_GRADIENT]
        if self._criteria.baseline == torch.float32:
            floor = max(floor, self._criteria.tolerance)
        return {name: max(self._criteria.margin * error, floor) for name, error in errors.items()}

    def _relative_errors(
        self, gradients: Iterable[tuple[str, Tensor]]
    ) -> tuple[dict[str, float], float]:
        """Return the error of each parameter and of the whole gradient, and the gradient's norm."""
        squared_errors: Counter[Any] = Counter()
        squared_references: Counter[Any] = Counter()
        squared_norm = 0.0
        for name, gradient in gradients:
            actual = gradient.double()
            expected = self._gradients[name]
            squared_norm += float(actual.square().sum())
            if self._criteria.baseline:
                # Pool a layer's experts, since one may have too few tokens to average rounding out.
                name = re.sub(r"experts\.\d+", "experts.*", name)
            if self._model.storage.is_in_tower(name):
                # Without RoPE, softmax cancels a key's bias. Its gradient is 0, and has no scale.
                name = name.replace("k_proj.bias", "k_proj.weight")
            keys = name, WHOLE_GRADIENT
            squared_errors.update(dict.fromkeys(keys, float((actual - expected).square().sum())))
            squared_references.update(dict.fromkeys(keys, float(expected.square().sum())))
        # The sort is stable, so it only moves the whole gradient behind the parameters.
        names = sorted(squared_errors, key=lambda name: name == WHOLE_GRADIENT)
        errors = {
            name: math.sqrt(squared_errors[name] / max(squared_references[name], 1e-24))
            for name in names
        }
        return errors, math.sqrt(squared_norm)


def _logprob_columns(example: Example) -> dict[str, np.ndarray]:
    """Return an example's made-up logprobs, as the columns that the ranks read."""
    sample = example.sample
    logprobs = {
        name: getattr(example, name) for name in ("old", "old_full_vocab", "ref", "teacher")
    }
    if sample.rollout_logprobs is not None:
        logprobs["rollout"] = sample.rollout_logprobs[sample.trainable]
    return {
        f"{name}_logprobs": np.asarray(values)
        for name, values in logprobs.items()
        if values is not None
    }
