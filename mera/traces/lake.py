"""The lake: Parquet files that never change, and a manifest that says which of them count."""

import os
import secrets
import time
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
from filelock import FileLock

from mera.core.stored import Document, atomic
from mera.core.values import digest
from mera.traces.privacy.finding import Kind
from mera.traces.schemas import SCHEMAS, conformed

_SMALL_BYTES, _MOST_SMALL = 2**20, 16
_REPEATING = ("model", "served_by", "prompt_id", "frame", "instructions", "split", "route", "reason", "state")
_GROUP_BYTES = 32 * 2**20
_GRACE_SECONDS = 3600
"""How long a file that no manifest lists is kept, for a reader that is still using it."""


class Manifest(Document, frozen=True):
    files: dict[str, tuple[str, ...]] = {}  # noqa: RUF012
    redacted: tuple[Kind, ...] = ()
    """The kinds of value that have stand-ins somewhere in the lake."""
    unmined: bool = False
    """Whether the gateway has added calls since signatures were last mined."""

    @property
    def id(self) -> str:
        return digest(self.files)[:16]


@dataclass(frozen=True)
class Snapshot:
    """The lake at one moment. Later ingests do not change what it reads."""

    root: Path
    manifest: Manifest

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
        return Snapshot(self.root, self.manifest.model_copy(update=fields))

    def compacted(self) -> "Snapshot":
        """Frequent small ingests would otherwise leave every query thousands of files to open."""
        snapshot = self
        for table in SCHEMAS:
            small = [path for path in self.paths(table) if Path(path).stat().st_size < _SMALL_BYTES]
            if len(small) >= _MOST_SMALL:
                batches = (batch for path in small for batch in read_parquet(Path(path), table))
                snapshot = snapshot.adding(table, _regrouped(batches), replacing=small)
        return snapshot


def read_parquet(path: Path, table: str) -> Iterator[pa.Table]:
    with pq.ParquetFile(path) as file:
        for group in range(file.num_row_groups):
            yield conformed(file.read_row_group(group), table)


def write_parquet(path: Path, table: str, pieces: Iterable[pa.Table]) -> int:
    """Returns the number of rows."""
    rows = 0
    # Trying a dictionary or statistics on hashes and long texts takes longer than writing them.
    repeating = [name for name in SCHEMAS[table].names if name in _REPEATING]
    options = {
        "compression": "zstd",
        "use_dictionary": repeating,
        "write_statistics": ["timestamp", "ingested_at", "position", "added"],
    }
    with atomic(path) as temporary, pq.ParquetWriter(temporary, SCHEMAS[table], **options) as writer:
        for piece in filter(len, pieces):
            writer.write_table(piece)
            rows += len(piece)
    return rows


def _regrouped(pieces: Iterable[pa.Table]) -> Iterator[pa.Table]:
    held: list[pa.Table] = []
    for piece in pieces:
        held.append(piece)
        if sum(table.nbytes for table in held) > _GROUP_BYTES:
            yield pa.concat_tables(held)
            held = []
    if held:
        yield pa.concat_tables(held)


@dataclass(frozen=True)
class Lake:
    root: Path

    def head(self) -> Snapshot:
        path = self.root / "head.json"
        return Snapshot(self.root, Manifest.load(path) if path.exists() else Manifest())

    @contextmanager
    def writing(self, wait_seconds: float = -1) -> Iterator[Snapshot]:
        """The head, held against other writers. The lock dies with its process."""
        self.root.mkdir(parents=True, exist_ok=True)
        with FileLock(self.root / "lock", timeout=wait_seconds):
            yield self.head()

    def commit(self, snapshot: Snapshot) -> None:
        for path in _files(self.head()) - _files(snapshot):
            os.utime(path)  # Its grace starts now.
        snapshot.manifest.save(self.root / "head.json")
        self.sweep(_GRACE_SECONDS)

    def pin(self, snapshot: Snapshot) -> None:
        """Keep its files for good, as the record of what a state was made from."""
        snapshot.manifest.save(self.root / "snapshots" / f"{snapshot.manifest.id}.json")

    def sweep(self, grace_seconds: float) -> None:
        """Delete what was compacted away, and what a killed writer left. Only the lock's holder may call this."""
        unlisted = {str(path) for table in SCHEMAS for path in (self.root / table).glob("*")} - _files(self.head())
        old = {path for path in unlisted if Path(path).stat().st_mtime <= time.time() - grace_seconds}
        for pinned in (self.root / "snapshots").glob("*.json") if old else ():
            old -= _files(Snapshot(self.root, Manifest.load(pinned)))
        for path in old:
            Path(path).unlink()

    def redaction_key(self) -> bytes:
        """Made once for the workload. With another, a value would get another stand-in."""
        path = self.root / "redaction.key"
        if not path.exists():
            self.root.mkdir(parents=True, exist_ok=True)
            with FileLock(self.root / "key.lock"):
                if not path.exists():
                    with atomic(path) as temporary:
                        temporary.touch(0o600)
                        temporary.write_text(secrets.token_hex(32))
        return path.read_bytes()


def _files(snapshot: Snapshot) -> set[str]:
    return {path for table in SCHEMAS for path in snapshot.paths(table)}
