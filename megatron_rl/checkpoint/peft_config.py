"""Read an adapter's `adapter_config.json` as PEFT reads it.

An adapter either gives the logits that PEFT gives, or is refused with the name of the field that is
the cause. So the fields are an allowlist: a field that is not listed here must be switched off.
"""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self, TypeVar

import pydantic
from pydantic import AfterValidator, FiniteFloat, PositiveInt

from megatron_rl.runtime.errors import UserError

Value = TypeVar("Value")

# These fields do not change what a saved adapter computes in a linear layer. The `_config` fields
# only give details of an `init_lora_weights`, which is checked separately.
HARMLESS_FIELDS = (
    *("auto_mapping", "base_model_name_or_path", "revision", "peft_version", "inference_mode"),
    *("lora_dropout", "fan_in_fan_out", "ensure_weight_tying", "qalora_group_size"),
    *("megatron_core", "runtime_config"),
    *("loftq_config", "eva_config", "corda_config", "astra_config", "lora_ga_config"),
)
# Other values of `init_lora_weights`, such as PiSSA, also change the base model's weights.
SUPPORTED_INITS = ("gaussian", "eva", "orthogonal", "nora", "mica")
ALL_LINEAR = "all-linear"


def _checked_pattern(pattern: str) -> str:
    try:
        re.compile(f"({pattern})")
    except re.error as error:
        raise ValueError(f"it is not a regular expression: {error}") from error
    return pattern


def _checked_init(init: bool | str | None) -> bool | str | None:
    if isinstance(init, str) and init.lower() not in SUPPORTED_INITS:
        raise ValueError(
            f"only true, false, {', '.join(SUPPORTED_INITS)} leave the model's weights as they are"
        )
    return init


Pattern = Annotated[str, AfterValidator(_checked_pattern)]


class PeftConfig(pydantic.BaseModel):
    """The fields of PEFT's `LoraConfig` that megatron_rl implements, with PEFT's defaults."""

    model_config = pydantic.ConfigDict(strict=True, extra="allow")

    peft_type: Literal["LORA"]
    task_type: Literal["CAUSAL_LM"] | None = None
    bias: Literal["none"] = "none"
    init_lora_weights: Annotated[bool | str | None, AfterValidator(_checked_init)] = True
    r: PositiveInt = 8
    lora_alpha: FiniteFloat = 8
    use_rslora: bool | None = False
    rank_pattern: dict[Pattern, PositiveInt] | None = None
    alpha_pattern: dict[Pattern, FiniteFloat] | None = None
    target_modules: Pattern | list[str] | None = None
    target_parameters: list[str] | None = None
    exclude_modules: Pattern | list[str] | None = None
    layers_to_transform: int | list[int] | None = None
    layers_pattern: Pattern | list[Pattern] | None = None

    @classmethod
    def from_json(cls, fields: Any, path: Path) -> Self:
        """Validate the parsed contents of an `adapter_config.json`.

        Args:
            fields: The parsed JSON.
            path: The file that it came from, for messages.

        Raises:
            UserError: A field is missing, is invalid, or switches on an unsupported feature.
        """
        if not isinstance(fields, dict):
            raise UserError(f"{path} must hold a JSON object, and has {fields!r:.60}")
        try:
            config = cls.model_validate(fields)
        except pydantic.ValidationError as error:
            problem = error.errors()[0]
            name = str(problem["loc"][0])
            if name not in fields:
                raise UserError(f"{path} has no {name}") from error
            reason = problem["msg"].removeprefix("Value error, ")
            raise UserError(f"{path} has {name}: {fields[name]!r:.80}: {reason}") from error
        for name, value in (config.model_extra or {}).items():
            if value and name not in HARMLESS_FIELDS:
                raise UserError(f"{path} has {name}: {value!r:.80}, which is not supported")
        return config

    def rank(self, module: str) -> int:
        """Return the LoRA rank of a module, given its full name in the Transformers model."""
        return _first_match(self.rank_pattern, module, self.r)

    def scale(self, module: str) -> float:
        """Return the LoRA scale of a module: the factor by which its `B A` is multiplied."""
        alpha = _first_match(self.alpha_pattern, module, self.lora_alpha)
        rank = self.rank(module)
        return alpha / (rank**0.5 if self.use_rslora else rank)

    def excluding_field(self, module: str) -> str | None:
        """Return the config field, if any, that keeps PEFT from adapting a linear layer.

        Args:
            module: The layer's full name in the Transformers model.
        """
        if self.exclude_modules and _selects(self.exclude_modules, module):
            return "exclude_modules"
        targets = self.target_modules
        # With no targets at all, PEFT takes the family's defaults, which it also saved.
        has_defaults = targets is None and self.target_parameters is None
        if has_defaults or (isinstance(targets, str) and targets.lower() == ALL_LINEAR):
            return None
        if not targets or not _selects(targets, module):
            return "target_modules"
        # `layers_to_transform` limits only the targets that are listed as suffixes of names.
        if isinstance(targets, str) or module in targets or self.layers_to_transform in (None, []):
            return None
        list_names = _as_list(self.layers_pattern or "layers")
        found = re.search(rf"(?:^|\.)(?:{'|'.join(list_names)})\.(?P<layer>\d+)\.", module)
        if not found:
            return "layers_pattern"
        is_listed = int(found["layer"]) in _as_list(self.layers_to_transform)
        return None if is_listed else "layers_to_transform"


def _selects(selection: str | list[str], module: str) -> bool:
    """Return whether a regular expression, or a list of suffixes, matches a module's name."""
    if isinstance(selection, str):
        return re.fullmatch(selection, module) is not None
    return f".{module}".endswith(tuple(f".{end}" for end in selection))


def _first_match(patterns: Mapping[str, Value] | None, module: str, default: Value) -> Value:
    """Return the value of the first pattern that matches the end of a module's name."""
    for pattern, value in (patterns or {}).items():
        if re.fullmatch(rf"(.*\.)?({pattern})", module):
            return value
    return default


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]
