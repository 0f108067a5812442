"""Load the config that a plan is made for. This module does not import torch."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from megatron_rl.config import Config
from megatron_rl.config.loading import read_config, validate_config


def load_for_planning(path: Path, overrides: Sequence[str]) -> Config:
    """Load a config as `train` does, except that it need name no output folder, data or rewards.

    Raises:
        UserError: The file cannot be read, or the config is invalid.
    """
    values = {"output_dir": "."} | read_config(path, overrides)
    _reconcile_pipeline(_section(values, "parallel"), overrides)
    rollout = _section(values, "rollout")
    if rollout.get("source") != "file":
        if isinstance(data := values.get("data") or {}, dict):
            values["data"] = {"path": "unread.jsonl"} | data
        has_pairs = _section(values, "loss").get("policy") == "dpo"
        has_other_signal = has_pairs or "teacher" in _section(values, "distillation")
        if not (values.get("rewards") or has_other_signal):
            values["rewards"] = ["exact_match"]
    return validate_config(values, str(path))


def overridden_keys(config: Config, overrides: Sequence[str]) -> set[str]:
    """Return the dotted keys that the overrides set, by themselves or within a whole section."""
    given = config.model_dump(
        include={"parallel", "optimizer", "critic", "train"}, exclude_unset=True
    )
    prefixes = tuple(f"{override.partition('=')[0]}." for override in overrides)
    return {key for key in _dotted_keys(given) if f"{key}.".startswith(prefixes)}


def _reconcile_pipeline(layout: dict[str, Any], overrides: Sequence[str]) -> None:
    """Keep a value that the search will replace from conflicting with an override of the other."""
    keys = {override.partition("=")[0] for override in overrides}
    if "parallel.virtual_pipeline" in keys:
        if "parallel.pipeline" not in keys:
            layout["pipeline"] = 2
    elif "parallel.pipeline" in keys:
        layout.pop("virtual_pipeline", None)


def _dotted_keys(values: dict[str, Any]) -> list[str]:
    keys = []
    for name, value in values.items():
        is_section = isinstance(value, dict)
        keys += [f"{name}.{key}" for key in _dotted_keys(value)] if is_section else [name]
    return keys


def _section(values: dict[str, Any], name: str) -> dict[str, Any]:
    """Return a section's settings, or none if it is malformed, which validation will report."""
    section = values.get(name)
    return section if isinstance(section, dict) else {}
