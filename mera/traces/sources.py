"""Turn what the user named (files, folders, globs, s3://) into streams of UTF-8 bytes."""

import codecs
import glob
import gzip
import io
import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, Any, cast

from mera.core.errors import InputError, MeraError, brief

_SUFFIXES = (".jsonl", ".ndjson", ".json", ".log", ".gz")


class Source:
    def __init__(self, name: str) -> None:
        self.name = name
        self._raw: IO[bytes] | None = None

    def share_read(self) -> float:
        """Of the file as stored, and always short of 1. A pipe has no size, and stays at 0."""
        if self._raw is None or self._raw.closed or not self._raw.seekable():
            return 0.0
        return self._raw.tell() / (max(os.fstat(self._raw.fileno()).st_size, self._raw.tell()) + 1)

    @contextmanager
    def open(self) -> Iterator[IO[bytes]]:
        """The text as UTF-8 without a byte-order mark, however it was compressed or encoded."""
        with ExitStack() as stack:
            try:
                raw = _download(self.name) if self.name.startswith("s3://") else Path(self.name).open("rb")  # noqa: SIM115
            except OSError as error:
                raise InputError(f"{self.name} can't be opened: {error.strerror}.") from error
            self._raw = raw
            stream: Any = stack.enter_context(raw)
            if stream.peek(2)[:2] == b"\x1f\x8b":
                stream = stack.enter_context(gzip.GzipFile(fileobj=stream))
            yield _as_utf8(stream)


def find_sources(paths: Iterable[str]) -> list[Source]:
    """Every file, once. A name that matches nothing is an error before anything is read."""
    names: dict[str, None] = {}
    for path in paths:
        found = _list_s3(path) if path.startswith("s3://") else _list_local(path)
        if not found:
            raise InputError(
                f"No trace files at {path}. Name a file, a glob, or a folder with {', '.join(_SUFFIXES)} files."
            )
        names.update(dict.fromkeys(found))
    return [Source(name) for name in names]


def _list_local(pattern: str) -> list[str]:
    named = Path(pattern).expanduser()
    matches = [named] if named.exists() else sorted(map(Path, glob.glob(str(named), recursive=True)))  # noqa: PTH207
    files: list[Path] = []
    for match in matches:
        if not match.is_dir():
            files.append(match)
            continue
        # Skipping hidden folders keeps a workload's own `.mera` out when its folder is named.
        visible = (p for p in match.rglob("*") if not any(s[0] == "." for s in p.relative_to(match).parts))
        files += sorted(p for p in visible if p.is_file() and p.suffix.lower() in _SUFFIXES)
    return list(map(str, files))


@contextmanager
def _s3(url: str) -> Iterator[tuple[Any, str, str]]:
    import boto3
    from botocore.exceptions import BotoCoreError, ClientError

    bucket, _, key = url.removeprefix("s3://").partition("/")
    try:
        yield boto3.client("s3"), bucket, key
    except (BotoCoreError, ClientError) as error:
        raise MeraError(f"{url} can't be read: {brief(error)}. Check the name and your AWS settings.") from error


def _list_s3(url: str) -> list[str]:
    with _s3(url) as (client, bucket, prefix):
        pages = client.get_paginator("list_objects_v2").paginate(Bucket=bucket, Prefix=prefix)
        keys = [item["Key"] for page in pages for item in page.get("Contents", ())]
    wanted = [prefix] if prefix in keys and prefix[-1] != "/" else [k for k in keys if k.endswith(_SUFFIXES)]
    return [f"s3://{bucket}/{key}" for key in wanted]


def _download(url: str) -> IO[bytes]:
    file = tempfile.TemporaryFile()  # noqa: SIM115
    with _s3(url) as (client, bucket, key):
        shutil.copyfileobj(client.get_object(Bucket=bucket, Key=key)["Body"], file)
    file.seek(0)
    return file


def _as_utf8(stream: Any) -> IO[bytes]:
    head = stream.peek(4)[:4]
    if head.startswith(codecs.BOM_UTF8):
        stream.read(3)
    elif head[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE):
        return io.BufferedReader(_Recoded(stream, "utf-16"))
    elif head[:2].count(0) == 1 and head[2:].count(0) == 1:
        return io.BufferedReader(_Recoded(stream, "utf-16-le" if head[0] else "utf-16-be"))
    return cast("IO[bytes]", stream)


class _Recoded(io.RawIOBase):
    def __init__(self, stream: IO[bytes], encoding: str) -> None:
        # A broken character passes through as invalid UTF-8, and so costs only its own line.
        self._decoder = codecs.getincrementaldecoder(encoding)("surrogatepass")
        self._stream = stream

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = b""
        while not data and (raw := self._stream.read(len(buffer) // 2 - 4)):
            data = self._decoder.decode(raw).encode("utf-8", "surrogatepass")
        buffer[: len(data)] = data
        return len(data)
