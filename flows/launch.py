"""Point Prefect and Ray at a workload, then run a flow. Both read their settings when they are imported."""

import os
from collections.abc import Sequence

from mera.core import progress
from mera.core.errors import MeraError, brief
from mera.gate.report import Report
from mera.workload.folder import Workload
from mera.workload.plan import Plan


def run_cycle(workload: Workload, paths: Sequence[str] = ()) -> tuple[int, Report]:
    # The flow checks these too, but only after the half minute that its services take to start.
    if paths:
        workload.sources(paths)
    else:
        Plan(workload)
    progress.report("Starting Prefect", 0)
    configure_services(workload)
    from prefect import get_client

    from mera.flows.cycle import adaptation_cycle

    with get_client(sync_client=True) as client:
        if error := client.api_healthcheck():
            raise MeraError(f"Prefect can't be reached: {brief(error)}. Check services.prefect_api_url.")
    progress.report("Starting Prefect", 1)
    return adaptation_cycle(workload.root, list(paths))


def configure_services(workload: Workload) -> None:
    services = workload.settings.services
    home = workload.store / "prefect"
    os.environ["PREFECT_HOME"] = str(home)
    # An address left in the shell for other work must not receive this workload's runs.
    os.environ.pop("PREFECT_API_URL", None)
    os.environ.pop("PREFECT_PROFILE", None)
    if services.prefect_api_url:
        os.environ["PREFECT_API_URL"] = services.prefect_api_url
    else:
        os.environ["PREFECT_SERVER_EPHEMERAL_ENABLED"] = "true"
        os.environ["PREFECT_SERVER_EPHEMERAL_STARTUP_TIMEOUT_SECONDS"] = "180"
    if not services.ray_address:
        os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # On every system, this keeps Ray on loopback.
    os.environ["TUNE_DISABLE_AUTO_CALLBACK_LOGGERS"] = "1"
    os.environ["TUNE_DISABLE_SIGINT_HANDLER"] = "1"  # Tune would swallow the first Ctrl-C.
