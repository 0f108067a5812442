"""The axes of the report's charts, with round ticks, and the format of the report's numbers."""

import math
from decimal import Decimal
from typing import NamedTuple

_MAX_VALUE_INTERVALS = 5
_MAX_STEP_INTERVALS = 6
# About this many characters of labels, with gaps between them, fit under the narrowest chart.
_STEP_AXIS_CHARACTERS = 22
# Values closer together than this share of their size are drawn as a constant.
_SMALLEST_RELATIVE_RANGE = Decimal("1e-4")
# An axis may go on beyond its outermost tick by this share of the interval between ticks.
_OVERHANG = Decimal("0.3")
_SUFFIXES = {3: "k", 6: "M", 9: "G"}


class Axis(NamedTuple):
    """A linear axis. It uses decimals, so that ticks are exact and no range can overflow."""

    low: Decimal
    high: Decimal
    labels: dict[Decimal, str]
    """This maps the value of each tick to its label."""

    def position(self, value: float | Decimal) -> float:
        """Return how far along the axis a value lies, in percent."""
        return round(float(100 * (Decimal(value) - self.low) / (self.high - self.low)), 1)

    @property
    def ticks(self) -> list[tuple[float, str]]:
        """Return the position of each tick in percent, and its label."""
        return [(self.position(value), label) for value, label in self.labels.items()]


def value_axis(lowest: float, highest: float) -> Axis:
    """Return an axis that covers two finite values, with ticks at round numbers.

    If the values are equal, or nearly so, the axis also covers zero.
    """
    # Rounding keeps a value such as 1.0000000000000002 from widening the interval between ticks.
    low = Decimal(f"{lowest:.9g}")
    high = Decimal(f"{highest:.9g}")
    if high - low <= _SMALLEST_RELATIVE_RANGE * max(abs(low), abs(high)):
        low = min(low, Decimal(0))
        high = max(high, Decimal(0))
    if low == high:
        high = Decimal(1)
    interval = _round_up((high - low) / _MAX_VALUE_INTERVALS)
    # A value just beyond a tick does not get another one, which would leave a wide band empty.
    first = math.floor(low / interval + _OVERHANG)
    last = math.ceil(high / interval - _OVERHANG)
    ticks = [multiple * interval for multiple in range(first, last + 1)]
    largest = max(map(abs, ticks))
    labels = {tick: _tick_label(tick, largest) for tick in ticks}
    return Axis(min(ticks[0], low), max(ticks[-1], high), labels)


def step_axis(first: int, last: int) -> Axis:
    """Return an axis from a round step up to the `last` step, with ticks at whole steps only."""
    first = min(first, last - 1) if last else 0
    last = max(last, 1)
    interval = _round_up(max(Decimal(last - first) / _MAX_STEP_INTERVALS, Decimal(1)))
    while True:
        multiples = range(int(first // interval), int(last // interval) + 1)
        ticks = [multiple * interval for multiple in multiples]
        labels = {tick: _step_label(tick, interval) for tick in ticks}
        room = _STEP_AXIS_CHARACTERS * interval / (last - ticks[0])
        if len(ticks) <= 2 or all(len(label) < room for label in labels.values()):
            return Axis(ticks[0], Decimal(last), labels)
        interval = _round_up(interval + 1)


def format_number(value: float | None, digits: int = 3) -> str:
    """Format a metric's value with `digits` significant digits, as in 0.25, 12,345 or 1.5e-6.

    None stands for a value that was not finite.
    """
    if value is None:
        return "not finite"
    rounded = Decimal(f"{value:.{digits}g}")
    if not rounded:
        return "0"
    if 1000 <= abs(rounded) < 10**7:
        return f"{value:,.0f}"
    return _scientific(rounded) if not -3 <= rounded.adjusted() < 3 else f"{rounded:f}"


def _round_up(number: Decimal) -> Decimal:
    """Round a positive number up to 1, 2 or 5 times a power of ten."""
    power = number.adjusted()
    candidates = (Decimal(factor).scaleb(power).normalize() for factor in (1, 2, 5, 10))
    return next(candidate for candidate in candidates if candidate >= number)


def _tick_label(tick: Decimal, largest: Decimal) -> str:
    """Format a tick in the notation that suits the `largest` tick, so an axis has one notation."""
    power = largest.adjusted()
    if not tick:
        return "0"
    if -3 <= power < 4:
        return f"{tick:,f}"
    if (unit := power - power % 3) in _SUFFIXES:
        return f"{tick.scaleb(-unit).normalize():f}{_SUFFIXES[unit]}"
    return _scientific(tick)


def _step_label(step: Decimal, interval: Decimal) -> str:
    """Format a step, in thousands if all the ticks of its axis are whole thousands."""
    return f"{step / 1000:,.0f}k" if step and interval >= 1000 else f"{step:,.0f}"


def _scientific(number: Decimal) -> str:
    return f"{number.normalize():e}".replace("e+", "e")
