"""Judge a registered version again on the calls of its own look, with today's labels or at another margin.

It spends no error budget. The state, its points, its calls and its level are those of the look. A call without a
label was already counted at its worst, and the curve holds at every margin at once.
"""

from dataclasses import dataclass, replace

from mera.core.errors import InputError
from mera.core.values import Json
from mera.gate.alpha_spending import Look
from mera.gate.candidate import Judgement, PricedState, judge
from mera.gate.cost import with_price
from mera.gate.decide import Decision, GateSettings, at_margin, points_text
from mera.gate.pricing import Pricing
from mera.gate.replay import Grading
from mera.gate.sample_size import with_advice
from mera.lake.dataset import Dataset, slices_by_id
from mera.release.registry import Registry, Version
from mera.release.versions import fetch_state
from mera.release.ways_forward import obstacle_to_judging
from mera.report.analysis import analyse, curve_along
from mera.report.break_even import break_even
from mera.report.schema import GateEvidence, Report, SplitFacts, notes_on, score
from mera.runtime.state import StateFiles, save_state
from mera.workload.folder import Workload
from mera.workload.prices import pricing_for
from mera.workload.teachers import replay_grade, teacher_for


@dataclass(frozen=True)
class Case:
    """A version, with the calls that judged it and today's labels on them."""

    report: Report
    files: StateFiles
    data: Dataset
    look: Look
    prices: Pricing

    @classmethod
    def of(cls, workload: Workload, registry: Registry, version: Version) -> "Case":
        files = workload.loader().read(fetch_state(workload, registry, version))
        files = replace(files, state=files.state.without_edits())
        report, snapshot = workload.report(version.report_id), workload.snapshot()
        if not (report.gate.level and report.gate.points):
            raise InputError(f"Version {version.number} has no operating points on record. Run `mera cycle` again.")
        data = workload.dataset(snapshot)
        judged = slices_by_id(snapshot, workload.lineage.judged_on(version.content_hash))
        if len(judged) != report.gate.slices:  # Or forgetting its mistakes would admit it.
            raise InputError(
                f"Some of the calls that judged version {version.number} are gone. Run `mera cycle` again."
            )
        data = files.state.verifiers.with_usable_labels(replace(data, splits=data.splits | {"gate": judged}))
        prices = pricing_for(workload, snapshot).of(files.state.tiers, report.speeds)
        return cls(report, files, data, Look(data.splits["gate"], report.gate.level), prices)


def margins_for(workload: Workload, gate: GateEvidence, margin: float | None) -> tuple[GateSettings, GateSettings]:
    """The settings of the look itself, and those that the new verdict is given under."""
    planned = gate.settings.model_copy(
        update={"max_quality_drop": gate.planned_margin or gate.settings.max_quality_drop}
    )
    default = workload.settings.gate if planned == gate.settings else gate.settings
    return planned, gate.settings.model_copy(update={"max_quality_drop": margin or default.max_quality_drop})


def judge_again(workload: Workload, registry: Registry, version: Version, margin: float | None) -> Report:
    """The report of a new candidate, whose state is stored. Hold the cycle's lock.

    With no `margin`, one that was chosen for the version stays, and otherwise the workload's applies.
    """
    case = Case.of(workload, registry, version)
    gate, verifiers = case.report.gate, case.files.state.verifiers
    if obstacle := obstacle_to_judging(workload, case.report):
        raise InputError(obstacle)
    if not (slices := case.data.splits["report"]):
        raise InputError("The report split has no usable calls left. Ingest more, and run `mera cycle`.")
    planned, settings = margins_for(workload, gate, margin)
    with replay_grade(verifiers, lambda: teacher_for(workload)) as grade:
        candidate, baseline = PricedState(case.files, case.prices), gate.decision.baseline_cost_ratio
        judgement = judge(
            candidate,
            gate.points,
            None,
            workload.loader(),
            case.look,
            slices,
            planned,
            Grading(grade),
            baseline=baseline,
        )
    decision = with_advice(judgement.decision, case.data, case.look, planned)
    decision = decision if settings == planned else _at(decision, settings)
    state = judgement.state.at(decision.chosen.point if decision.chosen else None)
    workload.store.publish(folder := save_state(replace(case.files, state=state), workload.states))
    workload.lineage.copy(version.content_hash, folder.name)
    evidence = {"settings": settings, "planned_margin": planned.max_quality_drop, "decision": decision}
    evidence["labels"] = sum(slice.label is not None for slice in case.look.slices)
    report = _rescored(workload, case, judgement.model_copy(update={"state": state}), folder.name)
    note = (
        f"This is version {version.number}, judged again on the same calls. That version's report has its other notes."
    )
    return report.model_copy(
        update={
            **decision.model_dump(include={"verdict", "reason", "proven_margin", "more_conversations"}),
            "gate": gate.model_copy(update=evidence),
            "judged_again": version.number,
            "notes": (note, *report.notes),
        }
    )


def _at(decision: Decision, settings: GateSettings) -> Decision:
    if not decision.curve:
        return decision
    least = decision.curve[0]
    reason = f"This log proves {points_text(least.margin)} points, and so not the {settings.margin_text}."
    is_within = least.test.drop < settings.max_quality_drop and not least.test.regressed
    refusal: Json = {
        "verdict": "insufficient_evidence" if is_within else "rejected",
        "reason": reason,
        "chosen": least.test,
    }
    refusal |= {"proven_margin": least.margin, "more_slices": None, "more_conversations": None}
    return at_margin(decision, settings) or decision.model_copy(update=refusal)


def _rescored(workload: Workload, case: Case, judgement: Judgement, content_hash: str) -> Report:
    slices, own, prices = case.data.splits["report"], judgement.report_outcomes, case.prices
    outcomes, scores = dict(zip((slice.id for slice in slices), own, strict=True)), score(own, prices)
    basis = case.report.analysis.break_even.basis if case.report.analysis else None
    assert basis
    even = break_even(with_price(own, prices), prices, basis.seconds, basis.paid, basis.upkeep)
    curve, teacher = curve_along(judgement.points, judgement.explored, prices), [one.at(None) for one in own]
    analysis = analyse(outcomes, curve, {"always_teacher": teacher}, {}, prices, even)
    workload.mistakes.record(content_hash, slices, outcomes, analysis.false_accepts)
    changes = {"content_hash": content_hash, "analysis": analysis, "break_even_calls": even.calls}
    changes |= {
        "prices": prices.as_used(),
        "splits": case.report.splits | {"report": SplitFacts.of(slices, case.data.snapshot)},
        "notes": (*notes_on(scores, case.data, None, None), *case.files.state.verifiers.notes()),
    }
    return case.report.model_copy(
        update=dict(scores) | changes | {"teacher": None, "hosted_spend": None, "programs": None, "chain": None}
    )
