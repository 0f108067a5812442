"""The base class of the config's sections, and the types that several sections share."""

import os
from typing import Annotated, Any, Literal, get_args, get_origin

from pydantic import BaseModel, ConfigDict, Field, ValidationInfo, field_validator, model_validator

Seconds = Annotated[float, Field(gt=0, le=10**9)]
"""A time limit is a positive number of seconds, up to about thirty years.

That is long enough to stand for "no limit", and still fits the operating system's timers.
"""


def types_in(annotation: Any) -> set[Any]:
    """Return the plain types within an annotation's unions, lists and mappings.

    For example, `list[int] | None` gives `{int, NoneType}`. Any `Literal[...]` gives `Literal`.
    """
    origin = get_origin(annotation)
    if origin is None:
        return {annotation}
    if origin is Literal:
        return {Literal}
    arguments = get_args(annotation)[:1] if origin is Annotated else get_args(annotation)
    return set().union(*map(types_in, arguments))


class Section(BaseModel):
    """An immutable group of config keys, which refuses any key that it does not declare."""

    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        allow_inf_nan=False,
        coerce_numbers_to_str=True,
        use_attribute_docstrings=True,
    )

    @model_validator(mode="before")
    @classmethod
    def _heading_alone_means_defaults(cls, value: Any) -> Any:
        """Read a section's heading with nothing under it, which YAML parses as null, as `{}`."""
        return {} if value is None else value

    @field_validator("*", mode="before")
    @classmethod
    def _convert_path_to_text(cls, value: Any) -> Any:
        return os.fspath(value) if isinstance(value, os.PathLike) else value

    @field_validator("*", mode="before")
    @classmethod
    def _refuse_true_as_a_number(cls, value: Any, info: ValidationInfo) -> Any:
        """Refuse `kl_coef: true`, which pydantic would read as 1."""
        if value is True and info.field_name:
            types = types_in(cls.model_fields[info.field_name].annotation)
            if types & {int, float}:
                raise ValueError("must be a number, not true")
        return value

    def changed(self, *names: str) -> list[str]:
        """Return those of the named fields whose value differs from the field's default."""
        fields = type(self).model_fields
        defaults = {name: fields[name].get_default(call_default_factory=True) for name in names}
        return [name for name in names if getattr(self, name) != defaults[name]]
