"""The settings for prompts: those to train on, and those that are held out."""

import os
from collections.abc import Mapping
from typing import Annotated, Any

from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PlainSerializer,
    PlainValidator,
    PositiveInt,
    SerializationInfo,
    model_validator,
)

from megatron_rl.config.section import Section

UNNAMED_SET = ""
# `eval/NAME/...` must not be mistaken for the metrics of all sets together.
_TAKEN_NAMES = ("reward", "exit_status", "initial_reward", "initial_exit_status")


class GivenRows:
    """A list of dicts or a `datasets.Dataset`, which a script passed in place of a path."""

    def __init__(self, rows: Any, argument: str) -> None:
        self.rows, self._argument = rows, argument

    def __repr__(self) -> str:
        return f"<{self._argument}>"


Source = str | GivenRows


def _one_source(value: Any) -> Source | None:
    if value is None or isinstance(value, GivenRows):
        return value
    if isinstance(value, str | os.PathLike) or type(value) is int:
        return str(value)
    raise ValueError(f"must name a file or a dataset, and not be {value!r:.80}")


def _named_sources(value: Any) -> Any:
    if not isinstance(value, Mapping):
        return _one_source(value)
    for name in map(str, value):
        if not name or "/" in name or name in _TAKEN_NAMES:
            raise ValueError(
                f"a set cannot be called `{name}`, since its metrics are eval/NAME/..."
            )
    # An override can then take a set away.
    sets = {str(name): _one_source(each) for name, each in value.items() if each is not None}
    return sets or None


def _to_yaml(value: Any, info: SerializationInfo) -> Any:
    if isinstance(value, dict):
        return {name: _to_yaml(each, info) for name, each in value.items()}
    return str(value) if value is not None and info.mode_is_json() else value


SourceSetting = Annotated[Source | None, PlainValidator(_one_source), PlainSerializer(_to_yaml)]


class DataConfig(Section):
    """Prompts, for every rollout source but `file`."""

    path: SourceSetting = None
    """JSONL, JSON, Parquet, CSV, a `save_to_disk` folder or a Hugging Face dataset."""
    eval_path: Annotated[
        Source | dict[str, Source] | None, PlainValidator(_named_sources), PlainSerializer(_to_yaml)
    ] = None
    """Held-out prompts, in the same forms, or several sets as `{name: path}`."""
    prompt_key: str = "prompt"
    """The column with a string or chat messages. The others reach the reward functions."""
    system_prompt: str | None = None
    """Goes before each chat that has no system message. A string prompt becomes such a chat."""
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)
    """Variables for the chat template, such as `enable_thinking`. A row's own overrule them."""
    shuffle: bool = True
    """Take the prompts in a new random order on each pass."""
    max_prompt_tokens: PositiveInt | None = None
    """Longer prompts are left out. At most, and by default, the context less max_new_tokens."""

    @property
    def eval_sets(self) -> dict[str, Source]:
        if self.eval_path is None:
            return {}
        return self.eval_path if isinstance(self.eval_path, dict) else {UNNAMED_SET: self.eval_path}


class EvalConfig(Section):
    """When and how the prompts of `data.eval_path` are sampled and scored."""

    every: NonNegativeInt = 0
    """Steps between evaluations. 0: only before the first step and after the last."""
    samples: PositiveInt = 1
    """Episodes for each held-out prompt."""
    pass_reward: float = 1.0
    """For pass@k: an episode passes with at least this reward."""
    temperature: NonNegativeFloat = 0.0
    """0 is greedy. With several samples the default is 1, since greedy ones would be alike."""

    @model_validator(mode="before")
    @classmethod
    def _several_samples_differ(cls, values: Any) -> Any:
        if isinstance(values, dict) and values.get("samples", 1) not in (1, "1"):
            return {"temperature": 1.0} | values
        return values
