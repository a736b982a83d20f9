"""The lake: Parquet files that never change, and a manifest that says which of them count."""

import secrets
import time
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import pyarrow as pa

from mera.core.stored import Document
from mera.core.values import digest
from mera.storage.store import Store, StoreError
from mera.traces.copies import fetch_copies
from mera.traces.parquet import read_parquet, regrouped, write_parquet
from mera.traces.privacy.finding import Kind
from mera.traces.schemas import SCHEMAS

_SMALL_BYTES, _MOST_SMALL = 2**20, 16
_GRACE_SECONDS = 3600
"""How long a file that no manifest lists is kept, for a reader that is still using it."""


class Manifest(Document, frozen=True):
    files: dict[str, tuple[str, ...]] = {}  # noqa: RUF012
    redacted: tuple[Kind, ...] = ()
    """The kinds of value that have stand-ins somewhere in the lake."""
    unmined: bool = False
    """Whether the gateway has added calls since signatures were last mined."""
    edition: str = ""
    """New whenever files have changed under their names, which outdates each machine's copies."""

    def reissued(self) -> "Manifest":
        return self.model_copy(update={"edition": uuid.uuid4().hex})

    @property
    def id(self) -> str:
        return digest(self.files)[:16]


@dataclass(frozen=True)
class Snapshot:
    """The lake at one moment. Later ingests do not change what it reads."""

    root: Path
    manifest: Manifest
    seen: bytes | None = field(default=None, compare=False, repr=False)
    """The head that it grew from. It can be committed only over that one."""

    def paths(self, table: str) -> list[str]:
        return [str(self.root / table / name) for name in self.manifest.files.get(table, ())]

    def adding(self, table: str, pieces: Iterable[pa.Table], *, replacing: Iterable[str] = ()) -> "Snapshot":
        """Write one file. No reader sees it until the returned snapshot is committed."""
        path = self.root / table / f"{uuid.uuid4().hex}.parquet"
        gone = {Path(old).name for old in replacing}
        names = [name for name in self.manifest.files.get(table, ()) if name not in gone]
        if write_parquet(path, table, pieces):
            names.append(path.name)
        else:
            path.unlink()
        files = {name: listed for name, listed in (self.manifest.files | {table: tuple(names)}).items() if listed}
        return self.noting(files=files)

    def noting(self, **fields: Any) -> "Snapshot":
        return replace(self, manifest=self.manifest.model_copy(update=fields))

    def compacted(self) -> "Snapshot":
        """Frequent small ingests would otherwise leave every query thousands of files to open."""
        snapshot = self
        for table in SCHEMAS:
            small = [path for path in self.paths(table) if Path(path).stat().st_size < _SMALL_BYTES]
            if len(small) >= _MOST_SMALL:
                batches = (batch for path in small for batch in read_parquet(Path(path), table))
                snapshot = snapshot.adding(table, regrouped(batches), replacing=small)
        return snapshot


class _Unlisted(Document, frozen=True):
    since: dict[str, float] = {}  # noqa: RUF012
    """By name, when each file was first found in no manifest."""


@dataclass(frozen=True)
class Lake:
    store: Store

    @property
    def root(self) -> Path:
        return self.store.root / "lake"

    @property
    def head_path(self) -> Path:
        return self.root / "head.json"

    @property
    def key_path(self) -> Path:
        return self.root / "redaction.key"

    def head(self) -> Snapshot:
        seen = self.store.read(self.head_path)
        manifest = Manifest() if seen is None else Manifest.parse(seen, self.store.address(self.head_path))
        return self._fetched(Snapshot(self.root, manifest, seen))

    def at(self, manifest: Manifest) -> Snapshot:
        """An earlier snapshot, which was pinned."""
        return self._fetched(Snapshot(self.root, manifest).noting(edition=self.head().manifest.edition))

    @contextmanager
    def writing(self, wait_seconds: float = -1) -> Iterator[Snapshot]:
        """The head, held against other writers."""
        with self.store.lock("lake", wait=True if wait_seconds < 0 else wait_seconds):
            yield self.head()

    def commit(self, snapshot: Snapshot) -> Snapshot:
        before = files_of(self.root, Manifest.parse(snapshot.seen, "The head") if snapshot.seen else Manifest())
        after = files_of(self.root, snapshot.manifest)
        for path in after - before:
            self.store.publish(path)
        if not self.store.swap(self.head_path, snapshot.seen, written := snapshot.manifest.encoded()):
            raise StoreError("Another machine wrote to the lake while this one was out of touch. Try again.")
        if before - after:
            self.sweep()
        return replace(snapshot, seen=written)

    def pin(self, snapshot: Snapshot) -> None:
        """Keep its files, as the record of what a state was made from."""
        self.store.save(snapshot.manifest, self.root / "snapshots" / f"{snapshot.manifest.id}.json")

    def pins(self) -> dict[Path, float]:
        return self.store.listing(self.root / "snapshots")

    def sweep(self, grace_seconds: float = _GRACE_SECONDS) -> int:
        """Delete what no manifest lists, and count it. Only the lock's holder may call this."""
        now, notes = time.time(), self.root / "unlisted.json"
        noted = (self.store.load(_Unlisted, notes) or _Unlisted()).since
        stored = {path for table in SCHEMAS for path in self.store.listing(self.root / table)}
        pinned = [Manifest.load(self.store.fetch(path)) for path in self.pins()]
        unlisted = stored - files_of(self.root, self.store.load(Manifest, self.head_path) or Manifest(), *pinned)
        due = {path for path in unlisted if noted.get(path.name, now) <= now - grace_seconds}
        for path in due:
            self.store.remove(path)
        for draft in self.root.glob("*/.*.tmp"):  # A killed writer's.
            with suppress(FileNotFoundError):
                if draft.stat().st_mtime <= now - grace_seconds:
                    draft.unlink()
        if (since := {path.name: noted.get(path.name, now) for path in unlisted - due}) != noted:
            self.store.save(_Unlisted(since=since), notes)
        return len(due)

    def redaction_key(self) -> bytes:
        """Made once for the workload. With another, a value would get another stand-in."""
        return self.store.secret(self.key_path, lambda: secrets.token_hex(32).encode())

    def _fetched(self, snapshot: Snapshot) -> Snapshot:
        if self.store.is_remote:
            fetch_copies(self.store, self.root, files_of(self.root, snapshot.manifest), snapshot.manifest.edition)
        return snapshot


def files_of(root: Path, *manifests: Manifest) -> set[Path]:
    return {root / table / name for one in manifests for table, names in one.files.items() for name in names}
