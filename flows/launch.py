"""Run one cycle from this process."""

from collections.abc import Sequence
from importlib import import_module

from mera.core import progress
from mera.cycle.preparation import planned_ahead
from mera.cycle.recording import recorded
from mera.flows.services import Services, set_environment
from mera.release.versions import open_registry
from mera.report.schema import Report
from mera.tiers.protocol import ENCODER
from mera.workload.folder import Workload


def run_cycle(
    workload: Workload, paths: Sequence[str] = (), cycles: int | None = None, *, quick: bool = False
) -> tuple[int, Report]:
    with recorded(workload, quick=quick):  # From here, since the services take a while to start.
        return _run_flow(workload, paths, cycles, quick=quick)


def _run_flow(workload: Workload, paths: Sequence[str], cycles: int | None, *, quick: bool) -> tuple[int, Report]:
    arguments, workload = (workload.root, list(paths), cycles, quick), workload.for_cycle(cycles, quick=quick)
    if workload.settings.services.in_process:
        set_environment(workload)
        from mera.flows.cycle import adaptation_cycle

        return adaptation_cycle.fn(*arguments)

    with planned_ahead(workload, paths):
        progress.report("Starting Prefect", 0)
        services = Services(workload)
        services.start(scheduler=False)
        from mera.flows.cycle import adaptation_cycle

        _warm_up(workload)
        services.wait()
        progress.report("Starting Prefect", 1)
        return adaptation_cycle(*arguments)


def _warm_up(workload: Workload) -> None:
    """What the flow will need, while Prefect's server makes its database on another core."""
    if not workload.settings.services.mlflow_uri:
        open_registry(workload)
    if ENCODER in workload.tiers:
        import_module("mera.tiers.encoder.fitting")
