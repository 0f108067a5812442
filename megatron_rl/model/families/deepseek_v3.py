"""DeepSeek-V3 and its kin: latent attention, and sigmoid-routed experts.

Megatron's latent attention builds a RoPE of its own, which cannot follow a tree's depths.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from megatron_rl.config import ParallelConfig
from megatron_rl.model.families.common import Family, sigmoid_experts, with_multi_token_layers
from megatron_rl.model.shapes import Attention, Layer
from megatron_rl.model.weights import Weight, linear

if TYPE_CHECKING:
    from megatron_rl.model.layers.kit import Kit
    from megatron_rl.model.microbatch import MicroBatch

# Transformers ignores `rms_norm_eps` for the norms of the latent vectors.
LATENT_EPSILON = 1e-6


@dataclass(frozen=True, kw_only=True)
class LatentAttention(Attention):
    """Keys, values and perhaps queries come from short vectors. All heads share a rotated key."""

    query_rank: int | None
    kv_rank: int
    rotates_neighbours: bool
    """RoPE pairs each number with the next, and not with the one half a head away."""

    def weights(self, hidden: int) -> Iterator[Weight]:
        yield Weight.of("input_layernorm.weight", {"input_layernorm.weight": hidden})
        for weight in self._weights(hidden):
            yield weight.within("self_attention", "self_attn")

    def kept_numbers(self, layout: ParallelConfig) -> float:
        per_head = 2 * self.head_dim + 2 * self.value_dim
        per_head += (self.head_dim + self.value_dim) * (layout.context - 1)
        latent = 2 * (self.kv_rank + (self.query_rank or 0))
        return (self.heads * per_head + latent) / layout.tensor

    def build(self, kit: "Kit") -> torch.nn.Module:
        return _LatentAttention(self, kit)

    def _weights(self, hidden: int) -> Iterator[Weight]:
        queries, bias = self.heads * self.head_dim, self.qkv_bias
        if rank := self.query_rank:
            yield from linear("linear_q_down_proj", {"q_a_proj": rank}, hidden, bias)
            yield Weight.of("q_layernorm.weight", {"q_a_layernorm.weight": rank})
            yield from linear("linear_q_up_proj", {"q_b_proj": queries}, rank)
        else:
            yield from linear("linear_q_proj", {"q_proj": queries}, hidden)
        latent = {"kv_a_proj_with_mqa": self.kv_rank + self.rope.width}
        yield from linear("linear_kv_down_proj", latent, hidden, bias)
        yield Weight.of("kv_layernorm.weight", {"kv_a_layernorm.weight": self.kv_rank})
        expanded = self.heads * (self.head_dim - self.rope.width + self.value_dim)
        yield from linear("linear_kv_up_proj", {"kv_b_proj": expanded}, self.kv_rank)
        yield from linear("linear_proj", {"o_proj": hidden}, self.heads * self.value_dim, bias)


class _LatentAttention(torch.nn.Module):
    """A TP rank makes its sequence shard's latent vectors, and expands all for its heads."""

    def __init__(self, shape: LatentAttention, kit: "Kit") -> None:
        super().__init__()
        self._shape, self._kit = shape, kit
        self._frequencies = kit.constant(shape.rope.frequencies)
        self._unrotated = shape.head_dim - shape.rope.width
        hidden, heads, bias = kit.hidden, shape.heads, shape.qkv_bias
        if rank := shape.query_rank:
            self.linear_q_down_proj = kit.whole_linear(hidden, rank, bias)
            self.q_layernorm = kit.norm(rank, LATENT_EPSILON)
            self.linear_q_up_proj = kit.column_parallel_linear(rank, heads * shape.head_dim)
        else:
            self.linear_q_proj = kit.column_parallel_linear(hidden, heads * shape.head_dim)
        self.linear_kv_down_proj = kit.whole_linear(hidden, shape.kv_rank + shape.rope.width, bias)
        self.kv_layernorm = kit.norm(shape.kv_rank, LATENT_EPSILON)
        expanded = heads * (self._unrotated + shape.value_dim)
        self.linear_kv_up_proj = kit.column_parallel_linear(shape.kv_rank, expanded)
        self.linear_proj = kit.row_parallel_linear(heads * shape.value_dim, bias)

    def forward(self, hidden: Tensor, batch: "MicroBatch") -> tuple[Tensor, Tensor | None]:
        shape, unrotated = self._shape, self._unrotated
        if shape.query_rank:
            query, _ = self.linear_q_up_proj(self.q_layernorm(self.linear_q_down_proj(hidden)))
        else:
            query, _ = self.linear_q_proj(hidden)
        latent, shared_key = self.linear_kv_down_proj(hidden).split(
            [shape.kv_rank, shape.rope.width], dim=-1
        )
        expanded, _ = self.linear_kv_up_proj(self.kv_layernorm(latent))

        # From here on: [this CP rank's positions, this TP rank's heads, d].
        query = query.view(len(query), -1, shape.head_dim)
        key, value = expanded.view(*query.shape[:2], -1).split([unrotated, shape.value_dim], dim=-1)
        angles = batch.depth[:, None, None] * self._frequencies
        shared_key = self._rotated(self._kit.for_all_heads(shared_key), angles)
        key = torch.cat([key, shared_key.expand(-1, key.shape[1], -1)], dim=-1)
        query = torch.cat(
            [query[..., :unrotated], self._rotated(query[..., unrotated:], angles)], -1
        )
        output = self._kit.attend(query, key, value, batch, shape.scale)
        return self.linear_proj(output.reshape(len(output), 1, -1))

    def _rotated(self, pairs: Tensor, angles: Tensor) -> Tensor:
        factor = self._shape.rope.factor
        cos, sin = ((each * factor).to(pairs.dtype) for each in (angles.cos(), angles.sin()))
        x, y = pairs.chunk(2, dim=-1)
        if self._shape.rotates_neighbours:
            x, y = pairs[..., 0::2], pairs[..., 1::2]
        return torch.cat([x * cos - y * sin, y * cos + x * sin], dim=-1)


def _layer(config: Any, number: int) -> Layer:
    head_dim, rope = config.qk_nope_head_dim + config.qk_rope_head_dim, config.rope_parameters
    sharpening = 1.0
    if rope["rope_type"] != "default" and rope["factor"] > 1:
        sharpening += 0.1 * (rope.get("mscale_all_dim") or 0) * math.log(rope["factor"])
    attention = LatentAttention.of(
        config,
        kv_heads=config.num_attention_heads,
        head_dim=head_dim,
        value_dim=config.v_head_dim,
        scale=sharpening**2 * head_dim**-0.5,
        qkv_bias=config.attention_bias,
        query_rank=config.q_lora_rank,
        kv_rank=config.kv_lora_rank,
        rotates_neighbours=config.rope_interleave,
    )
    return Layer(attention, sigmoid_experts(config, number))


FAMILIES = [
    Family(
        "DeepSeek-V3",
        ("deepseek_v3",),
        _layer,
        with_multi_token_layers,
        # The published code reads these, and Transformers takes their values for granted.
        required={
            "moe_layer_freq": 1,
            "scoring_func": "sigmoid",
            "topk_method": "noaux_tc",
            **dict.fromkeys(("aux_loss_alpha", "ep_size", "seq_aux"), ...),
        },
    )
]
