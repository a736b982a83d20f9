"""The stages before any training: what a cycle works on, and what it learns from the traces alone.

The rounds of one run share their results.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar

from mera.core import progress
from mera.cycle.checkpoint import discard_unfinished
from mera.cycle.inputs import Plan, TooLittleTrafficError
from mera.release.versions import open_registry
from mera.teacher.replay import TeacherAnswers, teach
from mera.tiers.experiences.mining import MinedExperiences, mine
from mera.workload.folder import Workload

_MINING = "Mining experiences"
_ahead: ContextVar[Plan | None] = ContextVar("plan", default=None)


def ingest_paths(workload: Workload, paths: Sequence[str]) -> None:
    if paths:
        result = workload.ingest(paths)
        if result.slices:  # Whoever named them expects a candidate that learned from them.
            discard_unfinished(workload)
        progress.report("Ingesting", 1, result.summary)


@contextmanager
def planned_ahead(workload: Workload, paths: Sequence[str]) -> Iterator[None]:
    """Find what is wrong before any service starts. The block's cycle has the plan, if one could be made so soon.

    Hold the cycle's lock.
    """
    if paths:
        workload.sources(paths)
    can_plan = not (paths or workload.settings.verify.judge_examples)  # Measuring a judge costs money.
    token = _ahead.set(Plan(workload) if can_plan else None)
    try:
        yield
    finally:
        _ahead.reset(token)


def plan_cycle(workload: Workload) -> Plan:
    return _plan(workload, None)


def plan_if_due(workload: Workload) -> Plan | str:
    """Or the reason to skip. Raised, it would make a failed task of every quiet day."""
    try:
        return _plan(workload, workload.settings.schedule.min_new_slices)
    except TooLittleTrafficError as reason:
        return str(reason)


def _plan(workload: Workload, min_new_slices: int | None) -> Plan:
    open_registry(workload).aliases()  # An MLflow that is down should fail the cycle now, not after training.
    return _ahead.get() or Plan(workload, min_new_slices)


def replay_teacher(plan: Plan) -> TeacherAnswers:
    if (teacher := plan.teacher) is None:
        return TeacherAnswers()
    check, grade = plan.verifiers.check(), plan.grading.grade
    redacted = {*plan.workload.settings.privacy.kinds, *plan.data.redacted}
    return plan.once("teacher", TeacherAnswers, lambda: teach(plan.train, teacher, check, grade, redacted))


def mine_experiences(plan: Plan) -> MinedExperiences:
    if not plan.workload.settings.experiences.enabled:
        return MinedExperiences()
    return plan.once("experiences", MinedExperiences, lambda: _mine(plan))


def _mine(plan: Plan) -> MinedExperiences:
    settings = plan.workload.settings
    progress.report(_MINING, 0)
    margin, imported = settings.gate.max_quality_drop, plan.imported.experiences
    mined = mine(
        plan.train, plan.calibrate, plan.data, settings.experiences, margin, imported, plan.exclusions.disabled or ()
    )
    found = [experience for some in mined.experiences.values() for experience in some]
    low = sum(experience.action is not None for experience in found)
    progress.report(_MINING, 1, f"{low:,} that need no model, {len(found) - low:,} plans")
    return mined
