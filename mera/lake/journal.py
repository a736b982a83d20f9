"""Where the gateway writes each call before it replies, until the call is moved into the lake.

A writer appends lines to a file of its own and holds a lock on it. The lock dies with the process, so a file that
can be locked is complete, whether it was closed or its writer was killed.
"""

import fcntl
import os
import time
import uuid
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import orjson

from mera.core.errors import MeraError
from mera.core.private import FILE_MODE, make_folders
from mera.core.values import Json

SOURCE, SPANS_PATH = "gateway", "/v1/traces"
DASHBOARD = "dashboard"
"""The source of the marks that people give there."""
LIVE_SPANS = f"{SOURCE} {SPANS_PATH}"
"""How the `source` of a call begins, if it was sent to the gateway as a span."""
FORMAT_VERSION = 1
_RECEIPT = ".opened"
"""An empty file beside each, which shows if that one is deleted."""


class JournalWriter:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._file: int | None = None

    def append(self, line: bytes) -> None:
        """Once this returns, the line outlives the process. Raises OSError."""
        if self._file is None:
            self._file = self._open()
        try:
            while line:
                line = line[os.write(self._file, line) :]
        except OSError:
            self.close()  # Half a line must stay the last in its file.
            raise

    def close(self) -> None:
        """The next line starts a new file."""
        if self._file is not None:
            file, self._file = self._file, None
            with suppress(OSError):
                os.close(file)

    def _open(self) -> int:
        make_folders(self._folder)
        draft = self._folder / f"{time.time_ns()}-{uuid.uuid4().hex[:8]}.new"
        file = os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL | os.O_APPEND, FILE_MODE)
        try:
            fcntl.flock(file, fcntl.LOCK_EX)
            draft.rename(draft.with_suffix(".jsonl"))
            draft.with_suffix(_RECEIPT).touch(0o600)
        except OSError:
            os.close(file)
            raise
        return file


@dataclass(frozen=True)
class Segment:
    path: Path
    size: int
    is_complete: bool

    @property
    def is_damaged(self) -> bool:
        """Whether it was cut short, emptied or deleted. A write that failed leaves it so too."""
        if not (self.is_complete and self.size):
            return self.is_complete
        with self.path.open("rb") as file:
            return os.pread(file.fileno(), 1, self.size - 1) != b"\n"

    def remove(self) -> None:
        for path in (self.path.with_suffix(_RECEIPT), self.path):
            path.unlink(missing_ok=True)

    def records(self) -> Iterator[Json]:
        if not self.size:
            return
        with self.path.open("rb", 2**16) as file:
            for line in file:
                # A line that was cut short is of a call whose reply was never sent, or was marked as unrecorded.
                try:
                    record = orjson.loads(line)
                except orjson.JSONDecodeError:
                    continue
                if record["format_version"] > FORMAT_VERSION:
                    raise MeraError(f"{self.path} was written by a newer gateway. Upgrade mera-ops.")
                yield record


def segments(folder: Path) -> Iterator[Segment]:
    """Oldest first."""
    for path in sorted(
        {path.with_suffix(".jsonl") for path in (*folder.glob("*.jsonl"), *folder.glob(f"*{_RECEIPT}"))}
    ):
        if not path.exists() and path.with_suffix(_RECEIPT).exists():
            yield Segment(path, 0, True)
        with suppress(FileNotFoundError), path.open("rb") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
                is_complete = True
            except BlockingIOError:
                is_complete = False
            yield Segment(path, os.fstat(file.fileno()).st_size, is_complete)
