"""Split a source into JSON records: one per line, or pretty-printed, or the items of an array."""

import re
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import IO, Any

import orjson

from mera.traces.sources import Source

MAX_RECORD_BYTES = 64 * 2**20
MAX_NESTING = 100
_EXCERPT_BYTES = 2**16
_BOM = b"\xef\xbb\xbf"
_STRUCTURE = re.compile(rb'"(?:[^"\\\n]++|\\.)*+"|[\[\]{}]')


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
    # Lines that did not parse alone. They are one pretty-printed value, or damage.
    pending: list[bytes] = []
    size = number = 0
    while raw := stream.readline(MAX_RECORD_BYTES + 1):
        number += 1
        if size + len(raw) > MAX_RECORD_BYTES:
            problem = (
                f"over the limit of {MAX_RECORD_BYTES // 2**20} MiB for a record; write one call per line"
            )
            yield Entry(
                number - len(pending), (pending[0] if pending else raw)[:_EXCERPT_BYTES], problem=problem
            )
            while raw and not raw.endswith(b"\n"):
                raw = stream.readline(2**20)
            pending, size = [], 0
            continue
        raw = raw.removeprefix(_BOM)
        in_array = bool(pending) and pending[0].strip() == b"["
        if raw[:1] in b"{[" and not in_array:
            yield from _multiline(number - len(pending), pending)
            pending, size = [], 0
        if not pending:
            if raw.isspace() or not raw:
                continue
            entry = _parse(number, raw)
            if entry.problem is None:
                yield from _items(entry)
                continue
        pending.append(raw)
        size += len(raw)
    yield from _multiline(number + 1 - len(pending), pending)


def _multiline(first: int, lines: list[bytes]) -> Iterator[Entry]:
    if not lines:
        return
    whole = _parse(first, b"".join(lines))
    if whole.problem is None or lines[0].strip() == b"[":
        yield from _items(whole)
    elif lines[0].strip() == b"{":
        yield whole
    else:
        yield from (_parse(first + i, line) for i, line in enumerate(lines) if not line.isspace())


def _items(entry: Entry) -> Iterator[Entry]:
    """An array's items, each with its own line. An array that was cut short keeps its whole items."""
    raw = entry.raw
    if entry.problem is None and not (isinstance(entry.value, list) and entry.value):
        if entry.value != []:
            yield entry
        return
    depth = start = counted = 0
    line = entry.line
    for mark in _STRUCTURE.finditer(raw):
        if mark[0] in (b"{", b"["):
            depth += 1
            if depth == 2:
                start = mark.start()
                line, counted = line + raw.count(b"\n", counted, start), start
        elif mark[0] in (b"}", b"]"):
            depth -= 1
            if depth == 1:
                yield _parse(line, raw[start : mark.end()])
    if depth > 1:
        yield _parse(line, raw[start:])
    elif not start:
        yield entry


def _parse(line: int, raw: bytes) -> Entry:
    try:
        value = orjson.loads(raw)
    except orjson.JSONDecodeError as error:
        return Entry(line, raw, problem=f"not valid JSON ({error.msg})")
    if raw.count(b"{") + raw.count(b"[") > MAX_NESTING and _too_deep(value):
        return Entry(line, raw, problem=f"nested more than {MAX_NESTING} levels deep")
    return Entry(line, raw, value)


def _too_deep(value: Any) -> bool:
    level = [value] if isinstance(value, dict | list) else []
    for _ in range(MAX_NESTING):
        children = (c for v in level for c in (v.values() if isinstance(v, dict) else v))
        level = [child for child in children if isinstance(child, dict | list)]
        if not level:
            return False
    return True
