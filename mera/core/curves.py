"""A figure over the steps of training."""

import math
from collections.abc import Sequence

Curve = tuple[tuple[int, float], ...]
"""Each point is a step and its value."""
_MOST_POINTS = 100


def thinned(points: Sequence[tuple[int, float]]) -> Curve:
    """Evenly spaced, with the first and the last, and few enough for a report, which holds only finite numbers."""
    points = [point for point in points if math.isfinite(point[1])]
    if len(points) <= _MOST_POINTS:
        return tuple(points)
    return tuple(points[n * (len(points) - 1) // (_MOST_POINTS - 1)] for n in range(_MOST_POINTS))
