"""`megatron-rl verify`: one batch through the user's layout, against the reference."""

import contextlib
import os
import tempfile
from pathlib import Path

import torch
import transformers

from megatron_rl.algorithms.group_estimators import group_estimator
from megatron_rl.algorithms.objective import objective_of
from megatron_rl.checkpoint.hf_weights import Safetensors
from megatron_rl.config import AdvantageConfig, Config, CriticConfig, OffPolicyCorrection
from megatron_rl.model.architecture import Architecture
from megatron_rl.model.kernels import Kernels
from megatron_rl.model.layout import check_fit
from megatron_rl.model.lora import Adapter
from megatron_rl.parallel.control import Control, OnRankZero
from megatron_rl.parallel.world import joined_job, local_device, model_parallel
from megatron_rl.runtime.errors import UserError
from megatron_rl.trainer.learner import Learner, to_device
from megatron_rl.trainer.sources import find_adapter, find_model
from megatron_rl.trainer.verification import routes, synthetic
from megatron_rl.trainer.verification.judge import Judge

MICRO_BATCH_TOKENS = 160


def verify(config: Config, shrink: bool = True, tolerance: float = 1e-4) -> None:
    """Print the relative error of each parameter's gradient, and fail if one is too large.

    `tolerance` is for float32. A config that trains in bfloat16 is then checked in that too.
    """
    # The variable also covers Transformer Engine, which calls cuBLAS itself.
    os.environ["NVIDIA_TF32_OVERRIDE"] = "0"
    torch.set_float32_matmul_precision("highest")
    transformers.logging.disable_progress_bar()
    with contextlib.ExitStack() as stack:
        control = stack.enter_context(joined_job())
        source = find_model(config.model.path, control, weights=not shrink)
        model, folder = control.on_all_ranks(source.architecture), source.folder
        control.on_all_ranks(lambda: check_fit(config, model, control.size))
        control.on_all_ranks(lambda: group_estimator(config.advantage, None))
        adapter, _ = find_adapter(config, model, control)
        if shrink:
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            model = Architecture.of(synthetic.shrunk_config(model, config.parallel))
            control.on_all_ranks(lambda: synthetic.save_random_model(model.hf_config, folder))
        elif source.is_megatron or model.is_quantised:
            raise UserError(
                "--no-shrink needs model.path to be a Hugging Face model that is not quantised, "
                "for the reference: `megatron-rl convert --to hf` makes one"
            )
        if adapter:
            adapter = synthetic.random_adapter(adapter.lora)
            if not adapter.lora.table(model):
                raise UserError("model.lora adapts none of the first layers: pass --no-shrink")

        stack.enter_context(model_parallel(config.parallel, control))
        _check(_comparable(config, "float32"), model, adapter, folder, control, tolerance)
        if Kernels.choose(config, model).dtype == torch.bfloat16:
            _check(_comparable(config, "bfloat16"), model, adapter, folder, control, tolerance)


def _check(
    config: Config,
    model: Architecture,
    adapter: Adapter | None,
    folder: Path,
    control: Control,
    tolerance: float,
) -> None:
    kernels = Kernels.choose(config, model)
    objective = control.on_all_ranks(lambda: objective_of(config, local_device()))
    weights = Safetensors(folder, model.storage)
    learner = Learner(config, objective, model, kernels, weights, control, adapter=adapter)
    judge = OnRankZero(
        control, lambda: Judge(config, model, adapter, folder, control.size, tolerance)
    )
    (update,) = to_device(judge.scatter(Judge.replica_batches))
    update.has_old_logprobs = "old_logprobs" in update.batches[0].columns
    with routes.recorded(learner.policy.network.stages, update.batches, control.replica) as choices:
        gradient = learner.policy_gradient(update)
    judge.call(Judge.work_out_reference, control.gather(choices))
    judge.consume(Judge.compare_gradients, learner.policy.hf_gradients())
    judge.call(Judge.verdict, gradient, str(kernels))


def _comparable(config: Config, dtype: str) -> Config:
    """Several micro-batches, and neither the KL nor a term that depends on the packing."""
    budget = min(config.train.micro_batch_tokens, MICRO_BATCH_TOKENS * config.parallel.tensor)
    changes = {
        "model": config.model.model_copy(update={"dtype": dtype}),
        "loss": config.loss.model_copy(update={"kl_coef": 0.0, "moe_aux_coef": 0.0}),
        "train": config.train.model_copy(update={"micro_batch_tokens": budget}),
        "advantage": AdvantageConfig(),
        "critic": CriticConfig(),
    }
    if dtype == "bfloat16":
        # Rounding would carry tokens across the masks' bounds. The masks' code is float32's.
        changes["off_policy_correction"] = OffPolicyCorrection()
    return config.model_copy(update=changes)
