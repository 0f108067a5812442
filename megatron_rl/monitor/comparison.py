"""The table that opens a report on several runs: the settings that differ, and the results."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from megatron_rl.config.redaction import redacted_text
from megatron_rl.config.saved import dotted_settings
from megatron_rl.config.schema import Config
from megatron_rl.monitor.best import lower_is_better
from megatron_rl.monitor.curves import HELD_OUT_PREFIX, users_metrics
from megatron_rl.monitor.series import Rows, Series, series_by_metric

_HELD_OUT_RESULT = re.compile(HELD_OUT_PREFIX + "(reward_mean|loss|dpo/accuracy)")
_TRAINING_RESULTS = ("reward_mean", "dpo/accuracy", "distillation/kl")


class Result(NamedTuple):
    """The best and the last value of one metric in one run."""

    best: float
    best_step: int
    """If several steps have the best value, this is the first of them."""
    last: float | None
    """This is None if the last value was not finite."""
    last_step: int


def differing_settings(
    configs: Sequence[Config], files: Sequence[Mapping[str, Any]]
) -> dict[str, list[str | None]]:
    """Return the settings that are not the same in all runs, with credentials hidden.

    A key that a run's file lacks, as that of an earlier release may, is compared by its default.

    Args:
        configs: Each run's config.
        files: The same configs as the runs saved them, as nested dicts.

    Returns:
        Each run's value as text, or None if its file lacks the key, by the setting's dotted key.
    """
    runs = [
        dotted_settings(config.model_dump(mode="json", exclude={"output_dir"}))
        for config in configs
    ]
    saved_keys = [dotted_settings(file).keys() for file in files]
    section_order = list(Config.model_fields)
    keys = dict.fromkeys(key for settings in runs for key in settings)
    differing = {}
    for key in sorted(keys, key=lambda key: section_order.index(key.partition(".")[0])):
        if len({_comparable(settings, key) for settings in runs}) > 1:
            differing[key] = [
                redacted_text(key, settings[key]) if key in settings and key in saved else None
                for settings, saved in zip(runs, saved_keys, strict=True)
            ]
    return differing


def _comparable(settings: Mapping[str, Any], key: str) -> str:
    """Return a text that is equal for two runs exactly if this setting is."""
    # A task inherits the keys of `data` and `rollout` that it lacks, which is not the same as null.
    if key not in settings and re.match(r"tasks\.[^.]+\.(data|rollout)\.", key):
        return "inherited"
    return json.dumps(settings.get(key), sort_keys=True)


def results(configs: Sequence[Config], runs: Sequence[Rows]) -> dict[str, list[Result | None]]:
    """Return the best and last values of the metrics by which one chooses among runs.

    Args:
        configs: Each run's config.
        runs: The rows of each run's `metrics.jsonl`.

    Returns:
        Each run's result, or None if it lacks the metric, by the metric's name.
    """
    series = [series_by_metric(rows) for rows in runs]
    names = list(dict.fromkeys(name for metrics in series for name in metrics))
    chosen = [
        *filter(None, (config.checkpoint.keep_best for config in configs)),
        *filter(_HELD_OUT_RESULT.fullmatch, names),
        *users_metrics(series),
        *_TRAINING_RESULTS,
    ]
    table = {name: [_result(name, metrics.get(name)) for metrics in series] for name in chosen}
    # A policy-gradient loss does not say how good the model is, so only other losses are results.
    table.setdefault(
        "loss",
        [
            _result("loss", metrics.get("loss")) if config.loss.is_supervised else None
            for config, metrics in zip(configs, series, strict=True)
        ],
    )
    return {name: cells for name, cells in table.items() if any(cells)}


def _result(name: str, series: Series | None) -> Result | None:
    if series is None:
        return None
    choose = min if lower_is_better(name) else max
    finite = [(step, value) for step, value in series if value is not None]
    best_step, best = choose(finite, key=lambda point: point[1])
    last_step, last = series[-1]
    return Result(best, best_step, last, last_step)
