"""The coordinates of the report's charts, which `report.html.jinja` draws as SVG.

Coordinates are in percent of the plot area, from its lower left corner. A chart can therefore take
any width, while its labels keep their size.
"""

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import NamedTuple

from megatron_rl.algorithms.corrections import HISTOGRAM_BIN_WIDTH, HISTOGRAM_BINS
from megatron_rl.monitor.axes import Axis, value_axis
from megatron_rl.monitor.series import Series, finite_values

MAX_POINTS = 300
# Value labels of more characters than this leave room for only every second tick of the steps.
_LONG_LABEL = 6
_RATIO_TICKS = (0.4, 0.5, 0.67, 1, 1.5, 2, 2.5)
_COUNT_LABELS = ("1", "10", "100", "1k", "10k", "100k", "1M", "10M", "100M", "1G")

Ticks = list[tuple[float, str]]
"""Each tick of an axis is given by its coordinate and its label."""


class Line(NamedTuple):
    """One line of a chart, which shows one metric of one run."""

    label: str
    colour: int
    """This index picks the colour. It counts empty lines too, so a run keeps it in all charts."""
    segments: list[list[tuple[float, float]]]
    """A segment is a list of (x, y) points. A value that is not finite ends a segment."""
    last: float | None
    """This is the value at the last step that logged the metric, or None if it was not finite."""


@dataclass(frozen=True)
class Curve:
    """A line chart of metrics over steps."""

    title: str
    lines: list[Line]
    steps: tuple[int, int]
    """These are the first and the last step that the lines have."""
    values: tuple[float, float]
    """These are the lowest and the highest value that the lines reach."""
    x_ticks: Ticks
    y_ticks: Ticks


def curve(title: str, series: Mapping[str, Series], x_axis: Axis) -> Curve:
    """Lay out a line chart of metrics over steps.

    Args:
        title: The chart's title.
        series: The series of each line, by its label. At least one must have a finite value. A
            series of more than `MAX_POINTS` steps is averaged over windows of consecutive steps.
        x_axis: The axis of steps, which all charts of a page share.
    """
    downsampled = {label: _downsample(points) for label, points in series.items() if points}
    steps = [step for points in series.values() for step, _ in points]
    values = [value for points in downsampled.values() for value in finite_values(points)]
    value_range = (min(values), max(values))
    y_axis = value_axis(*value_range)
    lines = []
    for label, points in downsampled.items():
        stretches = itertools.groupby(points, lambda point: point[1] is None)
        segments = [
            [(x_axis.position(x), y_axis.position(y)) for x, y in stretch if y is not None]
            for is_gap, stretch in stretches
            if not is_gap
        ]
        _, last_value = series[label][-1]
        lines.append(Line(label, list(series).index(label), segments, last_value))
    x_ticks = x_axis.ticks
    if len(x_ticks) > 2 and max(map(len, y_axis.labels.values())) > _LONG_LABEL:
        x_ticks = x_ticks[::2]
    return Curve(title, lines, (min(steps), max(steps)), value_range, x_ticks, y_axis.ticks)


@dataclass(frozen=True)
class Histogram:
    """A histogram of tokens' importance ratios, the trainer's probability over the sampler's."""

    bars: list[tuple[float, float, float, int]]
    """Each bar is given by its left edge, its height, the ratio at its centre and its count."""
    bar_width: float
    bounds: list[Ticks]
    """These are the coordinates and the labels of the bounds of each off-policy correction."""
    x_ticks: Ticks
    y_ticks: Ticks
    total: int


def histogram(counts: Sequence[int], bounds: Mapping[str, Sequence[float]]) -> Histogram:
    """Lay out the histogram of importance ratios, with a line at each bound of a mask.

    Both axes are logarithmic, because nearly every token is at 1 and only the tails matter.

    Args:
        counts: The number of tokens in each of the `HISTOGRAM_BINS` bins of the log-ratio.
        bounds: The ratios to mark, by their label. A bound of 0 or infinity is not drawn.
    """
    max_log_ratio = HISTOGRAM_BINS * HISTOGRAM_BIN_WIDTH / 2
    highest_power = math.ceil(math.log10(max(*counts, 10)))

    def x_of(ratio: float) -> float:
        log_ratio = min(max(math.log(ratio), -max_log_ratio), max_log_ratio)
        return round(50 + 50 * log_ratio / max_log_ratio, 1)

    def y_of(count: int) -> float:
        # The axis starts one power of ten below 1, so that a single token gets a bar.
        return round(100 * (math.log10(count) + 1) / (highest_power + 1), 1)

    bar_width = 100 / HISTOGRAM_BINS
    bars = []
    for index, count in enumerate(counts):
        if count:
            centre = math.exp((index + 0.5) * HISTOGRAM_BIN_WIDTH - max_log_ratio)
            bars.append((index * bar_width, y_of(count), centre, count))
    bound_lines = [
        [(x_of(ratio), f"{name} {ratio:g}") for ratio in ratios if 0 < ratio < math.inf]
        for name, ratios in bounds.items()
    ]
    x_ticks = [(x_of(ratio), f"{ratio:g}") for ratio in _RATIO_TICKS]
    count_labels = _COUNT_LABELS[: highest_power + 1]
    y_ticks = [(y_of(10**power), label) for power, label in enumerate(count_labels)]
    return Histogram(bars, bar_width, bound_lines, x_ticks, y_ticks, sum(counts))


def _downsample(series: Series) -> list[tuple[float, float | None]]:
    """Average windows of consecutive steps, so that at most `MAX_POINTS` points remain.

    A window's value is the mean of its finite values, or None if it has none.
    """
    size = math.ceil(len(series) / MAX_POINTS)
    points = []
    for start in range(0, len(series), size):
        window = series[start : start + size]
        values = finite_values(window)
        # Dividing first keeps the sum of a diverged run's huge values from overflowing.
        mean = math.fsum(value / len(values) for value in values) if values else None
        points.append((fmean(step for step, _ in window), mean))
    return points
