"""How the candidate routers fared, for the report."""

from typing import Literal

from mera.core.stored import Record

RouterKind = Literal["student_first", "lexical", "embedding", "embedding_and_lexical"]


class RouterCandidate(Record, frozen=True):
    kind: RouterKind
    cost: float
    """Of the cascade, cross-validated, as a share of always asking the teacher."""
    auc: float | None = None
    """Of its scores for whether the student is right. None with no router, or with only one outcome."""
    saving_low: float | None = None
    """The lower confidence limit of its saving over the one that was to be kept before it."""


class RouterComparison(Record, frozen=True):
    candidates: tuple[RouterCandidate, ...]
    """Simplest first."""
    kept: RouterKind
