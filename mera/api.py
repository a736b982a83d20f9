"""The Python API, which the commands call too. Methods import what they need when they run, so this loads at once."""

import glob
import inspect
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import datetime
from functools import partial, wraps
from pathlib import Path
from typing import TYPE_CHECKING, Any, Concatenate, Literal, ParamSpec, TypeVar

from mera.core.artifacts import ARTIFACTS, Artifact
from mera.core.cores import size_thread_pools
from mera.core.errors import InputError, MeraError
from mera.core.isolation import isolated
from mera.core.processes import collect_garbage_rarely
from mera.core.telemetry import turn_off_telemetry
from mera.core.terminal import failure_text, silence_exit, working
from mera.core.values import Json

if TYPE_CHECKING:
    from pandas import DataFrame  # type: ignore[import-untyped, unused-ignore]

    from mera.cycle.inspection import Inspection
    from mera.gate.decide import Ruling
    from mera.ingest.pipeline import Ingested
    from mera.release.live import Released
    from mera.release.registry import Version as Registered
    from mera.release.rollback import Outcome
    from mera.report.schema import Report as Figures
    from mera.workload.folder import Workload as Opened

P = ParamSpec("P")
T = TypeVar("T")
AnyPath = str | os.PathLike[str]


@dataclass(frozen=True)
class Version:
    """A registered version. `aliases` has those of champion, canary and previous that name it."""

    number: int
    verdict: str
    reason: str
    created: datetime
    aliases: tuple[str, ...]


@dataclass(frozen=True)
class Report:
    """A version's verdict. `figures` has the fields of `mera report --json`, as attributes."""

    version: int
    verdict: "Ruling"
    reason: str
    figures: "Figures" = field(repr=False)

    @classmethod
    def _of(cls, version: int, figures: "Figures") -> "Report":
        return cls(version, figures.verdict, figures.reason, figures)

    def to_frame(self, table: Literal["summary", "tiers", "signatures", "margins"] = "summary") -> "DataFrame":
        """One row for the version, or one for each of its tiers, its prompts or the margins that it could prove."""
        from pandas import DataFrame

        whole = self.figures.model_dump(mode="json")
        tables: dict[str, list[Json]] = {
            "summary": [whole],
            "tiers": [{"tier": name} | row for name, row in whole["tiers"].items()],
            "signatures": [{"signature": name} | row for name, row in whole["signatures"].items()],
            "margins": [
                {"margin": one.margin, "served_share": one.served_share, "cost_ratio": one.cost_ratio}
                | {"drop": one.test.drop}
                for one in self.figures.gate.decision.curve
            ],
        }
        if table not in tables:
            raise InputError(f"A report has no table {table!r}. Name one of {', '.join(tables)}.")
        return DataFrame([{"version": self.version} | _single_values(row) for row in tables[table]])


def _single_values(row: Json) -> Json:
    return {key: value for key, value in row.items() if not isinstance(value, dict | list)}


@dataclass(frozen=True)
class Release:
    """What is served after a promotion or a rollback."""

    champion: int | None
    canary: int | None
    previous: int | None
    text: str
    changed: bool
    warnings: tuple[str, ...]
    is_everywhere: bool
    """False for a rollback that gateways on other machines have yet to hear of."""

    @classmethod
    def _of(cls, outcome: "Outcome") -> "Release":
        champion, canary, previous = (outcome.live.aliases[name] for name in ("champion", "canary", "previous"))
        return cls(champion, canary, previous, outcome.text, outcome.changed, outcome.warnings, outcome.is_everywhere)


def _apart(method: "Callable[Concatenate[Workload, P], T]") -> "Callable[Concatenate[Workload, P], T]":
    """Prefect, Ray and MLflow each set up the process that imports them, so a caller's process imports none."""

    @wraps(method)
    def call(self: "Workload", /, *arguments: P.args, **options: P.kwargs) -> T:
        if isinstance(self, InProcess):
            return method(self, *arguments, **options)
        inspect.signature(method).bind(self, *arguments, **options)  # A wrong call is the caller's own TypeError.
        result: T = isolated(partial(_perform, self.folder, method.__name__, arguments, options))
        return result

    return call


@dataclass
class Workload:
    """A folder with a `mera.toml`. Each method reads the settings afresh, and works in a process of its own."""

    folder: Path

    @staticmethod
    def create(folder: AnyPath) -> "Workload":
        """Write a short `mera.toml` that works unedited, in a folder that has none."""
        return Workload(Path(folder).resolve())._create()

    @staticmethod
    def open(folder: AnyPath = ".") -> "Workload":
        """It reads no setting, so that a mistake in one can't stand in the way of a rollback."""
        root = Path(folder).resolve()
        if not any((root / name).exists() for name in ("mera.toml", ".mera")):
            raise InputError(f"{root} has no mera.toml. Make a workload there with Workload.create.")
        return Workload(root)

    @_apart
    def _create(self) -> "Workload":
        from mera.workload.folder import create_workload, settings_text

        create_workload(self.folder, settings_text(self.folder))
        return Workload(self.folder)

    @_apart
    def ingest(
        self, *paths: AnyPath, format: str | None = None, columns: Mapping[str, str] | None = None
    ) -> "Ingested":
        """Add calls from files, folders, globs, s3:// or mlflow://EXPERIMENT. `columns` maps fields to a table's."""
        if not paths:
            raise InputError("There is nothing to ingest. Name a file, a folder, a glob or an address.")
        with self._opened() as workload:
            given = workload.settings.ingest
            mapped = tuple(f"{name}={column}" for name, column in (columns or {}).items())
            settings = given.model_copy(update={"format": format or given.format, "columns": given.columns + mapped})
            return workload.ingest(self._located(*paths), settings)

    @_apart
    def inspect(self) -> "Inspection":
        """What each prompt costs, and the most that could be saved, before any training."""
        with self._opened() as workload:
            from mera.cycle.inspection import inspect_workload

            return inspect_workload(workload)

    @_apart
    def cycle(self, *paths: AnyPath, quick: bool = False, cycles: int | None = None) -> Report:
        """Train, gate and register a version, after ingesting any paths. A quick cycle leaves out the decoder."""
        if cycles is not None and not 1 <= cycles <= 100:
            raise InputError(f"cycles is {cycles}. Give a number from 1 to 100.")
        with self._opened() as workload:
            from mera.flows.launch import run_cycle

            return Report._of(*run_cycle(workload, self._located(*paths), cycles, quick=quick))

    @_apart
    def versions(self, *, of: Artifact = "cascade") -> list[Version]:
        """Every registered version, the oldest first."""
        with self._opened() as workload:
            from mera.release.live import LiveRecord
            from mera.release.versions import open_registry

            aliases = LiveRecord.of(workload.store, _artifact(of)).read().named()
            found = open_registry(workload, of).versions() if workload.has_registry else []
        return [
            Version(v.number, v.verdict, v.reason, v.created, tuple(a for a, one in aliases.items() if _is(one, v)))
            for v in sorted(found, key=lambda version: version.number)
        ]

    @_apart
    def report(self, version: int | str | None = None) -> Report:
        """The gate's evidence for a version, by number or alias. The default is the newest."""
        with self._opened() as workload:
            from mera.release.controller import Releases
            from mera.release.shadow_proof import as_it_stands

            found = Releases(workload).version(None if version is None else str(version))
            return Report._of(found.number, as_it_stands(workload, found.report_id))

    @_apart
    def promote(
        self, version: int | str, *, reason: str = "", force: bool = False, of: Artifact = "cascade"
    ) -> Release:
        """Make an admitted version the champion, at once. To `force` any other, give a reason."""
        with self._opened() as workload:
            from mera.release.controller import Releases

            return Release._of(Releases(workload, artifact=_artifact(of)).promote(str(version), reason, force=force))

    @_apart
    def rollback(
        self, reason: str, *, to_teacher: bool = False, version: int | str | None = None, of: Artifact = "cascade"
    ) -> Release:
        """End the canary, else return to the previous champion, else to the teacher. `to_teacher` stops everything."""
        from mera.release.controller import Releases
        from mera.release.patience import give_up_on_mlflow_soon
        from mera.workload.folder import Workload as Opened

        if to_teacher and version is not None:
            raise InputError("A rollback to the teacher takes back every version, so it can't name one. Leave one out.")
        if version is not None and not str(version).isdecimal():
            raise InputError(f"version={version!r} is no number. Give one, or leave it out to take back what serves.")
        give_up_on_mlflow_soon()
        number = None if version is None else int(version)
        releases = Releases(Opened.open_in_emergency(self.folder), artifact=_artifact(of))
        outcome = releases.rollback(reason, to_teacher=to_teacher, version=number, catches_up=False)
        self._rolled_back(Release._of(outcome))
        return Release._of(releases.caught_up(outcome))

    @contextmanager
    def _opened(self) -> Iterator["Opened"]:
        from mera.maintenance.replicas import replicate_once
        from mera.workload.folder import Workload as Opened

        workload = Opened.open(self.folder)
        self._logs_to(workload.log)
        with working(workload.log):
            replicate_once(workload)
            yield workload

    def _located(self, *paths: AnyPath) -> list[str]:
        """A relative path is looked for where the user is, and then in the workload's folder."""
        names = (os.fspath(path) for path in paths)
        return [str(self.folder / p) if not _matches(Path(), p) and _matches(self.folder, p) else p for p in names]

    def _logs_to(self, log: Path) -> None:
        """Told once the settings are read."""

    def _rolled_back(self, release: Release) -> None:
        """Told before MLflow is, which takes seconds to import and may hang."""


@dataclass
class InProcess(Workload):
    """For a process that is mera's own, and so may have its environment and its output changed."""

    folder: Path = Path()
    log: Path | None = None

    def _logs_to(self, log: Path) -> None:
        self.log = log


def _perform(folder: Path, method: str, arguments: tuple[Any, ...], options: Mapping[str, Any]) -> Any:
    os.environ.pop("FORCE_COLOR", None)  # Jupyter sets it, but can't redraw a bar and would keep every frame.
    turn_off_telemetry()
    size_thread_pools()
    collect_garbage_rarely()
    workload = InProcess(folder)
    try:
        return getattr(workload, method)(*arguments, **options)
    except MeraError:
        raise
    except Exception as error:
        raise MeraError(failure_text(error, workload.log)) from error
    finally:
        if workload.log:
            silence_exit(workload.log)


def _is(released: "Released | None", version: "Registered") -> bool:
    """In a model that was made anew, a number may be another state's."""
    return released is not None and (released.version, released.content_hash) == (version.number, version.content_hash)


def _artifact(name: Artifact) -> Artifact:
    if name not in ARTIFACTS:
        raise InputError(f"of={name!r} is unknown. Name one of {', '.join(ARTIFACTS)}.")
    return name


def _matches(folder: Path, pattern: str) -> bool:
    return (folder / pattern).exists() or bool(glob.glob(pattern, root_dir=folder))  # noqa: PTH207
