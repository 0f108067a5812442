"""`megatron-rl verify`: one batch through the user's layout, against the reference."""

import contextlib
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

import torch
import transformers
from torch import Tensor

from megatron_rl.checkpoint.hf import Safetensors
from megatron_rl.config import AdvantageConfig, Config, CriticConfig
from megatron_rl.errors import RunError, UserError
from megatron_rl.learner import Learner, to_device
from megatron_rl.model.architecture import Architecture
from megatron_rl.model.layers import Kernels
from megatron_rl.model.layout import check_fit, packing_rules
from megatron_rl.model.weights import stored_views
from megatron_rl.parallel.control import OnRankZero
from megatron_rl.parallel.world import joined_job, model_parallel
from megatron_rl.rollout.batch import Batch
from megatron_rl.rollout.step_plan import Share, StepPlan
from megatron_rl.run import find_model
from megatron_rl.verify import synthetic
from megatron_rl.verify.reference import Example, load_reference, policy_backward

MICRO_BATCH_TOKENS = 160


def verify(config: Config, shrink: bool = True, tolerance: float = 1e-4) -> None:
    """Print the relative error of each parameter's gradient, and fail if one is too large."""
    config = _comparable(config)
    # The variable also covers Transformer Engine, which calls cuBLAS itself.
    os.environ["NVIDIA_TF32_OVERRIDE"] = "0"
    torch.set_float32_matmul_precision("highest")
    transformers.logging.disable_progress_bar()
    with contextlib.ExitStack() as stack:
        control = stack.enter_context(joined_job())
        source = find_model(config.model.path, control, weights=not shrink)
        model, folder = (
            control.on_all_ranks(lambda: Architecture.read(source.side_files)),
            source.folder,
        )
        control.on_all_ranks(lambda: check_fit(config, model, control.size))
        if shrink:
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            model = Architecture.of(synthetic.shrunk_config(model, config.parallel))
            control.on_all_ranks(lambda: synthetic.save_random_model(model.hf_config, folder))
        elif source.is_megatron:
            raise UserError(
                "--no-shrink needs model.path to be a Hugging Face model, for the reference"
            )

        judge = OnRankZero(control, lambda: _Judge(config, model, folder, control.size))
        stack.enter_context(model_parallel(config.parallel, control))
        kernels = Kernels.choose(config, model)
        learner = Learner(config, model, kernels, Safetensors(folder), control, steps=1)
        (update,) = to_device(judge.scatter(_Judge.shares))
        gradient = learner.policy_gradient(update)
        judge.consume(_Judge.compare_gradients, learner.policy.hf_gradients())
        judge.call(
            _Judge.verdict,
            gradient.loss,
            gradient.norm,
            gradient.kept_tokens,
            tolerance,
            str(kernels),
        )


class _Judge:
    """Holds the reference, on rank 0's CPU."""

    def __init__(self, config: Config, model: Architecture, folder: Path, world_size: int) -> None:
        rules = packing_rules(config, model, world_size, torch.cuda.is_available())
        reference = load_reference(folder)
        groups = rules.ranks + config.parallel.pipeline + 1
        batch = Batch(synthetic.random_groups(reference, groups, config.rollout.temperature))
        batch.add_advantages(config.advantage)
        self._plan = StepPlan(batch, 1, rules, config.loss.reduction)
        examples = [
            Example(sample, torch.tensor(sequence.per_target["advantages"]))
            for sample, sequence in batch.sequences.items()
        ]
        self._loss, outcomes = policy_backward(reference, examples, config)
        self._kept = sum(int(outcome.kept.sum()) for outcome in outcomes)
        gradients = {name: parameter.grad for name, parameter in reference.named_parameters()}
        self._gradients = stored_views(gradients, model)
        self._errors: dict[str, float] = {}

    def shares(self) -> list[Share]:
        return self._plan.shares()

    def compare_gradients(self, gradients: Iterator[tuple[str, Tensor]]) -> None:
        for name, gradient in gradients:
            expected = self._gradients[name]
            self._errors[name] = float(
                (gradient.cpu() - expected).norm() / expected.norm().clamp(min=1e-12)
            )

    def verdict(self, loss: float, norm: float, kept: int, tolerance: float, kernels: str) -> None:
        expected_norm = float(
            torch.stack([each.norm() for each in self._gradients.values()]).norm()
        )
        errors = self._errors | {
            # Advantages are near 1 in size and cancel, so a loss near 0 is judged against 1.
            "loss": abs(loss - self._loss) / max(abs(self._loss), 1),
            "gradient norm": abs(norm - expected_norm) / expected_norm,
            "kept tokens": float(abs(kept - self._kept)),
        }
        failed = [name for name, error in errors.items() if not error <= tolerance]
        width = max(map(len, errors))
        for name, error in errors.items():
            print(f"{name:{width}}  {error:.1e}{'  too large' * (name in failed)}")
        if failed:
            raise RunError(
                f"{len(failed)} of {len(errors)} errors are over {tolerance:g} ({kernels}); "
                f"the first is that of {failed[0]}"
            )
        print(f"verified ({kernels}): the largest error is {max(errors.values()):.1e}")


def _comparable(config: Config) -> Config:
    """float32, several micro-batches, and no term from another model or from the packing."""
    budget = min(config.train.micro_batch_tokens, MICRO_BATCH_TOKENS * config.parallel.tensor)
    return config.model_copy(
        update={
            "model": config.model.model_copy(update={"dtype": "float32"}),
            "loss": config.loss.model_copy(update={"kl_coef": 0.0, "moe_aux_coef": 0.0}),
            "train": config.train.model_copy(update={"micro_batch_tokens": budget}),
            "advantage": AdvantageConfig(),
            "critic": CriticConfig(),
        }
    )
