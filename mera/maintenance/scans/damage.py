"""A damaged file, and the tests and repairs that suit any kind of file."""

import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import orjson

from mera.core.artifacts import Artifact
from mera.core.errors import BrokenStateError
from mera.core.stored import Document
from mera.core.values import Json
from mera.lake.manifest import Manifest
from mera.maintenance.replicas import is_whole
from mera.release.artifacts import verify
from mera.release.live import Live, LiveRecord
from mera.storage.store import DamagedError, Store
from mera.workload.folder import Workload

Step = Callable[[], str | None]
"""Says what it did, or gives None if it can't help."""

LOSSES = "losses.json"


@dataclass(frozen=True)
class Damage:
    file: str
    problem: str
    repairs: Sequence[Step] = ()
    """Each loses nothing that matters, and is tried in turn."""
    last_resort: Step | None = None
    """How to go on without the file, if a person accepts that."""

    def __str__(self) -> str:
        return f"{self.file} {self.problem}."


class _Losses(Document, frozen=True):
    accepted: tuple[str, ...] = ()


class Scan:
    """Each check changes nothing, and yields lazily, so that it sees what was repaired before."""

    def __init__(self, workload: Workload, backup: Path | None = None) -> None:
        self._workload, self._store, self._backup = workload, workload.store, backup

    def _damage(self, path: Path, problem: str, *repairs: Step, last_resort: Step | None = None) -> Damage:
        return Damage(self._store.address(path), problem, repairs, last_resort)

    def _problem(self, path: Path, read: Callable[[], object]) -> str | None:
        try:
            read()
        except DamagedError as error:
            return cause_of(error, self._store.address(path))
        return None

    def _document_problem(self, path: Path) -> str | None:
        """For one that should be there."""
        try:
            data = self._store.read(path)
        except DamagedError as error:
            return cause_of(error, self._store.address(path))
        if data is None:
            return None if self._name(path) in self._accepted() else "is missing"
        return None if is_whole(path, data) else "can't be read"

    def _is_sound(self, path: Path, test: Callable[[Path], bool]) -> bool:
        """The store's own. If only this machine's copy differs, that is fetched again."""
        if not self._store.is_remote:
            return test(path)
        with tempfile.TemporaryDirectory(dir=self._store.root, prefix=".") as scratch:
            try:
                self._store.download(path, fresh := Path(scratch) / path.name)
            except DamagedError:
                return False
            if (is_sound := test(fresh)) and path.exists() and not test(path):
                self._store.refresh(path)
            return is_sound

    def _live(self, artifact: Artifact) -> Live | None:
        with suppress(DamagedError):
            return LiveRecord.of(self._workload.store, artifact).read()
        return None

    def _head(self) -> Manifest | None:
        with suppress(DamagedError):
            return self._workload.lake.stored_head().manifest
        return None

    def _head_edition(self) -> str:
        """Empty if nothing was ever forgotten."""
        return head.edition if (head := self._head()) else "unknown"

    def _backup_has_nothing_forgotten(self) -> bool:
        kept = self._backup and Store(self._backup).load(Manifest, self._backup / "store/lake/head.json")
        return isinstance(kept, Manifest) and kept.edition == self._head_edition()

    def _cycles_reports(self) -> Iterator[Json]:
        for path in self._store.listing(self._workload.report_path("").parent):
            with suppress(orjson.JSONDecodeError, DamagedError):
                if (report := orjson.loads(self._store.fetch(path).read_bytes())).get("cycles"):
                    yield report

    def _from_copies(self, path: Path) -> tuple[Step, Step]:
        """For a file whose copy in a backup is safe to use, however old it is."""
        return partial(self._from_replica, path), partial(self._from_backup, path)

    def _from_replica(self, path: Path) -> str | None:
        with suppress(DamagedError):
            if (data := self._store.read(self._store.replica(path))) and is_whole(path, data):
                self._store.set_aside(path)
                if path == self._workload.lake.key_path:
                    self._store.secret(path, lambda: data)
                else:
                    self._store.write(path, data)
                return "It was restored from its replica."
        return None

    def _from_backup(self, path: Path) -> str | None:
        source = self._backup and self._backup / "store" / self._name(path)
        return self._put(source, path, "the backup") if source and source.exists() else None

    def _put(self, source: Path, path: Path, origin: str) -> str:
        self._store.set_aside(path)
        self._store.upload(source, path)
        return f"It was restored from {origin}."

    def _set_aside(self, path: Path, why: str, store: Store | None = None) -> str:
        (store or self._store).set_aside(path)
        return f"It was set aside. {why}"

    def _drop(self, path: Path) -> str:
        self._store.set_aside(self._store.replica(path))
        return self._set_aside(path, "The workload goes on without it.")

    def _give_up(self, path: Path) -> str:
        self._drop(path)
        return self._accept(self._name(path))

    def _accept(self, *names: str) -> str:
        self._store.save(_Losses(accepted=tuple(sorted({*self._accepted(), *names}))), self._store.root / LOSSES)
        return "The workload goes on without what was lost."

    def _accepted(self) -> tuple[str, ...]:
        with suppress(DamagedError):
            return (self._store.load(_Losses, self._store.root / LOSSES) or _Losses()).accepted
        return ()

    def _name(self, path: Path) -> str:
        return path.relative_to(self._store.root).as_posix()


def cause_of(error: DamagedError, address: str) -> str:
    return str(error).removeprefix(f"{address} ").removesuffix(". Run `mera repair`.")


def is_document(path: Path) -> bool:
    return path.is_file() and is_whole(path, path.read_bytes())


def is_version(artifact: Artifact, folder: Path) -> bool:
    try:
        verify(artifact, folder)
    except BrokenStateError:
        return False
    return True
