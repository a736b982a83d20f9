"""A candidate's way through replay: calibration, then the gate and the report split."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from mera.core.errors import BrokenStateError
from mera.core.slices import Slice
from mera.core.verdict import Grade
from mera.gate.cost import ATTEMPT_COST, Prices
from mera.gate.decide import Decision, GateSettings, decide
from mera.gate.looks import Look
from mera.gate.replay import Outcome, replay
from mera.models.protocol import Model
from mera.routing.calibrate import Routing, Trial, fit_routing
from mera.routing.router import OperatingPoint, features
from mera.runtime.cascade import Attempt, Student
from mera.runtime.state import State, adapter_of, open_state


@dataclass(frozen=True)
class Contender:
    """A state, and how to load its model. Loading raises BrokenStateError for a damaged one."""

    state: State
    load: Callable[[], Model]

    @classmethod
    def stored(cls, folder: Path) -> "Contender | None":
        try:
            state = open_state(folder)
        except BrokenStateError:
            return None
        return cls(state, lambda: state.load_model(adapter_of(folder)))


@dataclass(frozen=True)
class Judgement:
    state: State
    """At the operating point that the gate chose."""
    decision: Decision
    report_outcomes: list[Outcome]


def calibrate(candidate: Contender, slices: Sequence[Slice], settings: GateSettings) -> Routing:
    """Try the student on everything, and fit the router to how it did."""
    try:
        student = Student(candidate.state.at(OperatingPoint()), candidate.load())
    except BrokenStateError:
        return Routing()  # The gate meets the same error, and refuses with it.
    outcomes = replay(student, candidate.state.verifiers.grade(), slices, "Calibrating the router")
    trials = [
        Trial(o.tape_id, features(slice.request, o.signature), o.confidence, o.student_right)
        for slice, o in zip(slices, outcomes, strict=True)
        if o.student_usage
    ]
    # The gate must prove the margin, so it tends to settle where about half of it is used.
    tolerated = settings.max_quality_drop / 2 * len(slices) / max(1, len(trials))
    return fit_routing(trials, tolerated, ATTEMPT_COST)


def judge(
    candidate: Contender,
    routing: Routing,
    champion: Contender | None,
    look: Look,
    report_slices: Sequence[Slice],
    settings: GateSettings,
    prices: Prices,
) -> Judgement:
    state = candidate.state.model_copy(update={"router": routing.router})
    grade = state.verifiers.grade()
    rival = replay_contender(champion, grade, look.slices, "Replaying the champion") if champion else None
    try:
        model = candidate.load()
    except BrokenStateError as error:
        outcomes = replay(_absent, grade, report_slices, "Scoring the report split")
        return Judgement(state.at(None), Decision(verdict="rejected", reason=str(error)), outcomes)

    loosest = state.at(routing.points[-1] if routing.points else None)
    outcomes = replay(Student(loosest, model), grade, look.slices, "Replaying the gate split")
    decision = decide(outcomes, routing.points, rival, look.number, settings, prices)
    final = state.at(decision.chosen.point if decision.chosen else None)
    return Judgement(final, decision, replay(Student(final, model), grade, report_slices, "Scoring the report split"))


def replay_contender(contender: Contender, grade: Grade, slices: Sequence[Slice], stage: str) -> list[Outcome] | None:
    try:
        student = Student(contender.state, contender.load())
    except BrokenStateError:
        return None  # It can't serve, so the teacher is what the candidate would replace.
    return replay(student, grade, slices, stage)


async def _absent(request: object, /) -> Attempt:
    return Attempt("student", reason="state can't be loaded")
