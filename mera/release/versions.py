"""A workload's registered versions, and their files. MLflow is slow to import, so that waits until it is needed."""

from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from mera.core.artifacts import Artifact
from mera.release.live import Released
from mera.release.patience import MLFLOW_SECONDS, promptly
from mera.storage.store import Store, files_in
from mera.workload.folder import Workload

if TYPE_CHECKING:
    from mera.release.registry import Registry, Version
    from mera.report.schema import Report
    from mera.runtime.state import State


def model_name(workload: Workload, artifact: Artifact) -> str:
    name = workload.settings.workload.name
    return name if artifact == "cascade" else f"{name}-{artifact}"


def open_registry(workload: Workload, artifact: Artifact = "cascade") -> "Registry":
    from mera.release.registry import Registry

    artifacts = None if workload.settings.services.mlflow_uri else workload.local / "artifacts"
    lake = workload.store.address(workload.lake.root)
    with Store(workload.local).lock("mlflow"):  # Two processes that create the database at once would both fail.
        return Registry(workload.mlflow_uri, model_name(workload, artifact), artifacts, lake)


def known_versions(workload: Workload, artifact: Artifact) -> dict[int, Released]:
    """The state behind each version's number. Empty if MLflow fails, since a rollback can't depend on it."""
    with suppress(Exception):
        if workload.has_registry:
            versions = promptly(lambda: open_registry(workload, artifact).versions(), "MLflow", MLFLOW_SECONDS)
            return {version.number: version.released for version in versions}
    return {}


def open_version(workload: Workload, version: str | None) -> "tuple[int, State, Report]":
    """By number or alias, or the newest."""
    from mera.runtime.state import open_state

    registry = open_registry(workload)
    found = registry.version(version)
    return found.number, open_state(fetch_state(workload, registry, found)), workload.report(found.report_id)


def fetch_state(workload: Workload, registry: "Registry", version: "Version") -> Path:
    return fetch_version(workload, registry, version, workload.state_folder(version.content_hash))


def fetch_version(workload: Workload, registry: "Registry", version: "Version", folder: Path) -> Path:
    """Its folder. That and its report come from MLflow if the store lacks them."""
    store = workload.store
    report = store.fetch(workload.report_path(version.report_id))
    registry.fetch(version, folder, report)
    for path in (folder, report):
        for missing in set(files_in(path)) - store.listing(path).keys():
            store.publish(missing)
    return folder
