"""The live record: what gateways serve. It is a local file, so serving never waits on MLflow."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock

from mera.core.stored import Document, Record


class Released(Record, frozen=True):
    version: int
    content_hash: str
    report_id: str


class Live(Document, frozen=True):
    champion: Released | None = None


@dataclass(frozen=True)
class LiveRecord:
    path: Path

    def read(self) -> Live:
        return Live.load(self.path) if self.path.exists() else Live()

    @contextmanager
    def locked(self) -> Iterator[Live]:
        with FileLock(self.path.with_suffix(".lock")):
            yield self.read()

    def write(self, live: Live) -> None:
        live.save(self.path)
