"""The model folder from which a run starts its own inference servers."""

from pathlib import Path

from megatron_rl.checkpoint import atomic, fp8
from megatron_rl.checkpoint.hf import write_model
from megatron_rl.checkpoint.side_files import SideFiles
from megatron_rl.checkpoint.source import hf_tensors
from megatron_rl.engine.setup import Setup
from megatron_rl.runtime.errors import UserError


def check_servers_can_start(setup: Setup) -> None:
    """Refuse a `model.path` that the run's servers could not start from, or get in FP8.

    Servers cannot read a Megatron checkpoint. One that started from quantised weights could not
    take the trainer's unquantised ones.
    """
    config = setup.config
    is_megatron = setup.source.is_megatron
    if config.uses_servers and config.server.quantization:
        fp8.check_family(setup.model)
    elif config.starts_servers and (is_megatron or setup.model.is_quantised):
        kind = "a Megatron checkpoint" if is_megatron else "whose weights are quantised"
        raise UserError(
            f"a server cannot start from {config.model.path}, {kind}: "
            "pass it through `megatron-rl convert --to hf` first"
        )


def starting_model(setup: Setup) -> Path:
    """Return the folder for the servers to start from: `model.path`, or a copy of it in FP8.

    A server builds its layers for the format that it starts with, so the copy is written first.
    """
    source = setup.source
    model = setup.model
    if not setup.config.server.quantization:
        return source.folder
    folder = setup.config.output_dir / "servers" / "fp8_model"
    tensors = source.as_published(
        hf_tensors(source.weights(model), model, setup.kernels.dtype), model
    )
    with atomic.new_folder(folder, is_durable=False) as partial:
        write_model(partial, fp8.quantized(tensors, model), SideFiles.of(source.hf_assets))
    return folder
