"""Ridge regression on one block of columns. Scales are folded into the weights, so serving needs none."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.sparse.linalg import LinearOperator, lsqr

Floats = NDArray[np.float64]
Solver = Callable[[float], tuple[float, Floats]]
"""From a penalty to a bias and weights. The block is scaled to a total variance of 1, so penalties are comparable."""

_TINY = 1e-9
_LEAST_COUNT_VARIANCE = 0.01


def for_words(matrix: Any, targets: Floats, weights: Floats) -> Solver:
    """A sparse matrix, scaled by inverse document frequency."""
    share, root, width = weights / weights.sum(), np.sqrt(weights), matrix.shape[1]
    seen = np.bincount(matrix.indices, minlength=width)
    columns = np.flatnonzero(seen >= 2)  # A word of one call predicts nothing, and most words are such.
    matrix = matrix[:, columns]
    transposed, means, mean = matrix.T, share @ matrix, share @ targets
    rarity = 1 + np.log(len(share) / seen[columns])
    scales = rarity / np.sqrt(max(_TINY, (share @ matrix.power(2) - means**2) @ rarity**2))
    # Centring by an operator keeps the matrix sparse.
    centred = LinearOperator(
        matrix.shape,
        matvec=lambda w: root * (matrix @ (scales * w) - means @ (scales * w)),
        rmatvec=lambda r: scales * (transposed @ (root * r) - means * (root @ r)),
        dtype=float,
    )

    def solve(penalty: float) -> tuple[float, Floats]:
        solved = np.zeros(width)
        solved[columns] = scales * lsqr(centred, root * (targets - mean), penalty**0.5, atol=1e-4, btol=1e-4)[0]
        return float(mean - means @ solved[columns]), solved

    return solve


def for_counts(matrix: Floats, targets: Floats, weights: Floats) -> Solver:
    """Standardised, since the columns have no common unit."""
    scales = np.maximum(matrix.var(0), _LEAST_COUNT_VARIANCE) ** -0.5
    scaled = for_vectors(matrix * scales, targets, weights)

    def solve(penalty: float) -> tuple[float, Floats]:
        bias, solved = scaled(penalty)
        return bias, solved * scales

    return solve


def for_vectors(matrix: Floats, targets: Floats, weights: Floats) -> Solver:
    share = weights / weights.sum()
    means, mean = share @ matrix, share @ targets
    centred = (matrix - means) * np.sqrt(weights)[:, None]
    gram, moments = centred.T @ centred, centred.T @ (np.sqrt(weights) * (targets - mean))
    variance = max(_TINY, np.trace(gram) / weights.sum())

    def solve(penalty: float) -> tuple[float, Floats]:
        solved = np.linalg.solve(gram + penalty * variance * np.eye(len(gram)), moments)
        return float(mean - means @ solved), solved

    return solve
