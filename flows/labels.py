"""True labels, and the verdict that they lead to."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

from prefect import flow
from prefect.client.schemas.objects import State
from prefect.states import Completed

from mera.core.errors import InputError
from mera.cycle.judging_again import judge_again
from mera.cycle.verdict import register_candidate
from mera.dashboards.candidate import run_pages
from mera.ingest.labels import import_labels
from mera.ingest.sources import find_sources
from mera.release.versions import open_registry
from mera.workload.folder import Workload


@flow(name="mera-judge", persist_result=False)
def judge(folder: Path, version: int, labels: Sequence[str] = ()) -> State[None]:
    """`mera labels import` of these files, and then `mera judge`. A relative path starts at the workload's folder."""
    workload = Workload.open(folder)
    with workload.lock("cycle", wait=False):
        found = (registry := open_registry(workload)).version(str(version))
        if labels:
            workload.snapshot("if needed")
            paths = [path if "://" in path else str(workload.root / path) for path in labels]
            added = import_labels(workload.lake, find_sources(paths, any_suffix=True), workload.settings.privacy)
            if not (added.labels or added.unchanged):
                raise InputError("No label was imported. Ingest the calls first, or fill in the `answer` column.")
        report = judge_again(workload, registry, found, None)
        number = register_candidate(workload, report, {}, partial(run_pages, workload))
    return Completed(message=f"Version {number}: {report.verdict}. {report.reason}")
