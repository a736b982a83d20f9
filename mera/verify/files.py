"""The user's files that verifiers read, pinned by hash."""

import io
import json
import sys
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path
from typing import Self, TypeVar

from pydantic import BaseModel, ValidationError

from mera.core.errors import BrokenStateError, InputError, brief
from mera.core.stored import Record
from mera.core.values import file_digest

Line = TypeVar("Line", bound=BaseModel)


class PinnedFile(Record, frozen=True):
    name: str
    root: str
    sha256: str

    @classmethod
    def pin(cls, name: str, root: Path, setting: str) -> Self:
        try:
            return cls(name=name, root=str(root.resolve()), sha256=_digest(root / name))
        except OSError as error:
            raise InputError(f"{setting} names {root / name}, which can't be read: {error.strerror}.") from error

    def find(self) -> Path:
        """Where it was, or, in a workload that has moved, where plug-ins are found."""
        for path in (Path(folder, self.name) for folder in (self.root, *reversed(sys.path))):
            if path.is_file() and _digest(path) == self.sha256:
                return path.resolve()
        raise BrokenStateError(
            f"{Path(self.root, self.name)} is missing or has changed since the gate judged this state with it. "
            "Restore it, or run `mera cycle` again."
        )


def read_lines(path: Path, kind: type[Line]) -> Iterator[tuple[int, Line]]:
    """The records of a JSONL file, with their line numbers."""
    data = path.read_bytes()
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not Unicode text: {brief(error)}. Save it as UTF-8.") from error
    for number, line in enumerate(io.StringIO(text, newline=None), 1):
        if not line.strip():
            continue
        try:
            yield number, kind.model_validate_json(line)
        except ValidationError as error:
            first = error.errors()[0]
            problem = ": ".join([*map(str, first["loc"][:1]), first["msg"]])
            fields = ", ".join(name for name, field in kind.model_fields.items() if field.is_required())
            raise InputError(f"{path} line {number}: {problem}. Each line is a JSON object with {fields}.") from error


def _digest(path: Path) -> str:
    status = path.stat()
    return _digest_of_version(path.resolve(), status.st_size, status.st_ctime_ns)


@lru_cache(maxsize=64)
def _digest_of_version(path: Path, size: int, changed_ns: int) -> str:
    return file_digest(path)
