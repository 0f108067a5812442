"""What a checkpoint keeps of a run's settings, and what has changed when it resumes."""

import hashlib
import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import yaml

from megatron_rl.config import Config
from megatron_rl.model.lora.adapter import Lora
from megatron_rl.monitor.record import saved_config
from megatron_rl.runtime.errors import UserError

_DIGEST = "digest:"
# Mappings that are one setting, and not a section of them.
_WHOLE = (
    *("environment", "agent", "policy", "estimator"),
    *("eval_path", "megatron", "chat_template_kwargs"),
)


def settings_of(config: Config) -> dict[str, Any]:
    """The config by dotted keys, as a checkpoint keeps it: with digests for what may be secret."""
    settings = dict(_flat(config.model_dump(mode="json", exclude={"output_dir"})))
    # A dump leaves this key out where it has its default.
    settings["off_policy_correction.tis_ratio_type"] = config.off_policy_correction.tis_ratio_type
    return settings


def settings_in_folder(output_dir: Path) -> dict[str, Any]:
    """Those of the last start, for a checkpoint that holds few of its own."""
    path = saved_config(output_dir)
    return dict(_flat(yaml.safe_load(path.read_bytes()))) if path else {}


def describe_changes(before: Mapping[str, Any], now: Mapping[str, Any]) -> Iterator[str]:
    """A line for each setting that differs. One that the checkpoint lacks counts as the same."""
    for key, value in now.items():
        if (earlier := before.get(key, value)) == value:
            continue
        is_hidden = any(str(each).startswith(_DIGEST) for each in (earlier, value))
        yield f"{key} has changed" if is_hidden else f"{key} was {earlier} and is now {value}"


def refuse_another_adapter(folder: Path, saved: Mapping[str, Any] | None, now: Lora | None) -> None:
    """Its factors mean something only with the same matrices, ranks and scales."""

    def modules(lora: Lora | None) -> dict[str, str]:
        sizes = lora.modules.items() if lora else ()
        return {name: f"rank {rank} and scale {scale:g}" for name, (rank, scale) in sizes}

    before, after = modules(Lora(**saved) if saved else None), modules(now)
    for name in (name for name in before | after if before.get(name) != after.get(name)):
        raise UserError(
            f"{folder} was trained with another model.lora: {name} had "
            f"{before.get(name, 'no adapter')}, and would have {after.get(name, 'none')}. Restore "
            "that setting, or start from the run's export in a new output_dir"
        )


def _flat(section: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Lists and hooks are kept as digests, since their options and URLs may hold secrets."""
    for name, value in section.items():
        if isinstance(value, dict) and name not in _WHOLE:
            yield from _flat(value, f"{prefix}{name}.")
        elif isinstance(value, dict | list):
            text = json.dumps(value, sort_keys=True)
            yield prefix + name, _DIGEST + hashlib.sha256(text.encode()).hexdigest()[:16]
        else:
            yield prefix + name, value
