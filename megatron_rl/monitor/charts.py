"""The coordinates of the report's charts, which `report.html.jinja` draws as SVG."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import NamedTuple

from megatron_rl.algorithms.corrections import HISTOGRAM_BIN_WIDTH, HISTOGRAM_BINS

# A curve's plot area has this size in SVG units. The histogram is twice as wide.
WIDTH = 300
HEIGHT = 120
MAX_POINTS = 300
_RATIO_TICKS = (0.4, 0.5, 0.67, 1, 1.5, 2, 2.5)

Points = list[tuple[float, float]]


class Line(NamedTuple):
    """One line of a chart, which shows one metric of one run."""

    label: str
    colour: int
    """This index picks the colour. It counts empty lines too, so a run keeps it in all charts."""
    points: Points
    """Each point is an (x, y) pair in SVG coordinates, in which y grows downwards."""
    last: float
    """This is the metric's value at the last step that has one."""


@dataclass(frozen=True)
class Curve:
    """A line chart of metrics over steps, with the lowest and highest value on each axis."""

    title: str
    lines: list[Line]
    steps: tuple[float, float]
    values: tuple[float, float]


def curve(title: str, series: Mapping[str, Points]) -> Curve | None:
    """Lay out a line chart of metrics over steps.

    Args:
        title: The chart's title.
        series: The (step, value) pairs of each line, by its label. A line with more than
            `MAX_POINTS` pairs is averaged over windows of consecutive steps.

    Returns:
        The chart, or None if no line has any point.
    """
    downsampled = {label: _downsample(points) for label, points in series.items() if points}
    if not downsampled:
        return None
    steps = [step for points in series.values() for step, _ in points]
    values = [value for points in downsampled.values() for _, value in points]
    step_range = (min(steps), max(steps))
    value_range = (min(values), max(values))
    lines = []
    for label, points in downsampled.items():
        coordinates = [
            (_scale(step, step_range, WIDTH), round(HEIGHT - _scale(value, value_range, HEIGHT), 1))
            for step, value in points
        ]
        _, last_value = series[label][-1]
        lines.append(Line(label, list(series).index(label), coordinates, last_value))
    return Curve(title, lines, step_range, value_range)


@dataclass(frozen=True)
class Histogram:
    """A histogram of tokens' importance ratios, the trainer's probability over the sampler's."""

    bars: list[tuple[float, float, float, int]]
    """Each bar is given by its left edge, its height, the ratio at its centre and its count."""
    bar_width: float
    bounds: list[tuple[float, str]]
    """Each bound of an off-policy mask is given by its x coordinate and its label."""
    ticks: list[tuple[float, str]]
    """Each tick of the ratio axis is given by its x coordinate and its label."""
    total: int


def histogram(counts: Sequence[int], bounds: Mapping[str, Sequence[float]]) -> Histogram:
    """Lay out the histogram of importance ratios, with a line at each bound of a mask.

    Both axes are logarithmic, because nearly every token is at 1 and only the tails matter.

    Args:
        counts: The number of tokens in each of the `HISTOGRAM_BINS` bins of the log-ratio.
        bounds: The ratios to mark, by their label. A bound of 0 or infinity is not drawn.
    """
    width = 2 * WIDTH
    max_log_ratio = HISTOGRAM_BINS * HISTOGRAM_BIN_WIDTH / 2

    def x_of(ratio: float) -> float:
        log_ratio = min(max(math.log(ratio), -max_log_ratio), max_log_ratio)
        return _scale(log_ratio, (-max_log_ratio, max_log_ratio), width)

    bar_width = width / HISTOGRAM_BINS
    tallest = math.log1p(max(*counts, 1))
    bars = []
    for index, count in enumerate(counts):
        if count:
            height = HEIGHT * math.log1p(count) / tallest
            centre = math.exp((index + 0.5) * HISTOGRAM_BIN_WIDTH - max_log_ratio)
            bars.append((index * bar_width, height, centre, count))
    bound_lines = [
        (x_of(ratio), f"{name} {ratio:g}")
        for name, ratios in bounds.items()
        for ratio in ratios
        if 0 < ratio < math.inf
    ]
    ticks = [(x_of(ratio), f"{ratio:g}") for ratio in _RATIO_TICKS]
    return Histogram(bars, bar_width, bound_lines, ticks, sum(counts))


def _downsample(points: Points) -> Points:
    """Average windows of consecutive points, so that at most `MAX_POINTS` remain."""
    size = math.ceil(len(points) / MAX_POINTS)
    windows = (points[start : start + size] for start in range(0, len(points), size))
    return [
        (fmean(step for step, _ in window), fmean(value for _, value in window))
        for window in windows
    ]


def _scale(value: float, value_range: tuple[float, float], length: float) -> float:
    """Map a value in its range onto an axis from 0 to `length`. An empty range gives the middle."""
    low, high = value_range
    return round(length * ((value - low) / (high - low) if high > low else 0.5), 1)
