"""The gate's decision: a pure function of replayed outcomes."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Literal

from pydantic import Field

from mera.core.stored import Record
from mera.gate.alpha_spending import CURVE_POINTS, Level
from mera.gate.bounds import Drop
from mera.gate.cost import cost_ratio, has_price
from mera.gate.pricing import Pricing
from mera.gate.replay import Outcome, tier_shares
from mera.lake.splits import LEAST_SHARE, MOST_SHARE
from mera.runtime.attempts import FAILED, OperatingPoint
from mera.tiers.protocol import EXPERIENCES

Ruling = Literal["admitted", "rejected", "insufficient_evidence"]


class GateSettings(Record, frozen=True):
    max_quality_drop: float = Field(0.02, gt=0, le=1, description="The margin, against always asking the teacher.")
    confidence: float = Field(0.95, gt=0.5, lt=1, description="That an admitted state holds the margin.")
    min_saving: float = Field(0.05, ge=0, lt=1, description="A share of the champion's cost, or the teacher's.")
    share: float | None = Field(
        None,
        ge=LEAST_SHARE,
        le=MOST_SHARE,
        description="The share of new conversations that go to the gate split. Unset: sized to the lake.",
    )
    max_slices: int = Field(2000, ge=1, description="The most recent calls in the gate split to judge on.")
    report_slices: int = Field(1500, ge=1, description="The most recent calls in the report split to score.")
    arm_slices: int = Field(100, ge=0, description="Of those, for the four arms. Each is answered up to 3 more times.")

    @property
    def budget(self) -> float:
        return 1 - self.confidence

    def is_saving(self, cost: float, baseline: float) -> bool:
        return cost < baseline and cost <= baseline * (1 - self.min_saving)

    @property
    def margin_text(self) -> str:
        return f"{self.max_quality_drop * 100:g}-point margin"


class PointTest(Record, frozen=True):
    point: OperatingPoint
    student_share: float
    drop: float
    drop_limit: float
    """The upper confidence limit."""
    cost_ratio: float
    regressed: tuple[str, ...]
    passed: bool
    no_model_share: float = 0.0
    tiers: dict[str, float] = {}  # noqa: RUF012
    """The share of calls that each answered."""
    excused: float = 0.0
    """How much more of the calls it may differ from the teacher on than it loses, as far as labels showed."""

    @property
    def served_share(self) -> float:
        return self.student_share + self.no_model_share


class ProvenPoint(Record, frozen=True):
    """A point of the curve. All of a curve's hold at once, so a person may choose among them after seeing it."""

    margin: float
    served_share: float
    cost_ratio: float
    test: PointTest


class Decision(Record, frozen=True):
    verdict: Ruling
    reason: str
    chosen: PointTest | None = None
    more_slices: int | None = None
    """With `insufficient_evidence`: further slices in the gate split that would settle it at these rates."""
    more_conversations: int | None = None
    """How many to ingest, to get those."""
    baseline_cost_ratio: float = 1.0
    tests: tuple[PointTest, ...] = ()
    """Those that count: the points in order, up to the first that failed."""
    proven_margin: float | None = None
    """The chosen point's if it was admitted, and otherwise the least at which a point saves enough."""
    curve: tuple[ProvenPoint, ...] = ()
    """The points that save enough, each cheaper than the one before and at a wider margin."""


def drop_of(outcomes: Sequence[Outcome]) -> Drop:
    return Drop.of((o.tape_id, o.teacher_right - o.right, o.weight) for o in outcomes)


def baseline_cost(champion: Sequence[Outcome] | None, settings: GateSettings, prices: Pricing) -> float:
    """The champion keeps its place unless it is seen to miss the margin. Mere doubt would lower the bar."""
    champion = [outcome for outcome in champion or () if not outcome.is_unasked]
    if champion and not all(has_price(o, prices) for o in champion if o.reason == FAILED):
        return 1.0  # Its student finished no call, and so has no speed.
    if champion and not all(o.reason == FAILED for o in champion if o.models_run):
        # A passing fault must not make it look dearer than it is, so the calls that met one count as its own.
        champion = [_as_if_served(o) if o.reason == FAILED else o for o in champion]
    holds = champion and drop_of(champion).observed <= settings.max_quality_drop
    return min(1.0, cost_ratio(champion, prices)) if champion and holds else 1.0


def _as_if_served(outcome: Outcome) -> Outcome:
    *earlier, failed = outcome.attempts
    return replace(outcome, attempts=(*earlier, replace(failed, reason="", right=outcome.teacher_right)))


@dataclass(frozen=True)
class _Measured:
    """One point on the gate's slices."""

    point: OperatingPoint
    drop: Drop
    cost_ratio: float
    tiers: dict[str, float]
    least_drops: dict[str, float]
    """By signature, the lower limit on its own drop."""
    excused: float

    @classmethod
    def of(cls, explored: Sequence[Outcome], point: OperatingPoint, budget: float, prices: Pricing) -> "_Measured":
        drop = drop_of(outcomes := [outcome.at(point) for outcome in explored])
        groups: dict[str, list[Outcome]] = defaultdict(list)
        for outcome in outcomes:
            groups[outcome.signature].append(outcome)
        served = {id: group for id, group in sorted(groups.items()) if any(outcome.served for outcome in group)}
        # This test can only refuse, so it needs no share of the budget and does not weaken with each look.
        least = {id: (drop_of(g) if len(groups) > 1 else drop).lower(budget / len(served)) for id, g in served.items()}
        return cls(
            point, drop, cost_ratio(outcomes, prices), tier_shares(outcomes), least, _excused(outcomes, drop, budget)
        )

    def margin(self, alpha: float) -> float:
        """The least at which it passes."""
        return max([self.drop.upper(alpha), *self.least_drops.values()])

    def test(self, alpha: float, margin: float) -> PointTest:
        return PointTest(
            point=self.point,
            tiers=self.tiers,
            student_share=sum(part for tier, part in self.tiers.items() if tier != EXPERIENCES),
            no_model_share=self.tiers.get(EXPERIENCES, 0.0),
            drop=self.drop.observed,
            drop_limit=self.drop.upper(alpha),
            cost_ratio=self.cost_ratio,
            regressed=tuple(id for id, least in self.least_drops.items() if least > margin),
            passed=self.margin(alpha) <= margin,
            excused=self.excused,
        )


def _excused(outcomes: Sequence[Outcome], drop: Drop, budget: float) -> float:
    """Audits have no labels, so they allow for this. It errs high, or a healthy state would be rolled back."""
    if not any(outcome.is_labelled for outcome in outcomes):
        return 0.0
    differing = Drop.of((o.tape_id, o.disagrees, o.weight) for o in outcomes)
    excused = differing.observed - max(drop.observed, 0)
    return excused * differing.upper(budget / 2) / differing.observed if excused > 1e-9 else 0.0


def decide(
    outcomes: Sequence[Outcome],
    points: Sequence[OperatingPoint],
    baseline: float,
    level: Level,
    settings: GateSettings,
    prices: Pricing,
) -> Decision:
    """`outcomes` are from exploring `points`. `baseline` is the cost to beat, on the same slices.

    Testing in a fixed order and stopping at the first failure needs no correction for the number of points. The same
    error covers the limit at the point that failed (Hsu and Berger, 1999), but no limit after it. So the rest of the
    curve has a level of its own.
    """
    margin, alpha, everywhere = (
        settings.max_quality_drop,
        level.alpha(settings.budget),
        level.curve_alpha(settings.budget),
    )
    places = range(len(points))

    @cache
    def at(place: int) -> _Measured:
        return _Measured.of(outcomes, points[place], settings.budget, prices)

    def proven(place: int, least: float, tested_at: float) -> ProvenPoint:
        test = at(place).test(tested_at, margin)
        return ProvenPoint(margin=max(least, 0), served_share=test.served_share, cost_ratio=test.cost_ratio, test=test)

    first = next((place for place in places if settings.is_saving(at(place).cost_ratio, baseline)), None)
    spread = [] if first is None else spread_out(first, len(points) - 1)
    found = [proven(place, at(place).margin(everywhere), everywhere) for place in spread]
    # A log that is too small for the margin is tested at the least that its size allows. No outcome has a say in that.
    flawless = Drop.of((o.tape_id, 0, o.weight) for o in outcomes).upper(level.deciding_alpha(settings.budget))
    tests, best, least = [one.test for one in found], None, flawless
    if level.is_blind:
        aim = max(margin, flawless)
        held = next((place for place in places if at(place).margin(alpha) > aim), len(points))
        tests = [at(place).test(alpha, margin) for place in places[: held + 1]]
        if held:
            # Mostly the last. But where a tier is first turned on, its attempts may cost more than its answers save.
            cheapest = min(reversed(range(held)), key=lambda place: at(place).cost_ratio)
            least = aim if held < len(points) else max(at(place).margin(alpha) for place in places)
            found.append(best := proven(cheapest, least, alpha))
        if first is not None and first >= held:
            found.append(proven(first, max(at(place).margin(alpha) for place in range(first + 1)), alpha))
    curve = _frontier([one for one in found if settings.is_saving(one.cost_ratio, baseline)])
    saving = f"{settings.min_saving * 100:g}% over {_rival(baseline)}"
    refusal = Decision(
        verdict="rejected",
        reason=f"No operating point saves {saving}.",
        chosen=best.test if best else None,
        baseline_cost_ratio=baseline,
        tests=tuple(tests),
        proven_margin=curve[0].margin if curve else max(least, 0),
        curve=curve,
    )
    if first is None:
        return refusal
    needed = [at(place) for place in range(first + 1)]
    return at_margin(refusal, settings) or _not_admitted(refusal, needed, len(outcomes), level, settings)


def spread_out(first: int, last: int) -> list[int]:
    return sorted({first + round((last - first) * step / (CURVE_POINTS - 1)) for step in range(CURVE_POINTS)})


def _frontier(points: Sequence[ProvenPoint]) -> tuple[ProvenPoint, ...]:
    kept: list[ProvenPoint] = []
    for one in sorted(points, key=lambda one: (one.margin, one.cost_ratio)):
        if not kept or one.cost_ratio < kept[-1].cost_ratio:
            kept.append(one)
    return tuple(kept)


def at_margin(decision: Decision, settings: GateSettings) -> Decision | None:
    """The admission of the cheapest point of its curve that holds the margin in `settings`, if any does."""
    if not (within := [one for one in decision.curve if one.margin <= settings.max_quality_drop]):
        return None
    test = (best := within[-1]).test.model_copy(update={"passed": True, "regressed": ()})
    tests = {one.point.model_dump_json(): one for one in (*decision.tests, test)}
    admitted = {"verdict": "admitted", "chosen": test, "proven_margin": best.margin, "tests": tuple(tests.values())}
    admitted |= {"more_slices": None, "more_conversations": None}
    reason = admission(test, best.margin, decision.baseline_cost_ratio, settings)
    return decision.model_copy(update=admitted | {"reason": reason})


def _not_admitted(
    refusal: Decision, needed: Sequence[_Measured], slices: int, level: Level, settings: GateSettings
) -> Decision:
    """`needed` are the points up to the first that saves enough."""
    nearest, margin = refusal.curve[0], settings.max_quality_drop
    saving = f"To save {settings.min_saving * 100:g}% over {_rival(refusal.baseline_cost_ratio)}"
    proves = f"This log proves {points_text(nearest.margin)} points"
    regressed = next(filter(None, (one.test(settings.budget, margin).regressed for one in needed)), ())
    if regressed:
        reason = f"{saving}, it would clearly regress on the signature {', '.join(regressed)}. {proves}."
        return refusal.model_copy(update={"reason": reason})
    needs = [slices_short(one.drop, level, settings, is_spent=True) for one in needed]
    if None in needs:
        worst = max(one.drop.observed for one in needed)
        reason = f"{saving}, it loses {worst * 100:.1f} points, which is outside the {settings.margin_text}. {proves}."
        return refusal.model_copy(update={"reason": reason})
    baseline = refusal.baseline_cost_ratio
    less = f"{1 - nearest.cost_ratio / baseline:.0%} less cost than {_rival(baseline)}"
    doubt = f"{slices:,} calls can't prove the {settings.margin_text}"
    reason = f"It loses {nearest.test.drop * 100:.1f} points at {less}, but {doubt}. {proves}."
    more = max(1, *(need or 0 for need in needs))
    return refusal.model_copy(
        update={"verdict": "insufficient_evidence", "reason": reason, "chosen": nearest.test, "more_slices": more}
    )


def points_text(margin: float) -> str:
    """Rounded up, so that the figure is proven as it is written."""
    return f"{math.ceil(round(margin * 1000, 6)) / 10:g}"


def admission(test: PointTest, proven: float, baseline: float, settings: GateSettings) -> str:
    return (
        f"With {settings.confidence:.0%} confidence, quality is at most {points_text(proven)} points below the "
        f"teacher's, which holds the {settings.margin_text}, at {1 - test.cost_ratio / baseline:.0%} less cost "
        f"than {_rival(baseline)}."
    )


def _rival(baseline: float) -> str:
    return "the champion" if baseline < 1 else "always asking the teacher"


def slices_short(drop: Drop, level: Level, settings: GateSettings, *, is_spent: bool = False) -> int | None:
    """New slices needed: beside these, at this look or else at the next, or on their own at a first look."""
    if is_spent:
        level = Level.of(level.number + 1).model_copy(update={"is_blind": level.is_blind})
    together = drop.slices_needed(settings.max_quality_drop, level.deciding_alpha(settings.budget))
    alone = drop.slices_needed(settings.max_quality_drop, Level().alpha(settings.budget))
    return None if together is None or alone is None else min(alone, together - int(drop.slices))
