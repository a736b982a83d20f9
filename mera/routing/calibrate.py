"""Fit the router on the student's graded outcomes, and list operating points from safest to cheapest."""

import zlib
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from sklearn.feature_extraction import DictVectorizer
from sklearn.linear_model import LogisticRegression

from mera.core.stored import Record
from mera.routing.router import OperatingPoint, Router

POINTS = 100
_FOLDS = 5
_ROUTER_CUTS = (0.0, 0.05, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8)


@dataclass(frozen=True)
class Trial:
    """The student's attempt at one slice of the calibrate split."""

    tape_id: str
    features: dict[str, float]
    confidence: float | None
    """None where the answer was dropped whatever its confidence, as by a check."""
    right: bool


class Routing(Record, frozen=True):
    router: Router = Router()
    points: tuple[OperatingPoint, ...] = ()
    """Safest first. Each serves all that the one before it does, so risk only grows along the list."""


def fit_routing(trials: Sequence[Trial], tolerated_errors: float, attempt_cost: float) -> Routing:
    """`tolerated_errors` is a share of the trials; `attempt_cost` is a share of a teacher's call."""
    if not any(trial.confidence is not None for trial in trials):
        return Routing()
    scores = _held_out_scores(trials)

    def ranked(cut: float) -> list[tuple[float, bool]]:
        tried = (trial for trial, score in zip(trials, scores, strict=True) if score >= cut)
        return sorted(((t.confidence, t.right) for t in tried if t.confidence is not None), reverse=True)

    def cost(cut: float) -> float:
        errors = np.cumsum([not right for _, right in ranked(cut)])
        served = int((errors <= tolerated_errors * len(trials)).sum())
        return attempt_cost * sum(score >= cut for score in scores) - served

    cut = min((cut for cut in _ROUTER_CUTS if ranked(cut)), key=cost)
    confidences = [confidence for confidence, _ in ranked(cut)]
    steps = {confidences[(len(confidences) * i - 1) // POINTS] for i in range(1, POINTS + 1)}
    points = (OperatingPoint(min_router_score=cut, min_confidence=c) for c in sorted(steps, reverse=True))
    return Routing(router=_fit(trials), points=tuple(points))


def _held_out_scores(trials: Sequence[Trial]) -> list[float]:
    """Each trial's score from a router that never saw its tape."""
    folds = [zlib.crc32(trial.tape_id.encode()) % _FOLDS for trial in trials]
    routers = [_fit([t for t, fold in zip(trials, folds, strict=True) if fold != k]) for k in range(_FOLDS)]
    return [routers[fold].score(trial.features) for trial, fold in zip(trials, folds, strict=True)]


def _fit(trials: Sequence[Trial]) -> Router:
    labels = [trial.right for trial in trials]
    if len(set(labels)) < 2:
        return Router(bias=float(np.log((sum(labels) + 1) / (len(labels) - sum(labels) + 1))))
    vectorizer = DictVectorizer()
    matrix = vectorizer.fit_transform([trial.features for trial in trials])
    model = LogisticRegression(C=3, max_iter=1000).fit(matrix, labels)
    weights = zip(vectorizer.feature_names_, model.coef_[0].round(4).tolist(), strict=True)
    return Router(bias=float(model.intercept_[0]), weights=dict(weights))
