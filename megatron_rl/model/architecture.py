"""A model's shape, read from its Hugging Face config, and the table of its weights."""

import copy
import functools
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from megatron_rl.data.routes import RouteShape
from megatron_rl.model.families import FAMILIES
from megatron_rl.model.families.common import Family
from megatron_rl.model.hf_config import read_config, refuse_unsupported
from megatron_rl.model.protocols import FinalNorm, Recurrent, Stem
from megatron_rl.model.quantization import is_quantised
from megatron_rl.model.shapes import Attention, Carried, Experts, Layer, Mlp
from megatron_rl.model.storage import Storage
from megatron_rl.model.vision.shape import Vision
from megatron_rl.model.weights import (
    EMBEDDING,
    HF_EMBEDDING,
    HF_HEAD,
    HF_VALUE_HEAD,
    OUTPUT_LAYER,
    Weight,
    linear,
)
from megatron_rl.runtime.errors import UserError


@dataclass(frozen=True)
class Architecture:
    """The shape of a model and the table of its weights. It holds no parameters."""

    hf_config: Any
    """`hf_config` is the Transformers config of the language model."""
    family: Family
    storage: Storage
    layers: tuple[Layer, ...]
    tied: bool
    """`tied` says that the output layer shares the embedding's matrix."""
    is_quantised: bool = False
    """`is_quantised` says that the folder is quantised. Training and exports are not."""
    value_head: bool = False
    """`value_head` says that the output layer gives one value per position instead of logits."""
    vision: Vision | None = None
    """`vision` is the shape of the vision tower, if the model has one."""
    trains_tower: bool = False
    """`trains_tower` says that the tower is in the weight table. Otherwise it is only copied."""
    stem: Stem | None = None
    """`stem` computes further inputs of the layers from the tokens, if the model has such."""
    final_norm: FinalNorm | None = None
    """`final_norm` follows the last layer, if that is not a plain RMS norm."""

    @classmethod
    def read(cls, folder: Path) -> Self:
        """Read the architecture from the `config.json` in a Hugging Face model folder.

        Fields that are unknown, or that Transformers overrules, give a warning.

        Raises:
            UserError: The config is invalid, or describes a model that is not supported.
        """
        return cls.of(read_config(folder))

    @classmethod
    def of(cls, config: Any) -> Self:
        """Return the architecture that a Transformers config object describes.

        Raises:
            UserError: The config has a setting that its family does not implement.
        """
        family = FAMILIES[config.model_type]
        text = copy.deepcopy(config.get_text_config())
        text_is_tied = getattr(text, "tie_word_embeddings", False)
        text.tie_word_embeddings = bool(config.tie_word_embeddings or text_is_tied)
        refuse_unsupported(text, family)
        storage = family.storage(config)
        vision = None
        if family.tower and hasattr(config, "vision_config"):
            vision = Vision(config, family.tower)
            storage = replace(storage, tower_prefixes=family.tower.stored_prefixes)
        model = cls(
            hf_config=text,
            family=family,
            storage=storage,
            layers=tuple(family.layer(text, number) for number in range(text.num_hidden_layers)),
            tied=text.tie_word_embeddings,
            is_quantised=is_quantised(config),
            vision=vision,
            stem=family.stem(text) if family.stem else None,
            final_norm=family.final_norm(text) if family.final_norm else None,
        )
        if not model.attentions:
            raise UserError(
                "the model's layer_types have no attention layer, which is not supported"
            )
        if model.experts and model.experts.per_token == 1 and model.experts.renormalize:
            raise UserError(
                "the model's config has num_experts_per_tok: 1 with a renormalised router, "
                "which is not supported: the router would get no gradient"
            )
        return model

    def as_critic(self) -> Self:
        """Return this architecture with a value head in place of its output layer."""
        return replace(self, value_head=True, tied=False)

    def with_trained_tower(self, is_trained: bool = True) -> Self:
        """Return this architecture with its vision tower in the weight table, or outside it.

        Raises:
            UserError: The tower is to be trained, and the model has none.
        """
        if is_trained and self.vision is None:
            raise UserError(
                "model.vision is `trained`, and the model has no vision tower that we can run"
            )
        return self if is_trained == self.trains_tower else replace(self, trains_tower=is_trained)

    def untied(self) -> Self:
        """Return this architecture with an output layer that does not share the embedding."""
        config = copy.deepcopy(self.hf_config)
        config.tie_word_embeddings = False
        return replace(self, hf_config=config, tied=False)

    def unstacked(self) -> Self:
        """Return this architecture for a folder that stores every expert as separate tensors."""
        return replace(self, storage=replace(self.storage, is_unstacked=True))

    def config_for_logits(self) -> Any:
        """Return a copy of the config for building a Transformers model that only computes logits.

        The copy asks for no extra outputs, and has no padding token and no quantisation.
        """
        config = copy.deepcopy(self.hf_config)
        config.output_router_logits = False
        config.output_attentions = False
        config.output_hidden_states = False
        config.return_dict = True
        config.pad_token_id = None
        vars(config).pop("quantization_config", None)
        return config

    @property
    def hidden(self) -> int:
        """Return the model's hidden size."""
        return self.hf_config.hidden_size

    @property
    def vocab(self) -> int:
        """Return the number of rows in the embedding, before any padding for tensor parallelism."""
        return self.hf_config.vocab_size

    @property
    def attentions(self) -> dict[int, Attention]:
        """Return the attention layers' shapes by layer number."""
        mixers = enumerate(layer.mixer for layer in self.layers)
        return {number: mixer for number, mixer in mixers if isinstance(mixer, Attention)}

    @functools.cached_property
    def is_recurrent(self) -> bool:
        """Return whether any layer's mixer keeps a recurrent state."""
        return any(isinstance(layer.mixer, Recurrent) for layer in self.layers)

    @property
    def context(self) -> int:
        """Return the longest sequence that the model supports, in tokens."""
        return max(attention.rope.context for attention in self.attentions.values())

    @property
    def norm_epsilon(self) -> float:
        """Return the epsilon of the model's RMS norms."""
        return getattr(self.hf_config, self.family.norm_epsilon_field)

    @property
    def logit_cap(self) -> float | None:
        """Return the c for which each logit x becomes `c tanh(x / c)`, or None for no such cap."""
        return self.hf_config.final_logit_softcapping if self.family.caps_logits else None

    @functools.cached_property
    def moe_layers(self) -> list[int]:
        """Return the numbers of the layers that have experts."""
        return [
            number for number, layer in enumerate(self.layers) if isinstance(layer.mlp, Experts)
        ]

    @functools.cached_property
    def experts(self) -> Experts | None:
        """Return the one shape of all mixture-of-experts blocks, or None for a dense model."""
        return next((layer.mlp for layer in self.layers if isinstance(layer.mlp, Experts)), None)

    @property
    def mlp(self) -> Mlp:
        """Return the shape of one expert, or else of the first MLP."""
        if self.experts:
            return self.experts.expert
        return next(layer.mlp for layer in self.layers if isinstance(layer.mlp, Mlp))

    @property
    def route_shape(self) -> RouteShape:
        """Return the sizes of one token's expert choices, which routing replay records."""
        if not (experts := self.experts):
            return RouteShape(0, 1, 0)
        is_moe_layer = tuple(isinstance(layer.mlp, Experts) for layer in self.layers)
        return RouteShape(sum(is_moe_layer), experts.per_token, experts.count, is_moe_layer)

    def received_by(self, layer: int) -> tuple[Carried, ...]:
        """Return the descriptions of the tensors that a layer gets besides the hidden states."""
        sender = self.layers[layer - 1] if layer else self.stem
        return sender.sends if sender else ()

    @functools.cached_property
    def stacks_layers(self) -> bool:
        """Return whether checkpoints stack all layers' tensors under one key for each weight.

        As in Megatron-LM, they do so only if all layers have the same weights.
        """
        tables = (layer.weights(self.hidden, self.storage.mlp_name) for layer in set(self.layers))
        return len({tuple((weight.key, weight.shape) for weight in table) for table in tables}) == 1

    @functools.cached_property
    def stem_weights(self) -> list[Weight]:
        """Return the weights of the stem, if the model has one."""
        weights = self.stem.weights(self.hidden) if self.stem else ()
        return [weight.nested_in("stem", "model") for weight in weights]

    @functools.cached_property
    def layer_weights(self) -> list[list[Weight]]:
        """Return the weights of each layer, under their full names in the model."""

        def in_layer(weight: Weight, number: int) -> Weight:
            name = f"model.layers.{number}"
            if self.stacks_layers:
                return weight.nested_in("decoder.layers", name, (number, len(self.layers)))
            return weight.nested_in(f"decoder.layers.{number}", name)

        return [
            [
                in_layer(weight, number)
                for weight in layer.weights(self.hidden, self.storage.mlp_name)
            ]
            for number, layer in enumerate(self.layers)
        ]

    @functools.cached_property
    def weights(self) -> list[Weight]:
        """Return the weight table: the language model from its embedding on, and then any tower.

        Loading, export, conversion, checkpoints and weight sync all read this one table.
        """
        table = [Weight.of(EMBEDDING, {HF_EMBEDDING: self.vocab}, self.hidden)]
        table += self.stem_weights
        table += [weight for layer in self.layer_weights for weight in layer]
        final: Iterable[Weight] = [Weight.of("weight", {"norm.weight": self.hidden})]
        if self.final_norm:
            final = self.final_norm.weights(self.hidden)
        table += [weight.nested_in("decoder.final_layernorm", "model") for weight in final]
        if self.value_head:
            table += linear("output_layer", {HF_VALUE_HEAD: 1}, self.hidden, bias=True)
        elif not self.tied:
            table += [Weight.of(OUTPUT_LAYER, {HF_HEAD: self.vocab}, self.hidden)]
        return table + self.tower_weights

    @property
    def tower_weights(self) -> list[Weight]:
        """Return the vision tower's part of the weight table, which is empty if it is frozen."""
        return self.vision.weights if self.vision and self.trains_tower else []

    @property
    def parameter_count(self) -> int:
        """Return the number of trainable parameters. A tied embedding counts once."""
        return sum(weight.size for weight in self.weights if not weight.is_fixed)

    def multiply_adds(self) -> tuple[float, dict[int | None, float]]:
        """Count the multiply-adds of the layers in a forward pass.

        Returns:
            The count for each position, and the count for each key that a position attends to.
            The second is summed over the layers that share a sliding window, and is keyed by the
            size of that window. Layers that attend to all earlier keys are under `None`.
        """
        mixing = sum(layer.mixer.multiply_adds()[0] for layer in self.layers if layer.mixer)
        per_key: dict[int | None, float] = {}
        for attention in self.attentions.values():
            _, count = attention.multiply_adds()
            per_key[attention.window] = per_key.get(attention.window, 0) + count
        return self._active_matrix_elements + mixing, per_key

    @functools.cached_property
    def _active_matrix_elements(self) -> float:
        """Return how many elements of the layers' matrices one position is multiplied by."""
        routed = self.experts.per_token / self.experts.count if self.experts else 1
        return sum(
            weight.size * (routed if weight.is_expert else 1)
            for layer in self.layer_weights
            for weight in layer
            if weight.columns and not (weight.is_fixed or weight.is_lookup_table)
        )
