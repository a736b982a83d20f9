"""The adaptation cycle."""

from collections.abc import Sequence
from pathlib import Path

from prefect import flow

from mera.gate.report import Report
from mera.tasks.gate import replay_gate
from mera.tasks.ingest import ingest_traces
from mera.tasks.register import register_candidate
from mera.tasks.router import fit_router
from mera.tasks.skills import update_skillbook
from mera.tasks.train import train_adapter
from mera.workload.folder import Workload


@flow(name="mera-cycle", persist_result=False)
def adaptation_cycle(folder: Path, paths: Sequence[str] = ()) -> tuple[int, Report]:
    """In this order the adapter sees the current skills, and the router sees the current student."""
    workload = Workload.open(folder)
    with workload.lock("cycle", wait=False):
        plan = ingest_traces(workload, paths)
        skillbook = update_skillbook(plan)
        trained = train_adapter(plan, skillbook)
        routing = fit_router(plan, trained)
        report = replay_gate(plan, trained, routing)
        return register_candidate(plan, report), report
