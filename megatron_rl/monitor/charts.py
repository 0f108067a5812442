"""The geometry of the report's charts. The template draws it."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import NamedTuple

from megatron_rl.algorithms.corrections import HISTOGRAM_BIN_WIDTH, HISTOGRAM_BINS

WIDTH, HEIGHT, MOST_POINTS = 300, 120, 300
Points = list[tuple[float, float]]


class Line(NamedTuple):
    """One metric's or one run's values in a `Curve`."""

    label: str
    colour: int
    """Its place among the lines that were asked for, so that a run keeps one colour."""
    points: Points
    """In the chart's coordinates."""
    last: float


@dataclass(frozen=True)
class Curve:
    """A chart of lines over steps, with the ranges of its two axes."""

    title: str
    lines: list[Line]
    steps: tuple[float, float]
    values: tuple[float, float]


def curve(title: str, wanted: Mapping[str, Points]) -> Curve | None:
    """From steps and values, by label. A long run's steps are averaged in equal runs."""
    series = {label: points for label, points in wanted.items() if points}
    if not series:
        return None
    thinned = {label: _thinned(points) for label, points in series.items()}
    steps = [step for points in series.values() for step, _ in points]
    values = [value for points in thinned.values() for _, value in points]
    across, up = (min(steps), max(steps)), (min(values), max(values))
    lines = []
    for label, points in thinned.items():
        drawn = [
            (_scaled(step, across, WIDTH), round(HEIGHT - _scaled(value, up, HEIGHT), 1))
            for step, value in points
        ]
        lines.append(Line(label, list(wanted).index(label), drawn, series[label][-1][1]))
    return Curve(title, lines, across, up)


@dataclass(frozen=True)
class Histogram:
    """A chart of the trainer's probabilities over the sampler's, with the masks' bounds."""

    bars: list[tuple[float, float, float, int]]
    """Left edge, height, the ratio at the centre, and the count."""
    bar_width: float
    bounds: list[tuple[float, str]]
    ticks: list[tuple[float, str]]
    total: int


def histogram(counts: Sequence[int], bounds: Mapping[str, Sequence[float]]) -> Histogram:
    """Both axes are logarithmic: nearly every token is at 1, and the tails are what matters."""
    width, reach = 2 * WIDTH, HISTOGRAM_BINS * HISTOGRAM_BIN_WIDTH / 2

    def place(ratio: float) -> float:
        return _scaled(min(max(math.log(ratio), -reach), reach), (-reach, reach), width)

    bar_width, tallest = width / HISTOGRAM_BINS, math.log1p(max(*counts, 1))
    bars = [
        (
            n * bar_width,
            HEIGHT * math.log1p(count) / tallest,
            math.exp((n + 0.5) * HISTOGRAM_BIN_WIDTH - reach),
            count,
        )
        for n, count in enumerate(counts)
        if count
    ]
    drawn = [
        (place(at), f"{name} {at:g}")
        for name, pair in bounds.items()
        for at in pair
        if 0 < at < math.inf
    ]
    ticks = [(place(ratio), f"{ratio:g}") for ratio in (0.4, 0.5, 0.67, 1, 1.5, 2, 2.5)]
    return Histogram(bars, bar_width, drawn, ticks, sum(counts))


def _thinned(points: Points) -> Points:
    size = math.ceil(len(points) / MOST_POINTS)
    runs = (points[start : start + size] for start in range(0, len(points), size))
    return [(fmean(step for step, _ in run), fmean(value for _, value in run)) for run in runs]


def _scaled(value: float, span: tuple[float, float], length: float) -> float:
    low, high = span
    return round(length * ((value - low) / (high - low) if high > low else 0.5), 1)
