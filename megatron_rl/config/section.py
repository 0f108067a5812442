"""What every section of the config has in common."""

import os
from typing import Annotated, Any, Literal, get_args, get_origin

from pydantic import BaseModel, ConfigDict, Field, ValidationInfo, field_validator, model_validator

Seconds = Annotated[float, Field(gt=0, le=10**9)]
"""A time limit. Thirty years serve for none, and the system's timers can still hold them."""


def types_in(annotation: Any) -> set[Any]:
    """Return the plain types within an annotation's unions, lists and mappings."""
    origin = get_origin(annotation)
    if origin is None:
        return {annotation}
    if origin is Literal:
        return {Literal}
    arguments = get_args(annotation)[:1] if origin is Annotated else get_args(annotation)
    return set().union(*map(types_in, arguments))


class Section(BaseModel):
    """A frozen group of settings, which refuses a key that it does not know."""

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
        return {} if value is None else value

    @field_validator("*", mode="before")
    @classmethod
    def _a_path_is_its_text(cls, value: Any) -> Any:
        return os.fspath(value) if isinstance(value, os.PathLike) else value

    @field_validator("*", mode="before")
    @classmethod
    def _true_is_no_number(cls, value: Any, info: ValidationInfo) -> Any:
        """Refuse `kl_coef: true`, which pydantic would read as 1."""
        if value is True and info.field_name:
            types = types_in(cls.model_fields[info.field_name].annotation)
            if types & {int, float}:
                raise ValueError("must be a number, not true")
        return value

    def changed(self, *names: str) -> list[str]:
        """Those of `names` whose value is not the default."""
        fields = type(self).model_fields
        return [name for name in names if getattr(self, name) != fields[name].default]
