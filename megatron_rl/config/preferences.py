"""Let a DPO config name its preference rows in `data.path`."""

from collections.abc import Mapping
from typing import Any

from megatron_rl.config.section import Section


def with_pairs_as_rollout_file(values: Any) -> Any:
    """Return a config's raw settings, with a DPO run's `data.path` moved to `rollout.path`.

    DPO samples nothing, so its `data.path` can only mean the pairs. They are then read like any
    other file of finished samples, in the order that `data.shuffle` asks for. Settings of any other
    kind, including malformed ones, are returned as they are.
    """
    if not isinstance(values, Mapping):
        return values
    sections = [values.get(name) or {} for name in ("loss", "data", "rollout")]
    if not all(isinstance(section, Mapping | Section) for section in sections):
        return values
    loss, data, rollout = map(_given_settings, sections)
    if loss.get("policy") != "dpo" or data.get("path") is None or rollout.get("path") is not None:
        return values
    moved = {"source": "file", "shuffle": data.get("shuffle", True)}
    return {
        **values,
        "data": data | {"path": None},
        "rollout": moved | rollout | {"path": data["path"]},
    }


def _given_settings(section: Any) -> dict[str, Any]:
    if isinstance(section, Section):
        return {name: getattr(section, name) for name in section.model_fields_set}
    return dict(section)
