"""Damage to MLflow: its embedded database, and its copies of the versions."""

from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from mera.core.artifacts import Artifact
from mera.core.errors import MeraError
from mera.maintenance.scans.damage import Damage, Scan, cause_of, is_document, is_version
from mera.release import embedded
from mera.release.artifacts import candidate_in, register_artifact, used_records, verify, version_folder
from mera.release.controller import Releases
from mera.release.live import Live, LiveRecord
from mera.release.mirror import note_in
from mera.release.restrictions import MARK, RESTRICTIONS_FILE
from mera.release.versions import open_registry
from mera.runtime.state import open_state
from mera.storage.store import DamagedError, files_in
from mera.verify.plugins import local_modules

if TYPE_CHECKING:
    from mera.release.registry import Registry, Version


class MlflowScan(Scan):
    def database(self) -> Iterator[Damage]:
        local = self._workload.local
        if not self._workload.settings.services.mlflow_uri:
            try:
                embedded.require_sound(local, thorough=True)
            except DamagedError as error:
                path = local / embedded.DATABASE
                yield Damage(str(path), cause_of(error, str(path)), [self._database_from_backup], self._new_database)

    def _database_from_backup(self) -> str | None:
        if not (self._backup and (self._backup / "mlflow" / embedded.DATABASE).exists()):
            return None
        embedded.set_aside(self._workload.local)
        embedded.copy_database(self._backup / "mlflow", self._workload.local)
        return f"It was restored from the backup. {self._register_again()}"

    def _new_database(self) -> str:
        embedded.set_aside(self._workload.local)
        embedded.start_afresh(self._workload.local)
        return f"There is a new one, without the old runs' settings and pages. {self._register_again()}"

    def _register_again(self) -> str:
        count = sum(map(self._register, used_records(self._workload)))
        return f"{count:,} versions were registered again. Restart any gateway or dashboard."

    def _register(self, record: LiveRecord) -> int:
        """In the order of their reports, but a version that the live record names goes back to its own number."""
        workload, artifact = self._workload, record.artifact
        registry, live = open_registry(workload, artifact), self._live(artifact) or Live()
        known, written = registry.versions(), self._store.listing(workload.report_path("").parent)
        numbered = {one.version: one.report_id for one in (*live.released, *live.rolled_back) if one.is_known}
        taken = {*numbered.values(), *(version.report_id for version in known)}
        waiting = [path.stem for path in sorted(written, key=written.__getitem__) if path.stem not in taken]
        waiting = [report_id for report_id in waiting if artifact == "cascade" or self._made(artifact, report_id)]
        for number, report_id in sorted(numbered.items()):
            if all(version.report_id != report_id for version in known):
                waiting.insert(max(0, number - 1 - (known[0].number if known else 0)), report_id)
        count = 0
        for report_id in waiting:
            with suppress(MeraError):  # A version whose files are damaged too.
                report = workload.report(report_id)
                if artifact == "cascade":
                    state = workload.state_folder(report.content_hash)
                    checks = local_modules(workload.root, open_state(state).plugins)
                    registry.register(state, checks, report, report_id, {})
                    count += 1
                elif self._made(artifact, report_id):
                    count += bool(register_artifact(workload, artifact, report, report_id))
        record.store.remove(note_in(record.store))  # Or its old aliases would pass for requests.
        return count

    def _made(self, artifact: Artifact, report_id: str) -> bool:
        """Whether the report's cycle made such a version, and its files are sound."""
        with suppress(MeraError):
            folder = candidate_in(self._workload, artifact, self._workload.report(report_id))
            return folder is not None and is_version(artifact, folder)
        return False

    def artifacts(self) -> Iterator[Damage]:
        """They are copies of a version's files and report."""
        if not self._workload.has_registry or any(self.database()):
            return
        for artifact in (record.artifact for record in used_records(self._workload)):
            registry = open_registry(self._workload, artifact)
            versions = registry.versions()
            is_restricted = bool(versions and registry.model_tag(MARK))
            for version in versions:
                name = f"artifacts {version.run_id}"
                if name not in self._accepted():
                    with registry.artifacts_of(version) as folder:
                        is_sound = _is_model(artifact, folder, version.content_hash)
                        is_sound = is_sound and (not is_restricted or is_document(folder / RESTRICTIONS_FILE))
                    if not is_sound:
                        which = f"version {version.number}" + f" of the {artifact}" * (artifact != "cascade")
                        file = f"MLflow's copy of {which}, in the artifacts of run {version.run_id},"
                        step = partial(self._log_again, artifact, registry, version)
                        yield Damage(file, "is missing or not whole", [step], partial(self._accept, name))

    def _log_again(self, artifact: Artifact, registry: "Registry", version: "Version") -> str | None:
        workload = self._workload
        try:
            folder, report = (
                version_folder(workload, artifact, version.content_hash),
                workload.report(version.report_id),
            )
            verify(artifact, folder)
        except MeraError:
            return None
        if artifact == "cascade":
            registry.log_model(version.run_id, folder, local_modules(workload.root, open_state(folder).plugins), report)
            registry.tag_model(MARK, "outdated")
            Releases(workload).catch_up()
        else:
            registry.log_files(version.run_id, folder, report)
        return "It was written again from the store."


def _is_model(artifact: Artifact, folder: Path, content_hash: str) -> bool:
    has_files = is_document(folder / "report.json") and is_version(artifact, folder / "model/data" / content_hash)
    if artifact != "cascade":
        return has_files
    sizes = {path.name: path.stat().st_size for path in files_in(folder / "model") if path.parent.name == "model"}
    return (
        has_files
        and all(sizes.get(name) for name in ("MLmodel", "conda.yaml", "python_env.yaml", "requirements.txt"))
        and b"utc_time_created" in (folder / "model/MLmodel").read_bytes()  # MLflow writes it last.
    )
