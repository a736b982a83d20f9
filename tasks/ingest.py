"""Bring the lake up to date, and fix what this cycle works on."""

from collections.abc import Sequence

from mera.core import progress
from mera.tasks.stage import stage
from mera.workload.arrivals import pull_sources
from mera.workload.folder import Workload
from mera.workload.plan import Plan, TooLittleTrafficError
from mera.workload.tidying import tidy
from mera.workload.unfinished import discard_unfinished


@stage(retries=1)
def ingest_paths(workload: Workload, paths: Sequence[str]) -> None:
    if paths:
        result = workload.ingest(paths)
        if result.slices:  # Whoever named them expects a candidate that learned from them.
            discard_unfinished(workload)
        progress.report("Ingesting", 1, result.summary)


@stage(retries=1)
def ingest_sources(workload: Workload) -> None:
    pull_sources(workload)


@stage(retries=1)
def tidy_lake(workload: Workload) -> None:
    progress.report("Tidying", 1, tidy(workload).summary)


@stage(retries=1)
def plan_cycle(workload: Workload) -> Plan:
    return _plan(workload, 0)


@stage(retries=1)
def plan_if_due(workload: Workload) -> Plan | str:
    """Or the reason to skip. Raised, it would make a failed task of every quiet day."""
    try:
        return _plan(workload, workload.settings.schedule.min_new_slices)
    except TooLittleTrafficError as reason:
        return str(reason)


def _plan(workload: Workload, min_new_slices: int) -> Plan:
    workload.registry().aliases()  # An MLflow that is down should fail the cycle now, not after training.
    return Plan(workload, min_new_slices)
