"""The lake: immutable Parquet files, and a manifest that says which of them count."""

import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
from filelock import FileLock

from mera.core.stored import Document, atomic
from mera.core.values import Json, digest

_TEXT, _TIME, _COUNT = pa.string(), pa.timestamp("us"), pa.int64()
SCHEMAS = {
    "calls": pa.schema(
        {
            "id": _TEXT,
            "timestamp": _TIME,
            "ingested_at": _TIME,
            "position": _COUNT,
            "source": _TEXT,
            "model": _TEXT,
            "served_by": _TEXT,
            "request": pa.large_string(),
            "output": pa.large_string(),
            "input_tokens": _COUNT,
            "cached_tokens": _COUNT,
            "output_tokens": _COUNT,
            "usage_estimated": pa.bool_(),
            "defect": _TEXT,
            "prompt_id": _TEXT,
            "frame": _TEXT,
            "instructions": pa.large_string(),
            "user_lines": pa.list_(_TEXT),
            "tool_names": pa.list_(_TEXT),
        }
    ),
    "links": pa.schema(
        {
            "id": _TEXT,
            "end": _TEXT,
            "parent": _TEXT,
            "asked": _TEXT,
            "depth": _COUNT,
            "tape_id": _TEXT,
            "split": _TEXT,
        }
    ),
    "prompts": pa.schema({"prompt_id": _TEXT, "signature": _TEXT}),
    "signatures": pa.schema({"id": _TEXT, "predecessor": _TEXT, "template": _TEXT, "record": _TEXT}),
    "quarantine": pa.schema({"id": _TEXT, "source": _TEXT, "reason": _TEXT, "text": _TEXT}),
}


class Manifest(Document, frozen=True):
    files: dict[str, tuple[str, ...]] = {}  # noqa: RUF012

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

    def adding(self, table: str, rows: list[Json], *, replace: bool = False) -> "Snapshot":
        """Write the rows. No reader sees them until the returned snapshot is committed."""
        if not rows:
            return self
        name = f"{uuid.uuid4().hex}.parquet"
        with atomic(self.root / table / name) as temporary:
            pq.write_table(pa.Table.from_pylist(rows, SCHEMAS[table]), temporary, compression="zstd")
        kept = () if replace else self.manifest.files.get(table, ())
        return Snapshot(self.root, Manifest(files={**self.manifest.files, table: (*kept, name)}))


@dataclass(frozen=True)
class Lake:
    root: Path

    def head(self) -> Snapshot:
        path = self.root / "head.json"
        return Snapshot(self.root, Manifest.load(path) if path.exists() else Manifest())

    @contextmanager
    def writing(self) -> Iterator[Snapshot]:
        """The head, held against other writers. The lock dies with its process."""
        self.root.mkdir(parents=True, exist_ok=True)
        with FileLock(self.root / "lock"):
            yield self.head()

    def commit(self, snapshot: Snapshot) -> None:
        snapshot.manifest.save(self.root / "snapshots" / f"{snapshot.manifest.id}.json")
        snapshot.manifest.save(self.root / "head.json")
