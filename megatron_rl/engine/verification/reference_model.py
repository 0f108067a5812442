"""Load a model with Transformers, in float64 or in a training dtype, for checks of the trainer."""

import functools
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

from megatron_rl.chat.image_processor import ImageProcessor
from megatron_rl.data.sample import Sample
from megatron_rl.model.hf_config import transformers_config

Options = Mapping[str, Any] | None

# Transformers computes a part of the modules whose class names end so in float32, in any model.
_ALWAYS_IN_FLOAT32 = (
    *("RMSNorm", "DeltaNet", "Mamba2Mixer", "Indexer", "TopkRouter", "VisionAttention"),
    "NemotronHForCausalLM",
)


def auto_class(config: Any) -> Any:
    """Return the Transformers class that loads the whole of a model, with any vision tower."""
    return AutoModelForImageTextToText if hasattr(config, "vision_config") else AutoModelForCausalLM


def image_inputs(model: Any, sample: Sample) -> dict[str, Tensor]:
    """Return the arguments that give a sample's images to a model from this module, if it has any.

    They are what Transformers' processor would make for that sample alone.
    """
    if not sample.images:
        return {}
    processor = model.image_processor
    pictures = [image.open() for image in sample.images]
    inputs = dict(processor.transformers(images=[pictures], return_tensors="pt"))
    inputs.pop("num_crops", None)
    inputs["pixel_values"] = inputs["pixel_values"].to(model.dtype)
    ids = torch.tensor([[*sample.prompt_ids, *sample.response_ids]])
    if "image_grid_thw" in inputs:
        inputs["mm_token_type_ids"] = (ids == processor.token_id).long()
    elif processor.is_bidirectional:
        inputs["token_type_ids"] = (ids == processor.token_id).long()
    return inputs


def _load_transformers_model(folder: Path, dtype: torch.dtype, image_options: Options) -> Any:
    """Load a Transformers model with eager experts, which work in any dtype."""
    config = transformers_config(folder)
    model = auto_class(config).from_pretrained(
        folder,
        config=config,
        dtype=dtype,
        experts_implementation="eager",
        trust_remote_code=False,
        use_kernels=False,  # Transformers would download them from the Hub and run them.
    )
    model.image_processor = ImageProcessor.of(Path(folder), image_options)
    for name, module in model.named_modules():
        if isinstance(module, torch.nn.Embedding):
            # Transformers gives the padding id's row no gradient, but that id may end every turn.
            module.padding_idx = None
        if name.endswith(".indexer"):
            module.forward = functools.partial(_in_mode, _EarlierWinsTies, module.forward)
        if name.endswith(".experts"):
            module.forward = functools.partial(_with_unstacked_experts, module, module.forward)
    return model


def _with_unstacked_experts(
    experts: torch.nn.Module, forward: Callable[..., Any], *args: Any, **kwargs: Any
) -> Any:
    """Run a layer's experts with each stacked parameter replaced by a tuple of its slices.

    Transformers indexes the stack once for each expert, and the backward pass of every index
    builds a gradient of the whole stack. That cost grows with the square of the number of experts.
    """
    slices = {name: stack.unbind() for name, stack in experts.named_parameters(recurse=False)}
    vars(experts).update(slices)
    try:
        return forward(*args, **kwargs)
    finally:
        for name in slices:
            del vars(experts)[name]


def load_baseline(folder: Path, dtype: torch.dtype, image_options: Options = None) -> Any:
    """Load the model in `folder` with Transformers in `dtype`, to measure rounding error alone.

    A bfloat16 matrix product adds in float32 and rounds once. The linear layers here do that
    explicitly, because torch's own product is many times slower on a CPU without bfloat16
    instructions.
    """
    model = _load_transformers_model(folder, dtype, image_options)
    for module in model.modules():
        if isinstance(module, torch.nn.Linear):
            module.forward = functools.partial(_linear_in_float32, module)  # type: ignore[method-assign]
    return model


def _linear_in_float32(layer: torch.nn.Linear, inputs: Tensor) -> Tensor:
    bias = None if layer.bias is None else layer.bias.float()
    return F.linear(inputs.float(), layer.weight.float(), bias).to(inputs.dtype)


def load_reference(
    folder: Path, rounded_to: torch.dtype = torch.float64, image_options: Options = None
) -> Any:
    """Load a Transformers model that computes in float64, as the reference for checks.

    Args:
        folder: A Hugging Face model folder.
        rounded_to: The weights are first rounded to this dtype, so that they equal those of a
            model that is trained in it.
        image_options: The options for the model's image processor.
    """
    model = _load_transformers_model(folder, torch.float64, image_options)
    for parameter in model.parameters():
        parameter.data = parameter.data.to(rounded_to).double()
    for name, module in list(model.named_modules()):
        kind = type(module).__name__
        is_plain_norm = hasattr(module, "variance_epsilon") and hasattr(module, "weight")
        if kind.endswith("RMSNorm") and is_plain_norm:
            norm = torch.nn.RMSNorm(module.weight.shape, module.variance_epsilon)
            norm.weight = module.weight
            model.set_submodule(name, norm)
        elif kind.endswith(_ALWAYS_IN_FLOAT32):
            module.forward = functools.partial(_in_mode, _Float64ForFloat32, module.forward)
    return model.eval()


def _in_mode(
    mode: type[TorchFunctionMode], forward: Callable[..., Any], *args: Any, **kwargs: Any
) -> Any:
    with mode():
        return forward(*args, **kwargs)


class _Float64ForFloat32(TorchFunctionMode):
    """A mode in which `.float()`, and a positional argument `torch.float32`, give float64."""

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is Tensor.float:
            return args[0].double()
        widened = (torch.float64 if arg is torch.float32 else arg for arg in args)
        return function(*widened, **kwargs or {})


class _EarlierWinsTies(TorchFunctionMode):
    """A mode in which `topk` over the last dimension prefers the earlier of two equal scores.

    An indexer's ReLU makes many scores exactly 0. torch's `topk` leaves open which of those it
    returns, and its answer changes with the number of later tokens.
    """

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is not Tensor.topk:
            return function(*args, **kwargs or {})
        scores, count = args
        return tuple(part[..., :count] for part in scores.sort(descending=True, stable=True))
