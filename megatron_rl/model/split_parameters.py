"""Tell Megatron which parameters tensor parallelism splits, so that the gradient norm is whole."""

import torch
from megatron.core import tensor_parallel


def mark_split_parameters(stage: torch.nn.Module) -> None:
    """Set `tensor_model_parallel`, which Megatron sets only while it draws random weights.

    Without it, the gradient norm counts only the first TP rank's part of each matrix.
    """
    split = (
        tensor_parallel.ColumnParallelLinear,
        tensor_parallel.RowParallelLinear,
        tensor_parallel.VocabParallelEmbedding,
    )
    for module in stage.modules():
        if isinstance(module, split) and module.weight is not None:
            module.weight.tensor_model_parallel = True
        if isinstance(module, split[0]) and module.bias is not None:
            module.bias.tensor_model_parallel = True
