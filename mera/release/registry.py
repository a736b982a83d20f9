"""A workload's registered model in MLflow: one run and one version per candidate, and the aliases."""

import shutil
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

from mlflow import MlflowClient
from mlflow.entities import Metric, Param, RunInfo, ViewType
from mlflow.entities.model_registry import ModelVersion
from mlflow.exceptions import MlflowException
from mlflow.store.artifact.artifact_repo import ArtifactRepository
from mlflow.store.artifact.artifact_repository_registry import get_artifact_repository

from mera.core.errors import InputError
from mera.core.private import restrict
from mera.release import embedded
from mera.release.live import Released
from mera.release.packaging import HOW_TO_INSTALL, save_model
from mera.release.runs import log_cycle
from mera.report.schema import Report


def _tags(verdict: str, reason: str, content_hash: str, report: Report, report_id: str) -> dict[str, str]:
    return {
        "stage": "candidate" if verdict == "admitted" else "not_admitted",
        "verdict": verdict,
        "reason": reason,
        "data_snapshot": report.snapshot,
        "content_hash": content_hash,
        "report_id": report_id,
    }


def _description(verdict: str, reason: str, *, is_pyfunc: bool) -> str:
    return f"Verdict: {verdict.replace('_', ' ')}. {reason}" + f"\n\n{HOW_TO_INSTALL}" * is_pyfunc


ALIASES = ("champion", "canary", "previous")


@dataclass(frozen=True)
class Version:
    number: int
    verdict: str
    reason: str
    content_hash: str
    report_id: str
    parent: str
    forced_because: str
    prefect_run: str
    run_id: str
    created: datetime

    @classmethod
    def of(cls, stored: ModelVersion) -> "Version":
        names = ("verdict", "reason", "content_hash", "report_id", "parent", "forced_because", "prefect_run")
        return cls(
            number=int(stored.version),
            **{name: stored.tags.get(name, "") for name in names},
            run_id=str(stored.run_id),
            created=datetime.fromtimestamp(stored.creation_timestamp / 1000, UTC),
        )

    @property
    def may_serve(self) -> bool:
        return self.verdict == "admitted" or bool(self.forced_because)

    @property
    def released(self) -> Released:
        return Released(version=self.number, content_hash=self.content_hash, report_id=self.report_id)


class Registry:
    def __init__(self, uri: str, name: str, artifacts: Path | None, lake: str) -> None:
        """`artifacts` is where an embedded MLflow keeps files. A server decides that for itself.

        `lake` is the address of the calls, which a run gives as the source of its data sets.
        """
        if artifacts:
            embedded.prepare(artifacts.parent, name)
        self._client = MlflowClient(tracking_uri=uri, registry_uri=uri)
        self._name = name
        self._artifacts = artifacts
        self._lake = lake

    def register(
        self,
        state: Path,
        plugin_paths: list[Path],
        report: Report,
        report_id: str,
        params: dict[str, str],
        more_tags: Mapping[str, str] | None = None,
    ) -> int:
        """A report that is registered already keeps its version, so a retry or a resumed cycle adds none."""
        if (latest := self.latest()) and latest.report_id == report_id:
            return latest.number
        tags = _tags(report.verdict, report.reason, report.content_hash, report, report_id)
        tags |= {"parent": str(report.parent or "none"), **(more_tags or {})}
        per_tier = ((f"{name}.{key}", value) for name, tier in report.tiers.items() for key, value in tier)
        figures = {
            key: value for key, value in (*report, *per_tier) if key not in ("format_version", "parent", "judged_again")
        }
        run = self._start_run(tags, figures, params)
        log_cycle(self._client, run, report, self._lake)
        self.log_model(run.run_id, state, plugin_paths, report)
        return self._add_version(run, tags, is_pyfunc=True)

    def register_files(
        self, folder: Path, verdict: str, reason: str, figures: Mapping[str, object], report: Report, report_id: str
    ) -> int:
        """A library or a solo. It is no pyfunc model, since nothing could take a loaded one out of service."""
        if known := next((version for version in self.versions() if version.report_id == report_id), None):
            return known.number
        tags = _tags(verdict, reason, folder.name, report, report_id)
        run = self._start_run(tags, figures, {})
        self.log_files(run.run_id, folder, report)
        return self._add_version(run, tags, is_pyfunc=False)

    def _start_run(self, tags: dict[str, str], figures: Mapping[str, object], params: Mapping[str, str]) -> RunInfo:
        run = self._client.create_run(self._experiment(), tags=tags, run_name=tags["content_hash"][:12]).info
        self._client.log_batch(
            run.run_id,
            metrics=[Metric(key, v, run.start_time, 0) for key, v in figures.items() if isinstance(v, int | float)],
            params=[Param(key, value) for key, value in params.items()],
        )
        return run

    def _add_version(self, run: RunInfo, tags: dict[str, str], *, is_pyfunc: bool) -> int:
        self._client.set_terminated(run.run_id)
        if not self._exists():
            self._client.create_registered_model(self._name)
        description = _description(tags["verdict"], tags["reason"], is_pyfunc=is_pyfunc)
        created = self._client.create_model_version(
            self._name, f"{run.artifact_uri}/model", run.run_id, tags=tags, description=description
        )
        self._client.set_tag(run.run_id, "version", created.version)  # It outlives a version that is deleted.
        return int(created.version)

    def log_files(self, run_id: str, folder: Path, report: Report) -> None:
        """Where `log_model` puts a state and its report."""
        with tempfile.TemporaryDirectory() as scratch:
            report.save(Path(scratch, "report.json"))
            shutil.copytree(folder, Path(scratch, "model/data", folder.name))
            self._repository(run_id).log_artifacts(scratch)
        self._restrict(run_id)

    def log_model(self, run_id: str, state: Path, plugin_paths: list[Path], report: Report) -> None:
        with tempfile.TemporaryDirectory() as scratch:
            report.save(Path(scratch, "report.json"))
            save_model(Path(scratch, "model"), state, plugin_paths)
            self._repository(run_id).log_artifacts(scratch)
        self._restrict(run_id)

    @contextmanager
    def artifacts_of(self, version: Version) -> Iterator[Path]:
        """A folder, to be read only, with whichever of them MLflow has."""
        if self._artifacts:
            yield Path(self._client.get_run(version.run_id).info.artifact_uri)
            return
        with tempfile.TemporaryDirectory() as scratch:
            for one in (repository := self._repository(version.run_id)).list_artifacts(None):
                repository.download_artifacts(one.path, scratch)
            yield Path(scratch)

    def attach(self, version: Version, name: str, text: str) -> None:
        self.attach_to_run(version.run_id, name, text)

    def attach_to_run(self, run_id: str, name: str, text: str) -> None:
        with tempfile.TemporaryDirectory() as scratch:
            (path := Path(scratch, name)).parent.mkdir(exist_ok=True)
            path.write_text(text, encoding="utf-8")
            self._repository(run_id).log_artifacts(scratch)
        self._restrict(run_id)

    def _restrict(self, run_id: str) -> None:
        """MLflow gives a file the mode of its own draft, whatever the folder's default."""
        if self._artifacts:
            restrict(self._artifacts / run_id)

    def experiment_of(self, version: Version) -> str:
        return str(self._client.get_run(version.run_id).info.experiment_id)

    def fetch(self, version: Version, state: Path, report: Path) -> None:
        """Copy a version that was made on another machine out of MLflow's artifact store."""
        if state.exists() and report.exists():
            return
        state.parent.mkdir(parents=True, exist_ok=True)
        report.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=state.parent, prefix=".") as scratch:
            for source, target in ((f"model/data/{state.name}", state), ("report.json", report)):
                if not target.exists():
                    Path(self._repository(version.run_id).download_artifacts(source, scratch)).rename(target)

    def aliases(self) -> dict[str, int | None]:
        return self.model()[1]

    def model(self) -> tuple[int | None, dict[str, int | None]]:
        """When the registered model was made, which tells it from another of its name, and its aliases."""
        model = self._client.get_registered_model(self._name) if self._exists() else None
        found = model.aliases if model else {}
        aliases = {alias: int(found[alias]) if alias in found else None for alias in ALIASES}
        return model.creation_timestamp if model else None, aliases

    def set_alias(self, alias: str, number: int | None) -> None:
        if number is None:
            self._client.delete_registered_model_alias(self._name, alias)
        else:
            self._client.set_registered_model_alias(self._name, alias, str(number))

    def tag(self, number: int, key: str, value: str) -> None:
        """A version that was deleted takes none."""
        if self._get(number):
            self._client.set_model_version_tag(self._name, str(number), key, value)

    def admit(self, number: int, report_id: str, reason: str) -> None:
        """For a version that live traffic has proven. In a model that was made anew, the number may be another's."""
        found = self._get(number) if self._exists() else None
        if found and found.report_id == report_id and found.verdict != "admitted":
            self._client.update_model_version(self._name, str(number), _description("admitted", reason, is_pyfunc=True))
            self.tag(number, "reason", reason)
            self.tag(number, "verdict", "admitted")

    def model_tag(self, key: str) -> str | None:
        value: str | None = self._client.get_registered_model(self._name).tags.get(key)
        return value

    def tag_model(self, key: str, value: str) -> None:
        self._client.set_registered_model_tag(self._name, key, value)

    def latest(self) -> Version | None:
        found = self._client.search_model_versions(
            f"name = '{self._name}'", max_results=1, order_by=["version_number DESC"]
        )
        return self._get(int(found[0].version)) if found else None

    def versions(self) -> list[Version]:
        """Newest first."""
        found, token = list[Version](), None
        while True:
            page = self._client.search_model_versions(f"name = '{self._name}'", page_token=token)
            found += map(Version.of, page)
            if not (token := page.token):
                return sorted(found, key=lambda version: -version.number)

    def numbers_by_state(self) -> dict[str, list[int]]:
        found: dict[str, list[int]] = {}
        for version in self.versions():
            found.setdefault(version.content_hash, []).append(version.number)
        return found

    def version(self, name: str | None) -> Version:
        """By number or alias. None is the newest."""
        latest = self.latest()
        if latest and name is None:
            return latest
        number = int(name) if name and name.isdecimal() and len(name) < 10 else self.aliases().get(name or "")
        if found := latest and number and self._get(number):
            return found
        newest = f"The newest is {latest.number}; see `mera status`." if latest else "Run `mera cycle` for a new one."
        if number and ((latest and number < latest.number) or self._has_run(f"tags.version = '{number}'")):
            raise InputError(f"Version {number} was deleted in MLflow. {newest}")
        if latest and name in ALIASES:
            raise InputError(f"No version has the alias `{name}` in MLflow. {newest}")
        if latest:
            raise InputError(f"There is no version {name!r}. {newest}")
        if self._has_run("tags.content_hash != '' AND attributes.status = 'FINISHED'"):
            raise InputError(f"Every version was deleted in MLflow, or the model {self._name} was renamed. {newest}")
        raise InputError("There is no version yet. Run `mera cycle` first.")

    def has(self, released: Released) -> bool:
        """In a model that was made anew, its number may be another state's."""
        found = self._get(released.version)
        return found is not None and (found.content_hash == released.content_hash or not released.is_known)

    def runs_of(self, released: Released) -> list[str]:
        """The ids of the runs that made its state. They outlive a deleted version or model."""
        if not (found := self._client.get_experiment_by_name(self._name)):
            return []
        runs = self._client.search_runs(
            [found.experiment_id], f"tags.content_hash = '{released.content_hash}'", ViewType.ALL
        )
        return [run.info.run_id for run in runs]

    def _has_run(self, condition: str) -> bool:
        """A run outlives its version."""
        found = self._client.get_experiment_by_name(self._name)
        return bool(found and self._client.search_runs([found.experiment_id], condition, ViewType.ALL, max_results=1))

    def _repository(self, run_id: str) -> ArtifactRepository:
        """The client's own is cached by the run's id, which a workload shares with its copies."""
        return get_artifact_repository(self._client.get_run(run_id).info.artifact_uri, self._client.tracking_uri)

    def _get(self, number: int) -> Version | None:
        try:
            return Version.of(self._client.get_model_version(self._name, str(number)))
        except MlflowException as error:
            if error.error_code != "RESOURCE_DOES_NOT_EXIST":
                raise
            return None

    def _exists(self) -> bool:
        return bool(self._client.search_registered_models(f"name = '{self._name}'"))

    def _experiment(self) -> str:
        if experiment := self._client.get_experiment_by_name(self._name):
            if experiment.lifecycle_stage == "deleted":  # It keeps its name, and takes no run.
                self._client.restore_experiment(experiment.experiment_id)
            return str(experiment.experiment_id)
        return str(self._client.create_experiment(self._name, str(self._artifacts) if self._artifacts else None))
