"""Files that outlive a release: versioned, written atomically, never pickled."""

import json
import os
import tomllib
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Self

import orjson
from pydantic import BaseModel

from mera.core.errors import InputError, MeraError, brief
from mera.core.values import Json


class Record(BaseModel, frozen=True, extra="forbid", allow_inf_nan=False):
    """An immutable value that is strict about its fields."""


class Document(Record, frozen=True):
    """A record with a file of its own."""

    format_version: int = 1

    def save(self, path: Path) -> None:
        with atomic(path) as temporary:
            temporary.write_text(self.model_dump_json(indent=1), encoding="utf-8")

    @classmethod
    def load(cls, path: Path) -> Self:
        known = cls.model_fields["format_version"].default
        try:
            data = orjson.loads(path.read_bytes())
            if data["format_version"] > known:
                raise MeraError(
                    f"{path} has format {data['format_version']}, and this mera reads up to {known}. Upgrade mera-ops."
                )
            return cls.model_validate(data)
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise MeraError(f"{path} can't be read: {brief(error)}. Restore it from a backup.") from error


def read_toml(path: Path) -> Json:
    raw = path.read_bytes()
    try:
        # Windows editors and shells save with a byte-order mark, or as UTF-16.
        return tomllib.loads(raw.decode(json.detect_encoding(raw)))
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid TOML: {error}. Correct that line.") from None


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Yield a path to write. The file appears at `path` whole, or not at all."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        yield temporary
        with temporary.open("rb") as file:
            os.fsync(file.fileno())
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)
