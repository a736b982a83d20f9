"""Split a source into JSON records: one per line, or pretty-printed, or the items of an array."""

import re
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import IO, Any

import orjson

from mera.core.values import MAX_NESTING, too_deep
from mera.traces.sources import Source

MAX_RECORD_BYTES = 64 * 2**20
_EXCERPT_BYTES = 2**16
_BOM = b"\xef\xbb\xbf"
_JSON_START = re.compile(rb"\s*(?:[{\],]|\[\s*(?:[{\]]|$))")
# Strings are matched so as to skip them. One that was cut short runs to the end of its line.
_BRACES = re.compile(rb'"(?:[^"\\]++|\\.)*+"?|[{}]')


@dataclass(frozen=True)
class Entry:
    """A record's value, or the problem that kept it from having one."""

    line: int
    raw: bytes
    value: Any = None
    problem: str | None = None

    @property
    def excerpt(self) -> str:
        return self.raw[:_EXCERPT_BYTES].decode("utf-8", "backslashreplace").strip()


def read_entries(source: Source) -> Iterator[Entry]:
    """Never raises for what a file holds: damage is an entry with a problem, and costs only itself."""
    line = 0
    try:
        with source.open() as stream:
            for entry in _entries(stream):
                line = entry.line
                yield entry
    except (EOFError, OSError, zlib.error) as error:
        yield Entry(line + 1, b"", problem=f"the file is damaged from here on ({error})")


def _entries(stream: IO[bytes]) -> Iterator[Entry]:
    scanner = _Scanner()
    number = 0
    while raw := stream.readline(MAX_RECORD_BYTES + 1):
        number += 1
        if len(raw) > MAX_RECORD_BYTES:
            yield from scanner.abandon()
            yield _oversized(number, raw)
            while raw and not raw.endswith(b"\n"):
                raw = stream.readline(2**20)
            continue
        raw = raw.removeprefix(_BOM)  # Files joined with `cat` have one at each seam.
        if scanner.is_open and not (raw[:1] == b"{" and scanner.was_cut_before(raw)):
            yield from scanner.feed(number, raw)
            continue
        yield from scanner.abandon()
        if raw.strip():
            entry = _parse(number, raw)
            if isinstance(entry.value, dict) or not _JSON_START.match(raw):
                yield entry
            else:
                yield from scanner.feed(number, raw)
    yield from scanner.abandon()


class _Scanner:
    """Finds the objects in lines that are not one each. The brackets and commas between them are passed over."""

    def __init__(self) -> None:
        self._pieces: list[bytes] = []
        self._depth = self._line = self._size = 0

    @property
    def is_open(self) -> bool:
        return self._depth > 0

    def was_cut_before(self, line: bytes) -> bool:
        """Whether a line that starts with a brace is the next record, rather than part of the open one."""
        return len(line.strip(b" \t\r\n{},")) > 0 or self._pieces[0].strip() != b"{"

    def feed(self, number: int, line: bytes) -> Iterator[Entry]:
        start = 0
        for mark in _BRACES.finditer(line):
            if mark[0] == b"{":
                if not self._depth:
                    yield from _junk(number, line[start : mark.start()])
                    start, self._line = mark.start(), number
                self._depth += 1
            elif mark[0] == b"}" and self._depth:
                self._depth -= 1
                if not self._depth:
                    self._keep(line[start : mark.end()])
                    start = mark.end()
                    yield self._take()
        if self._depth:
            self._keep(line[start:])
        else:
            yield from _junk(number, line[start:])

    def abandon(self) -> Iterator[Entry]:
        if self._depth:
            yield self._take()

    def _keep(self, piece: bytes) -> None:
        if self._size <= MAX_RECORD_BYTES:
            self._pieces.append(piece)
        self._size += len(piece)

    def _take(self) -> Entry:
        raw, size = b"".join(self._pieces), self._size
        self._pieces, self._depth, self._size = [], 0, 0
        return _oversized(self._line, raw) if size > MAX_RECORD_BYTES else _parse(self._line, raw)


def _junk(number: int, text: bytes) -> Iterator[Entry]:
    if text.strip(b" \t\r\n[],"):
        yield Entry(number, text, problem="not a JSON object")


def _oversized(number: int, raw: bytes) -> Entry:
    problem = f"over the limit of {MAX_RECORD_BYTES // 2**20} MiB for a record or a line; write one call per line"
    return Entry(number, raw[:_EXCERPT_BYTES], problem=problem)


def _parse(line: int, raw: bytes) -> Entry:
    try:
        value = orjson.loads(raw)
    except orjson.JSONDecodeError as error:
        return Entry(line, raw, problem=f"not valid JSON ({error.msg})")
    if too_deep(value, raw.count(b"{") + raw.count(b"[")):
        return Entry(line, raw, problem=f"nested more than {MAX_NESTING} levels deep")
    return Entry(line, raw, value)
