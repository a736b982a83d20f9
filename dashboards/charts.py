"""Where things go in a chart. Places are percentages, so that a chart fits any width and its text keeps its size."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

_TICKS = 6
_NEAR_ACROSS, _NEAR_DOWN = 7, 7


@dataclass(frozen=True)
class Axis:
    ticks: list[float]

    def across(self, value: float) -> float:
        low, high = self.ticks[0], self.ticks[-1]
        return round(100 * (min(max(value, low), high) - low) / (high - low), 2)

    def down(self, value: float) -> float:
        return round(100 - self.across(value), 2)


def axis(values: Iterable[float], least_step: float) -> Axis:
    """Round ticks that span the values. Where all are the same, that is the top, unless it is 0."""
    listed = list(values)
    low, high = min(listed), max(listed)
    rough = max((high - low) / _TICKS, least_step)
    power = 10 ** math.floor(math.log10(rough))
    step = next(power * n for n in (1, 2, 5, 10) if power * n >= rough * (1 - 1e-9))
    first, last = math.floor(low / step + 1e-9), math.ceil(high / step - 1e-9)
    if first == last:
        first, last = (first - 1, last) if first else (0, 1)
    return Axis([n * step for n in range(first, last + 1)])


def clustered(places: Sequence[tuple[float, float]]) -> list[tuple[float, float, list[int]]]:
    """Points that are too near for a label each share one. Gives its place, and their numbers from 1."""
    groups: list[tuple[float, float, list[int]]] = []
    for number, (x, y) in enumerate(places, 1):
        near = (numbers for a, b, numbers in groups if abs(a - x) < _NEAR_ACROSS and abs(b - y) < _NEAR_DOWN)
        if (numbers := next(near, None)) is None:
            groups.append((x, y, [number]))
        else:
            numbers.append(number)
    return groups
