"""A model's shape, read from its Hugging Face config."""

import copy
import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import torch
from transformers import AutoConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from megatron_rl.data.routes import RouteShape
from megatron_rl.model import families
from megatron_rl.runtime.errors import UserError, read_settings

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Architecture:
    hf_config: Any
    family: families.Family
    layers: int
    hidden: int
    heads: int
    kv_heads: int
    head_dim: int
    ffn: int
    """Of one expert, if there are experts."""
    vocab: int
    norm_epsilon: float
    tied: bool
    qkv_bias: bool = False
    attention_output_bias: bool = False
    mlp_bias: bool = False
    qk_norm: bool = False
    window: int | None = None
    layer_types: Sequence[str] | None = None
    experts: int = 0
    experts_per_token: int = 1
    renormalize_routing: bool = False
    value_head: bool = False
    """The output layer gives one value instead of logits."""

    @classmethod
    def read(cls, folder: Path) -> Self:
        path = folder / "config.json"
        written = read_settings(path)
        _refuse_other_families(written.get("model_type"), f"{path}: the model type")
        try:
            config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
        except Exception as error:  # Transformers' validators raise many types
            raise UserError(f"{path}: {error}") from error
        _refuse_other_families(
            config.model_type, f"{path}: as Transformers reads its fields, the model type"
        )
        _warn_of_unknown_fields(config)
        _warn_of_overruled_fields(written, config)
        return cls.of(config)

    @classmethod
    def of(cls, config: Any) -> Self:
        family = families.FAMILIES[config.model_type]
        _refuse_unsupported(config, family)
        sources = {**families.COMMON_FIELDS, **family.from_config}
        return cls(
            hf_config=config,
            family=family,
            head_dim=getattr(config, "head_dim", None)
            or config.hidden_size // config.num_attention_heads,
            **family.fixed,
            **{name: getattr(config, source) for name, source in sources.items()},
        )

    def as_critic(self) -> Self:
        return replace(self, value_head=True, tied=False)

    def untied(self) -> Self:
        config = copy.deepcopy(self.hf_config)
        config.tie_word_embeddings = False
        return replace(self, hf_config=config, tied=False)

    def config_for_logits(self) -> Any:
        """A copy, without the settings that only change what a Transformers model returns."""
        config = copy.deepcopy(self.hf_config)
        config.output_router_logits = config.output_attentions = config.output_hidden_states = False
        config.return_dict, config.pad_token_id = True, None
        return config

    @property
    def context(self) -> int:
        """The longest sample."""
        rope, stated = self.hf_config.rope_parameters, self.hf_config.max_position_embeddings
        if rope["rope_type"] != "yarn":
            return stated
        # Qwen's instructions for YaRN leave max_position_embeddings at the original length.
        return max(
            stated, int(rope["original_max_position_embeddings"] * (rope.get("factor") or 1))
        )

    @property
    def route_shape(self) -> RouteShape:
        return RouteShape(self.layers, self.experts_per_token, self.experts)

    def window_of(self, layer: int) -> int | None:
        slides = self.layer_types is None or self.layer_types[layer] == "sliding_attention"
        return self.window if slides else None

    def rope(self) -> tuple[torch.Tensor, float]:
        """The rotation frequencies, and the factor by which queries and keys are scaled."""
        parameters = self.hf_config.rope_parameters
        if parameters["rope_type"] != "default":
            return ROPE_INIT_FUNCTIONS[parameters["rope_type"]](self.hf_config)
        exponents = torch.arange(0, self.head_dim, 2, dtype=torch.float32) / self.head_dim
        return 1.0 / parameters["rope_theta"] ** exponents, 1.0


def _refuse_other_families(model_type: Any, subject: str) -> None:
    if str(model_type) not in families.FAMILIES:
        raise UserError(
            f"{subject} `{model_type}` is not supported; these are: {', '.join(families.FAMILIES)}"
        )


def _refuse_unsupported(config: Any, family: families.Family) -> None:
    if getattr(config, "is_heterogeneous", False):
        raise UserError("the model's config has per_layer_config, which is not supported")
    fields = config.to_dict() | config.rope_parameters
    if fields["hidden_act"] == "swish":  # another name of the same function
        fields["hidden_act"] = "silu"
    for name, supported in {**families.COMMON_REQUIRED, **family.required}.items():
        if fields.get(name) not in (None, supported):
            raise UserError(
                f"the model's config has {name}: {fields[name]}, which is not supported"
            )
    if fields.get("rope_type") not in families.ROPE_TYPES:
        raise UserError(
            f"the model's config has rope_type: {fields.get('rope_type')}, which is not supported; "
            f"these are: {', '.join(families.ROPE_TYPES)}"
        )
    if fields.get("num_experts_per_tok") == 1 and fields.get("norm_topk_prob", True):
        raise UserError(
            "the model's config has num_experts_per_tok: 1 with a renormalised router, "
            "which is not supported: the router would get no gradient"
        )
    if others := set(fields.get("layer_types") or ()) - {"full_attention", "sliding_attention"}:
        raise UserError(f"the model's config has layer_types: {others}, which is not supported")


def _warn_of_unknown_fields(config: Any) -> None:
    known = {*type(config)().to_dict(), *families.HARMLESS_FIELDS, *families.COMMON_REQUIRED}
    if unknown := sorted(set(config.to_dict()) - known):
        log.warning(
            f"ignoring fields of the model's config that we do not know: {', '.join(unknown)}"
        )


def _warn_of_overruled_fields(written: dict[str, Any], config: Any) -> None:
    """An edit in Transformers 4's spelling can lose to, or wipe out, one in Transformers 5's."""
    theta = config.rope_parameters.get("rope_theta")
    for section in (written, written.get("rope_parameters"), written.get("rope_scaling")):
        if (stated := (section or {}).get("rope_theta")) not in (None, theta):
            log.warning(
                f"the model's config has rope_theta: {stated}, and yet Transformers takes "
                f"{theta}, as we do: put all of RoPE's settings in `rope_parameters`"
            )
    if "AutoModelForCausalLM" in (written.get("auto_map") or ()):
        log.warning(
            "the model's config names code of its own in `auto_map`, which is never run: "
            f"it is trained as Transformers' `{config.model_type}`"
        )
