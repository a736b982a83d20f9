"""Stage 1: bring the lake up to date, and fix what this cycle works on."""

from collections.abc import Sequence

from mera.core import progress
from mera.tasks.stage import stage
from mera.workload.folder import Workload
from mera.workload.plan import Plan


@stage(retries=1)
def ingest_traces(workload: Workload, paths: Sequence[str]) -> Plan:
    if paths:
        result = workload.ingest(paths)
        progress.report("Ingesting", 1, result.summary)
    workload.registry().aliases()  # An MLflow that is down should fail the cycle now, not after training.
    plan = Plan(workload)
    workload.lake.pin(plan.snapshot)
    return plan
