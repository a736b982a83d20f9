"""Fit a router by ridge regression.

The paper fits a logistic regression to a label. Ridge takes any target, such as the gain of one model over another.
"""

import zlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from scipy import sparse
from scipy.sparse.linalg import LinearOperator, lsqr
from sklearn.feature_extraction import DictVectorizer

from mera.models.student import BaseModelRef
from mera.routing.router import Router
from mera.routing.shape import PREFIX

Floats = NDArray[np.float64]
Mask = NDArray[np.bool_]

_PENALTIES = (81.0, 27.0, 9.0, 3.0, 1.0)
_SHAPE_PENALTY = 200.0
"""On standardised counts. It expects each to move the target by about 0.03."""
_LEAST_VARIANCE = 0.01
_INNER_FOLDS = 3
_SLOPE = 4.0
"""Makes a score near 0.5 equal to the predicted target."""


@dataclass(frozen=True)
class Examples:
    """One row per call. The columns are the named features, then the embedding."""

    matrix: Any
    names: list[str]
    shape_columns: list[int]
    embedder: BaseModelRef | None
    targets: Floats
    """From 0, where the teacher should be asked, to 1."""
    weights: Floats
    tapes: NDArray[np.str_]

    @classmethod
    def of(cls, features: Sequence[dict[str, float]], targets: Floats, weights: Floats, tapes: Sequence[str]) -> Self:
        vectorizer = DictVectorizer()
        matrix = sparse.csr_array(vectorizer.fit_transform(features))
        names = vectorizer.feature_names_
        shape = [column for column, name in enumerate(names) if name.startswith(PREFIX)]
        return cls(matrix, names, shape, None, targets, weights / weights.mean(), np.array(tapes))

    def with_embedding(self, embedder: BaseModelRef, vectors: Sequence[NDArray[np.float32]]) -> Self:
        matrix = sparse.hstack([self.matrix, sparse.csr_array(np.array(vectors))], format="csr")
        return replace(self, matrix=matrix, embedder=embedder)

    def without_features(self) -> Self:
        return replace(self, matrix=self.matrix[:, len(self.names) :], names=[], shape_columns=[])

    def __getitem__(self, rows: Mask) -> Self:
        return replace(
            self,
            matrix=self.matrix[rows],
            targets=self.targets[rows],
            weights=self.weights[rows],
            tapes=self.tapes[rows],
        )

    def folds(self, count: int) -> list[Mask]:
        """Each fold's rows. Calls in one tape are alike, so a tape is never split."""
        tapes = sorted(set(self.tapes.tolist()), key=lambda tape: (zlib.crc32(tape.encode()), tape))
        rank = {tape: index for index, tape in enumerate(tapes)}
        fold = np.array([rank[tape] % count for tape in self.tapes.tolist()])
        return [fold == k for k in range(min(count, len(tapes)))]


def fit_router(examples: Examples) -> Router:
    bias, weights = _fit(examples)
    rounded, named = (_SLOPE * weights).round(5).tolist(), len(examples.names)
    return Router(
        bias=_SLOPE * (bias - 0.5),
        weights={name: weight for name, weight in zip(examples.names, rounded[:named], strict=True) if weight},
        embedder=examples.embedder,
        embedding_weights=tuple(rounded[named:]),
    )


def held_out_scores(examples: Examples, folds: Sequence[Mask]) -> Floats:
    """Each row's score from a router that never saw its fold."""
    predicted = np.zeros(len(examples.targets))
    for fold in folds:
        bias, weights = _fit(examples[~fold])
        predicted[fold] = bias + examples.matrix[fold] @ weights
    return score_of(predicted)


def score_of(predicted: Floats) -> Floats:
    """What `Router.score` gives for these predicted targets."""
    return (1 + np.tanh(_SLOPE * (predicted - 0.5) / 2)) / 2


def _fit(examples: Examples) -> tuple[float, Floats]:
    """The penalty is eased for as long as that lowers the error on inner folds."""
    inner = [(_Ridge(examples[~fold]), examples[fold]) for fold in examples.folds(_INNER_FOLDS)]
    best, least = _PENALTIES[0], np.inf
    for penalty in _PENALTIES:
        error = sum(_squared_error(held, *ridge.solve(penalty)) for ridge, held in inner)
        if error >= least:
            break
        best, least = penalty, error
    return _Ridge(examples).solve(best)


def _squared_error(examples: Examples, bias: float, weights: Floats) -> float:
    return float(examples.weights @ (bias + examples.matrix @ weights - examples.targets) ** 2)


class _Ridge:
    """Columns are scaled for the fit, and the scales are folded into the weights, so serving needs none."""

    def __init__(self, examples: Examples) -> None:
        matrix, share = examples.matrix, examples.weights / examples.weights.sum()
        self._examples, self._width = examples, matrix.shape[1]
        seen = np.bincount(matrix.indices, minlength=self._width)
        self._columns = np.flatnonzero(seen >= 2)  # A word of one call predicts nothing, and is most of the words.
        self._matrix = matrix[:, self._columns]
        self._means = share @ self._matrix
        variances = share @ self._matrix.power(2) - self._means**2
        self._shape = np.isin(self._columns, examples.shape_columns)
        words = (self._columns < len(examples.names)) & ~self._shape
        self._scales = np.ones(len(self._columns))
        # Inverse document frequency, at the size that gives the words as much say as the embedding.
        rarity = 1 + np.log(len(share) / seen[self._columns[words]])
        self._scales[words] = rarity / np.sqrt(max(1e-9, variances[words] @ rarity**2))
        self._scales[self._shape] = np.maximum(variances[self._shape], _LEAST_VARIANCE) ** -0.5

    def solve(self, penalty: float) -> tuple[float, Floats]:
        targets, root = self._examples.targets, np.sqrt(self._examples.weights)
        scales = self._scales / np.sqrt(np.where(self._shape, _SHAPE_PENALTY, penalty))
        matrix, transposed, means = self._matrix, self._matrix.T, self._means
        # Centring by an operator keeps the matrix sparse.
        centred = LinearOperator(
            matrix.shape,
            matvec=lambda w: root * (matrix @ (scales * w) - means @ (scales * w)),
            rmatvec=lambda r: scales * (transposed @ (root * r) - means * (root @ r)),
            dtype=float,
        )
        mean = np.average(targets, weights=self._examples.weights)
        solved = scales * lsqr(centred, root * (targets - mean), damp=1, atol=1e-4, btol=1e-4)[0]
        weights = np.zeros(self._width)
        weights[self._columns] = solved
        return float(mean - means @ solved), weights
