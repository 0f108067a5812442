"""The interfaces through which a model family's own layers reach Megatron and the sampler.

A family module must be importable without Megatron, because checkpoint conversion and the rollout
loader read it too. So a family that defines a layer (DeltaNet, latent attention) is written against
these protocols, and the trainer and the embedded engine pass in their implementations.
"""

from collections.abc import Callable, Sequence
from typing import Protocol, runtime_checkable

import torch
from torch import Tensor

from megatron_rl.model.ops.attention import TreeMask
from megatron_rl.model.ops.segments import Segments


class TreeBatch(Protocol):
    """The parts of a `MicroBatch` that tell a layer the shape of its prefix tree."""

    depth: Tensor
    """`depth` is [this context-parallel rank's positions]: each token's index in its sequence."""
    mask: TreeMask
    """`mask` says which keys of the tree each of this rank's queries may attend to."""

    @property
    def segments(self) -> Segments:
        """Return the whole tree cut into unbranched segments, for recurrent layers."""


class MixerKit(Protocol):
    """A factory for the tensor-parallel and context-parallel parts of a token mixer.

    `Kit` in `model/layers/kit.py` implements it with Megatron, and documents each collective.
    """

    hidden: int
    """`hidden` is the model's hidden size."""
    norm_epsilon: float
    """`norm_epsilon` is the epsilon of the model's RMS norms."""

    def column_parallel_linear(
        self, inputs: int, outputs: int, bias: bool = False
    ) -> torch.nn.Module:
        """Return a linear layer whose output features are split over tensor-parallel ranks."""

    def row_parallel_linear(self, inputs: int, bias: bool) -> torch.nn.Module:
        """Return a linear layer from tensor-parallel input features back to the hidden size."""

    def replicated_linear(self, inputs: int, outputs: int, bias: bool) -> torch.nn.Module:
        """Return a linear layer of which every tensor-parallel rank holds a full copy."""

    def norm(self, size: int, eps: float) -> torch.nn.Module:
        """Return an RMS norm over a last dimension of `size`."""

    def constant(self, values: Sequence[float]) -> Tensor:
        """Return `values` as a float32 tensor on this rank's device."""

    def head_parallel_parameter(self, rows: int, *columns: int) -> torch.nn.Parameter:
        """Return this tensor-parallel rank's rows of a [rows, *columns] parameter."""

    def head_shared_parameter(self, size: int) -> torch.nn.Parameter:
        """Return a [size] parameter that all heads use, copied on every tensor-parallel rank."""

    def gather_sequence(self, states: Tensor) -> Tensor:
        """Gather the tensor-parallel ranks' sequence shards of `states` along dimension 0."""

    def attend(
        self, query: Tensor, key: Tensor, value: Tensor, batch: TreeBatch, scale: float
    ) -> Tensor:
        """Attend over the batch's prefix tree. Every tensor is [positions, heads, head width]."""

    def positions_to_heads(self, states: Tensor) -> Tensor:
        """Trade this context-parallel rank's positions of all heads for all positions of some."""

    def heads_to_positions(self, states: Tensor) -> Tensor:
        """Undo the all-to-all of `positions_to_heads`, which traded positions for heads."""

    def context_rank_heads(self, parameter: Tensor) -> Tensor:
        """Return the parameter's rows for the heads that `positions_to_heads` gives this rank."""

    def recomputable(
        self, function: Callable[..., Tensor], batch: TreeBatch, *inputs: Tensor
    ) -> Tensor:
        """Return `function(batch, *inputs)`, checkpointed under `parallel.recompute: selective`."""


@runtime_checkable
class CustomMixer(Protocol):
    """A `Mixer` shape that builds its own torch module, because Megatron has no such layer."""

    def build(self, kit: MixerKit) -> torch.nn.Module:
        """Return the mixer's module, made of the kit's parts.

        The module is called with hidden states of [sequence shard, 1, hidden] and a `TreeBatch`.
        It returns what `kit.row_parallel_linear` does: the output, and a bias yet to be added.
        """


class RecurrentStep(Protocol):
    """One recurrent layer's access to its cached states, during one forward pass of sampling.

    The pass holds new tokens of many sequences. Both methods continue each sequence from its cached
    state, and store the state that follows the new tokens.
    """

    def convolve(self, tokens: Tensor, taps: Tensor) -> Tensor:
        """Return the causal convolution of [tokens, channels] by a [channels, taps] kernel."""

    def delta_rule(self, *inputs: Tensor) -> Tensor:
        """Return the gated delta rule's output for queries, keys, values, decays and strengths."""
