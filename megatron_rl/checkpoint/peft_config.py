"""An adapter's `adapter_config.json`, read as PEFT reads it.

An adapter either gives the logits that PEFT gives, or is refused with the name of the field that
is the cause. So the fields are an allowlist: a field that is not listed here must be switched off.
"""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self, TypeVar

import pydantic
from pydantic import AfterValidator, FiniteFloat, PositiveInt

from megatron_rl.runtime.errors import UserError

Value = TypeVar("Value")

# These do not change what a saved adapter computes in a linear layer. The `_config` fields only
# give details of an `init_lora_weights`, which is checked itself.
HARMLESS_FIELDS = (
    *("auto_mapping", "base_model_name_or_path", "revision", "peft_version", "inference_mode"),
    *("lora_dropout", "fan_in_fan_out", "ensure_weight_tying", "qalora_group_size"),
    *("megatron_core", "runtime_config"),
    *("loftq_config", "eva_config", "corda_config", "astra_config", "lora_ga_config"),
)
# The other ways to start an adapter, such as PiSSA, also change the model beneath it.
PLAIN_STARTS = ("gaussian", "eva", "orthogonal", "nora", "mica")
ALL_LINEAR = "all-linear"


def _checked_pattern(pattern: str) -> str:
    try:
        re.compile(f"({pattern})")
    except re.error as error:
        raise ValueError(f"it is not a regular expression: {error}") from error
    return pattern


def _checked_start(start: bool | str | None) -> bool | str | None:
    if isinstance(start, str) and start.lower() not in PLAIN_STARTS:
        raise ValueError(
            f"only true, false, {', '.join(PLAIN_STARTS)} leave the model's weights as they are"
        )
    return start


Pattern = Annotated[str, AfterValidator(_checked_pattern)]


class PeftConfig(pydantic.BaseModel):
    """The fields of PEFT's `LoraConfig` that we compute, with PEFT's defaults."""

    model_config = pydantic.ConfigDict(strict=True, extra="allow")

    peft_type: Literal["LORA"]
    task_type: Literal["CAUSAL_LM"] | None = None
    bias: Literal["none"] = "none"
    init_lora_weights: Annotated[bool | str | None, AfterValidator(_checked_start)] = True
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
    def checked(cls, fields: Any, path: Path) -> Self:
        """Check the JSON that was read from `path`."""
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
        """Return the rank of a module, given by its whole name in the Transformers model."""
        return _first_match(self.rank_pattern, module, self.r)

    def scale(self, module: str) -> float:
        """Return the factor by which a module's `B A` is multiplied."""
        alpha = _first_match(self.alpha_pattern, module, self.lora_alpha)
        rank = self.rank(module)
        return alpha / (rank**0.5 if self.use_rslora else rank)

    def field_that_leaves_out(self, module: str) -> str | None:
        """Return the field by which PEFT would give a linear layer no adapter, if there is one."""
        if self.exclude_modules and _names(self.exclude_modules, module):
            return "exclude_modules"
        targets = self.target_modules
        # With no targets at all, PEFT takes the family's defaults, which it also saved.
        has_defaults = targets is None and self.target_parameters is None
        if has_defaults or (isinstance(targets, str) and targets.lower() == ALL_LINEAR):
            return None
        if not targets or not _names(targets, module):
            return "target_modules"
        # The layers limit only the targets that are given by the end of a name.
        if isinstance(targets, str) or module in targets or self.layers_to_transform in (None, []):
            return None
        lists = _listed(self.layers_pattern or "layers")
        found = re.search(rf"(?:^|\.)(?:{'|'.join(lists)})\.(?P<layer>\d+)\.", module)
        if not found:
            return "layers_pattern"
        is_listed = int(found["layer"]) in _listed(self.layers_to_transform)
        return None if is_listed else "layers_to_transform"


def _names(selection: str | list[str], module: str) -> bool:
    """A string is a pattern for whole names, and a list holds the ends of names."""
    if isinstance(selection, str):
        return re.fullmatch(selection, module) is not None
    return f".{module}".endswith(tuple(f".{end}" for end in selection))


def _first_match(patterns: Mapping[str, Value] | None, module: str, default: Value) -> Value:
    """Return the value of the first pattern that matches the end of a module's name."""
    for pattern, value in (patterns or {}).items():
        if re.fullmatch(rf"(.*\.)?({pattern})", module):
            return value
    return default


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]
