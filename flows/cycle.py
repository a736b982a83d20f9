"""The adaptation cycle, by hand and on a schedule."""

from collections.abc import Sequence
from pathlib import Path

from prefect import flow, get_run_logger
from prefect.client.schemas.objects import State
from prefect.states import Completed

from mera.core import progress
from mera.gate.report import Report
from mera.storage.store import BusyError
from mera.tasks.chain import distil_team, gate_solo
from mera.tasks.experiences import mine_experiences
from mera.tasks.gate import replay_gate
from mera.tasks.grpo import reinforce_adapter
from mera.tasks.ingest import ingest_paths, ingest_sources, plan_cycle, plan_if_due, tidy_lake
from mera.tasks.programs import induce_programs
from mera.tasks.register import register_candidate
from mera.tasks.release import offer_candidate
from mera.tasks.report import write_report
from mera.tasks.router import fit_router
from mera.tasks.search import search_settings
from mera.tasks.skills import update_skillbook
from mera.tasks.teacher import replay_teacher
from mera.tasks.train import train_adapter
from mera.workload.course import Course
from mera.workload.folder import Workload
from mera.workload.plan import Plan, TooLittleTrafficError


@flow(name="mera-cycle", persist_result=False)
def adaptation_cycle(folder: Path, paths: Sequence[str] = (), cycles: int | None = None) -> tuple[int, Report]:
    """Ingest the paths, then train, gate and register a candidate. `cycles` stands in for `cycles.count`."""
    workload = Workload.open(folder).with_cycles(cycles)
    with workload.lock("cycle", wait=False):
        ingest_paths(workload, paths)
        return _adapt(plan_cycle(workload))


@flow(name="mera-scheduled-cycle", persist_result=False)
def scheduled_cycle(folder: Path) -> State[None]:
    """Pull the sources, and run a cycle if enough is new and none is running."""
    workload = Workload.open(folder)
    try:
        with workload.lock("cycle", wait=False), progress.watching(_log_finished):
            ingest_sources(workload)
            tidy_lake(workload)
            if isinstance(plan := plan_if_due(workload), str):
                return Completed(name="Skipped", message=plan)
            version, report = _adapt(plan)
    except (BusyError, TooLittleTrafficError) as reason:
        return Completed(name="Skipped", message=str(reason))
    return Completed(message=f"Version {version}: {report.verdict}. {report.reason}")


def _adapt(plan: Plan) -> tuple[int, Report]:
    """In this order the adapter sees the current skills, and the router sees the current student."""
    with plan.underway():
        distilled = distil_team(plan)
        slept = induce_programs(plan)
        course = Course(plan, replay_teacher(plan), mine_experiences(plan))
        while course.next_cycle():
            skillbook = update_skillbook(course)
            search = search_settings(course, skillbook)
            trained = train_adapter(course, skillbook, search, distilled.solo if distilled else None)
            course.add(trained, fit_router(course, trained))
            if (
                course.settings.grpo.max_minutes
                and course.is_sound
                and (reinforced := reinforce_adapter(course, trained))
            ):
                course.add(reinforced, fit_router(course, reinforced))
        judged = replay_gate(course, slept)
        chain = gate_solo(plan, distilled, judged)
        report = write_report(course, judged, search).model_copy(update={"chain": chain})
        version = register_candidate(plan, report)
        offer_candidate(plan.workload, version)
    return version, report


def _log_finished(stage: str, done: float, detail: str) -> None:
    if done >= 1:
        get_run_logger().info("%s: %s", stage, detail or "done")
