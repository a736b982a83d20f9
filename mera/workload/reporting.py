"""Put a judged candidate's report together. Nothing here can change the verdict or the state."""

from collections.abc import Sequence

from mera.core.stored import Record
from mera.gate.analysis import Analysis, analyse
from mera.gate.arms import arm_sample, replay_arms, untrained_limits
from mera.gate.baselines import Replayed, baselines, exact_cache, with_hindsight
from mera.gate.candidate import Judgement
from mera.gate.cost import cost_ratio_1_to_10
from mera.gate.cycles import TrialFacts
from mera.gate.economics import Upkeep, break_even
from mera.gate.looks import alpha_of
from mera.gate.replay import Outcome
from mera.gate.report import GateEvidence, Report, TeacherFacts, notes_on, score, with_second_answers
from mera.models.answers import write_answer
from mera.models.local import LocalModel
from mera.teaching.consistency import ask_again
from mera.workload.course import Course


class Judged(Record, frozen=True):
    judgement: Judgement
    content_hash: str
    parent: int | None
    asked_again: int


def build_report(course: Course, judged: Judged, trials: Sequence[TrialFacts], notes: Sequence[str]) -> Report:
    plan, best, settings = course.plan, course.best, course.settings.gate
    slices, decision, prices = plan.data.splits["report"], judged.judgement.decision, plan.priced.prices
    outcomes = dict(zip((slice.id for slice in slices), judged.judgement.report_outcomes, strict=True))
    again = plan.once("second answers", _Again, lambda: _ask_again(course)).passed if plan.teacher else {}
    scores = with_second_answers(score(list(outcomes.values()), prices), outcomes, again)
    analysis = _analyse(course, judged.judgement, outcomes)
    teacher, asked = None, judged.asked_again + len(again)
    if plan.teacher:
        teacher = TeacherFacts(replay=course.taught.facts, spend=plan.teacher.spend, asked_again=asked)
    notes = (
        *notes_on(scores, plan.data, best.trained.facts, teacher),
        plan.priced.note,
        *plan.verifiers.notes(),
        *notes,
    )
    return Report(
        **dict(scores),
        verdict=decision.verdict,
        reason=decision.reason,
        content_hash=judged.content_hash,
        snapshot=plan.data.snapshot,
        parent=judged.parent,
        break_even_calls=analysis.break_even.calls,
        prices=prices,
        gate=GateEvidence(
            settings=settings,
            slices=len(plan.look.slices),
            look=plan.look.number,
            alpha=alpha_of(plan.look.number, settings.budget),
            decision=decision,
        ),
        training=best.trained.facts,
        notes=tuple(filter(None, notes)),
        cycles=tuple(facts.model_copy(update={"chosen": facts is best.facts}) for facts in course.facts),
        trials=tuple(trials),
        teacher=teacher,
        analysis=analysis,
    )


class _Again(Record, frozen=True):
    passed: dict[str, bool]


def _ask_again(course: Course) -> _Again:
    plan = course.plan
    return _Again(
        passed=ask_again(plan.data.splits["report"], plan.teacher, plan.grading.grade) if plan.teacher else {}
    )


def _analyse(course: Course, judgement: Judgement, outcomes: dict[str, Outcome]) -> Analysis:
    plan, settings, own = course.plan, course.settings, judgement.report_outcomes
    slices, prices = plan.data.splits["report"], plan.priced.prices
    # A state that can't be loaded has no outcomes of these two kinds.
    report = list(zip(slices, judgement.open_outcomes or own, strict=True))
    calibrate = list(zip(plan.data.splits["calibrate"], course.best.calibration.outcomes, strict=False))
    arms = _arms(course, arm_sample(report, settings.gate.arm_slices))
    others = baselines(report, calibrate, cost_ratio_1_to_10(own))
    others["exact_cache"] = exact_cache(slices, plan.data.repeats, plan.grading)
    if arms:
        others["untrained_student"] = with_hindsight(arms["skills"], settings.gate.max_quality_drop)
    upkeep = Upkeep(settings.gateway.holdout, settings.release.audit_share, plan.data.calls_per_day)
    paid_for = break_even(own, prices, *plan.cycle.spent, upkeep)
    return analyse(outcomes, [outcome for _, outcome in report], others, arms, prices, paid_for)


def _arms(course: Course, sample: Replayed) -> dict[str, list[Outcome]]:
    if not sample:
        return {}
    plan = course.plan
    longest = max(plan.tokenizer.count(write_answer(slice.request, slice.output)) for slice, _ in sample)
    limits = untrained_limits(longest, plan.limits, plan.tokenizer.context_tokens)
    candidate = course.contender(course.best.trained)
    return replay_arms(candidate, lambda: LocalModel(plan.base.folder(), None, limits), sample, plan.grading)
