"""The candidate goes to MLflow, whatever the verdict."""

from pathlib import Path

from mera.core import progress
from mera.core.values import digest
from mera.gate.report import Report
from mera.tasks.stage import stage
from mera.workload.plan import Plan


@stage(retries=2)
def register_candidate(plan: Plan, report: Report) -> int:
    workload = plan.workload
    progress.report("Registering in MLflow", 0)
    path = workload.report_path(digest(report.model_dump(mode="json")))
    report.save(path)
    state, params = workload.states / report.content_hash, workload.settings.for_logging()
    version = workload.registry().register(state, _local_checks(plan), report, path.stem, params)
    progress.report("Registering in MLflow", 1, f"version {version}")
    return version


def _local_checks(plan: Plan) -> list[Path]:
    """The modules and packages beside `mera.toml` that hold checks. They travel with the model."""
    root = plan.workload.root
    tops = {plugin.name.partition(":")[0].partition(".")[0] for plugin in plan.verifiers.checks}
    return [path for top in sorted(tops) for path in (root / top, root / f"{top}.py") if path.exists()]
