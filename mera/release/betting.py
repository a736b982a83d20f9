"""Tests of a mean that stay valid however often they are looked at.

A gambler bets a fixed share of their wealth on each value being above (or below) the limit. If it is not so on average,
wealth can't be expected to grow, and by Ville's inequality it ever reaches 1 / alpha with chance at most alpha. Wealth
is spread over several shares, so that both a large and a small departure are found soon.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

_SHARES = np.array([[0.95], [0.5], [0.2], [0.06]])
_WEIGHTS = np.array([[0.5], [0.25], [0.15], [0.1]])

Tapes = Sequence[tuple[float, int]] | NDArray[np.float64]
"""For each tape, in order of arrival: the sum of its values, each between -1 and 1, and their number."""


def first_above(tapes: Tapes, limit: float, alpha: float) -> int | None:
    """After how many tapes the mean was shown to be above the limit, if it ever was."""
    return _first(np.cumsum(_growth(tapes, limit, 1), axis=1), alpha)


def first_below(tapes: Tapes, limit: float, alpha: float) -> int | None:
    return _first(np.cumsum(_growth(tapes, limit, -1), axis=1), alpha)


def first_drift(tapes: Tapes, limit: float, alarm_every: float) -> int | None:
    """Like `first_above`, with a fresh gambler at each tape, so that a good past can't hide a bad present.

    At or below the limit, a false alarm comes at most once in `alarm_every` tapes on average (Shiryaev-Roberts).
    """
    growth = _growth(tapes, limit, 1)
    wealth = np.cumsum(growth, axis=1)
    return _first(wealth + np.logaddexp.accumulate(growth - wealth, axis=1), 1 / alarm_every)


def _growth(tapes: Tapes, limit: float, side: int) -> NDArray[np.float64]:
    """One bet a tape, since its calls may all fail as one. A longer tape stakes more, up to the usual length."""
    sums, counts = np.asarray(tapes, dtype=float).reshape(-1, 2).T
    usual = np.ceil((counts**2).sum() / max(counts.sum(), 1))
    excess = (sums / counts - limit) * np.minimum(counts / max(usual, 1), 1)
    growth: NDArray[np.float64] = np.log1p(_SHARES * side * excess / (1 + side * limit))
    return growth


def _first(log_wealth: NDArray[np.float64], alpha: float) -> int | None:
    reached = np.flatnonzero((_WEIGHTS * np.exp(np.minimum(log_wealth, 100))).sum(axis=0) >= 1 / alpha)
    return int(reached[0]) + 1 if reached.size else None
