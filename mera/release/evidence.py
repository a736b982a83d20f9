"""What live evidence says about a canary or a champion, by tests that stay valid however often they are looked at."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import datetime
from itertools import groupby
from statistics import fmean
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from mera.core.values import Json
from mera.workload.settings import ReleaseSettings

_SHARES = np.array([[0.95], [0.5], [0.2], [0.06]])
_WEIGHTS = np.array([[0.5], [0.25], [0.15], [0.1]])

Tapes = Sequence[tuple[float, int]] | NDArray[np.float64]
"""For each tape, in order of arrival: the sum of its values, each between -1 and 1, and their number."""


def first_above(tapes: Tapes, limit: float, alpha: float) -> int | None:
    """After how many tapes the mean was shown to be above the limit, if it ever was."""
    return _first(np.cumsum(_growth(tapes, limit, 1), axis=1), alpha)


def first_below(tapes: Tapes, limit: float, alpha: float, longest: int | None = None) -> int | None:
    """Tapes of up to `longest` calls count in full, even where the long ones fail more."""
    return _first(np.cumsum(_growth(tapes, limit, -1, longest), axis=1), alpha)


def is_below(tapes: Tapes, limit: float, alpha: float, longest: int) -> bool:
    """Like `first_below`, but on all the tapes, so that a good start can't stand for what came after it."""
    return _first(_growth(tapes, limit, -1, longest).sum(axis=1, keepdims=True), alpha) is not None


def tapes_to_prove(tapes: Tapes, limit: float, alpha: float, longest: int) -> int | None:
    """About how many more `first_below` needs, if they are like these. None if no number would do."""
    growth = _growth(tapes if len(tapes) else [(0, longest)], limit, -1, longest)
    short, pace = -np.log(alpha * _WEIGHTS[:, 0]) - growth.sum(axis=1) * bool(len(tapes)), growth.mean(axis=1)
    return max(1, math.ceil((short[pace > 0] / pace[pace > 0]).min())) if (pace > 0).any() else None


def first_drift(tapes: Tapes, limit: float, alarm_every: float) -> int | None:
    """Like `first_above`, with a fresh gambler at each tape, so that a good past can't hide a bad present.

    At or below the limit, a false alarm comes at most once in `alarm_every` tapes on average (Shiryaev-Roberts).
    """
    growth = _growth(tapes, limit, 1)
    wealth = np.cumsum(growth, axis=1)
    return _first(wealth + np.logaddexp.accumulate(growth - wealth, axis=1), 1 / alarm_every)


def _growth(tapes: Tapes, limit: float, side: int, longest: int | None = None) -> NDArray[np.float64]:
    """One bet a tape, since its calls may all fail as one. A longer tape stakes more, up to the usual length."""
    sums, counts = np.asarray(tapes, dtype=float).reshape(-1, 2).T
    usual = longest or np.ceil((counts**2).sum() / max(counts.sum(), 1))
    excess = (sums / counts - limit) * np.minimum(counts / max(usual, 1), 1)
    growth: NDArray[np.float64] = np.log1p(_SHARES * side * excess / (1 + side * limit))
    return growth


def _first(log_wealth: NDArray[np.float64], alpha: float) -> int | None:
    reached = np.flatnonzero((_WEIGHTS * np.exp(np.minimum(log_wealth, 100))).sum(axis=0) >= 1 / alpha)
    return int(reached[0]) + 1 if reached.size else None


# A healthy canary's chance of being rolled back is at most their sum, 5%.
AUDIT_ALPHA, _OTHER_ALPHA = 0.04, 0.002
PROMOTION_ALPHA = 0.05
DRIFT_ALARM_EVERY = 100_000
_TROUBLE_RATE, _MORE_FALLBACKS, _MOST_MARGIN = 0.05, 0.2, 0.9
HANDOVER_REFUSED, REFUSED = "the teacher refused the hand-over", "the teacher refused a call"
"""Reasons in the `audits` table: for a call that followed a state's answer, and for any other."""
CONTROL = 0
"""The version in such a row, where the tape was drawn to go wholly to the teacher."""
_REFUSALS = "The teacher refuses clearly more calls after its answers than in the teacher's own conversations."


class TapeRefusals(NamedTuple):
    is_ours: bool
    """Drawn to the version that is judged. If not, to the teacher."""
    has_any: bool
    has_handover: bool


def refusal_bets(tapes: Sequence[TapeRefusals], *, draws_controls: bool) -> Tapes:
    """Each run of our tapes against the run of the teacher's beside it: the share with a refusal, less theirs.

    Sides are drawn at random, so what the teacher refuses anyway cancels, even if it starts all at once. Where no more
    tapes are drawn to the teacher, the latest count by their hand-overs, less a high estimate of the earlier rate.
    """
    runs = [list(run) for _, run in groupby(tapes, lambda tape: tape.is_ours)]
    alone = runs.pop() if runs and runs[-1][0].is_ours and not draws_controls else []
    signed = [fmean(tape.has_any for tape in run) * (1 if run[0].is_ours else -1) for run in runs]
    controls = [tape.has_any for tape in tapes if not tape.is_ours]
    usual = min((sum(controls) + 3 * math.sqrt(sum(controls))) / max(len(controls), 1), 1)
    paired = [one + other for one, other in zip(signed[::2], signed[1::2], strict=False)]
    return [(value, 1) for value in (*paired, *(tape.has_handover - usual for tape in alone))]


@dataclass(frozen=True)
class Evidence:
    margin: float
    """The gate's, over all calls."""
    student_share: float
    fallback_rate: float
    """As its report had it."""
    audits: Tapes = ()
    """1 where the student disagreed with the teacher, less 1 where the teacher disagreed with itself."""
    errors: Tapes = ()
    slow: Tapes = ()
    fallbacks: Tapes = ()
    feedback: Tapes = ()
    """1 for a bad tape of the canary's, less 1 for a bad one of the others that is paired with it."""
    refusals: Tapes = ()
    """From `refusal_bets`."""
    step_audits: int = 0
    step_minutes: float = 0
    last_audit: datetime | None = None
    figures: Json = field(default_factory=dict)
    excused: float = 0
    """The share of calls on which labels showed, at its gate, that differing from the teacher lost nothing."""

    @property
    def audit_margin(self) -> float:
        """Only the student's answers are audited, and the whole margin may be spent on them."""
        return min((self.margin + self.excused) / max(self.student_share, 1e-9), _MOST_MARGIN)

    @property
    def audit_count(self) -> int:
        return int(sum(count for _, count in self.audits))

    @property
    def audit_loss(self) -> float:
        return sum(total for total, _ in self.audits) / max(self.audit_count, 1)

    def summary(self) -> Json:
        return {"audits": self.audit_count, "loss": self.audit_loss, "allowed": self.audit_margin, **self.figures}


@dataclass(frozen=True)
class Ruling:
    action: Literal["hold", "admit", "step", "promote", "rollback"]
    reason: str
    share: float = 0
    is_proven: bool = False
    """For a canary that is held only because its promotion is a person's."""


def judge_canary(evidence: Evidence, share: float, settings: ReleaseSettings) -> Ruling:
    if trouble := trouble_in(evidence):
        return Ruling("rollback", trouble)
    needed = settings.step_audits if share else settings.shadow_audits
    if evidence.step_audits < needed:
        return Ruling("hold", f"It has {evidence.step_audits} of the {needed} audits that this step needs.")
    if share and evidence.step_minutes < settings.step_minutes:
        return Ruling(
            "hold", f"It has had {evidence.step_minutes:.0f} of {settings.step_minutes:g} minutes at this step."
        )
    if evidence.audit_loss > evidence.audit_margin:
        return Ruling("hold", f"{_audits_text(evidence)} That is too close to call.")
    if len(evidence.refusals) and fmean(value for value, _ in evidence.refusals) > evidence.margin:
        return Ruling("hold", "The teacher has refused more calls after its answers. That is too close to call.")
    if larger := [step for step in settings.steps if step > share]:
        return Ruling("step", _audits_text(evidence), larger[0])
    if first_below(evidence.audits, evidence.audit_margin, PROMOTION_ALPHA) is None:
        return Ruling("hold", f"{_audits_text(evidence)} More are needed to prove it.")
    proven = "That is as its gate saw it." if evidence.excused else "That proves the margin."
    return Ruling("promote", f"{_audits_text(evidence)} {proven}")


def judge_champion(evidence: Evidence) -> Ruling:
    """Its other troubles only send calls to the teacher, and `mera status` warns of that."""
    if first_drift(evidence.audits, evidence.audit_margin, DRIFT_ALARM_EVERY):
        return Ruling("rollback", f"Its latest audits lose clearly more than the {evidence.audit_margin:.1%} allowed.")
    if first_drift(evidence.refusals, evidence.margin, DRIFT_ALARM_EVERY):
        return Ruling("rollback", _REFUSALS)
    return Ruling("hold", _audits_text(evidence))


def trouble_in(evidence: Evidence) -> str | None:
    if first_above(evidence.audits, evidence.audit_margin, AUDIT_ALPHA):
        return f"{_audits_text(evidence)} It is clearly outside the margin."
    fallbacks = min(evidence.fallback_rate + _MORE_FALLBACKS, 1)
    tests = {
        f"It fails or times out on clearly over {_TROUBLE_RATE:.0%} of its tries.": (evidence.errors, _TROUBLE_RATE),
        f"It is slow on clearly over {_TROUBLE_RATE:.0%} of its tries.": (evidence.slow, _TROUBLE_RATE),
        f"It falls back on clearly over {fallbacks:.0%} of calls.": (evidence.fallbacks, fallbacks),
        "Its conversations get clearly more bad feedback than the others.": (evidence.feedback, evidence.margin),
        _REFUSALS: (evidence.refusals, evidence.margin),
    }
    return next((text for text, (tapes, limit) in tests.items() if first_above(tapes, limit, _OTHER_ALPHA)), None)


def _audits_text(evidence: Evidence) -> str:
    if not evidence.audit_count:
        return "It has no audits yet."
    loss, allowed = evidence.audit_loss, evidence.audit_margin
    verb, why = ("differs on", ", given the labels at its gate") if evidence.excused else ("loses", "")
    return (
        f"In {evidence.audit_count:,} audits it {verb} {loss:.1%} of its answers, where {allowed:.1%} is allowed{why}."
    )
