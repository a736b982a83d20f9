"""Server-sent events, as providers really send them."""

import re
from collections.abc import Iterator
from typing import Any

import orjson

from mera.core.values import too_deep

DONE = "[DONE]"
_MAX_LINES = 1000
STARTS_STREAM = re.compile(r"\s*(?:(?::|id:|retry:).*\s+)*(?:data|event):")


class EventParser:
    """Gives each event's JSON value as soon as it is whole, since some servers put no blank line after it."""

    def __init__(self) -> None:
        self.damaged = False
        """Whether some event's data was not JSON, so that a piece of the answer may be lost."""
        self._rest = self._data = b""
        self._lines, self._is_error = 0, False

    def feed(self, piece: bytes) -> Iterator[Any]:
        lines = (self._rest + piece).splitlines(keepends=True)
        # A final "\r" may be half of a "\r\n", so its line waits for the next piece.
        self._rest = b"" if not lines or lines[-1].endswith(b"\n") else lines.pop()
        for line in lines:
            yield from self._line(line.strip())

    def close(self) -> Iterator[Any]:
        rest, self._rest = self._rest, b""
        yield from self._line(rest.strip())
        yield from self._line(b"")

    @property
    def pending_bytes(self) -> int:
        return len(self._rest) + len(self._data)

    def _line(self, line: bytes) -> Iterator[Any]:
        line = line.removeprefix(b"\xef\xbb\xbf")
        if not line:
            self.damaged |= bool(self._data)
            self._data, self._is_error = b"", False
        elif line.startswith(b"event:"):
            self._is_error = line[6:].strip() == b"error"
        elif line.startswith(b"error:") or (self._is_error and line.startswith(b"data:") and b'"error"' not in line):
            yield {"error": {"message": line.partition(b":")[2].strip().decode(errors="replace") or "error"}}
        elif line.startswith((b"data:", b"{")):  # Some servers send an error, or every chunk, as a bare line.
            data = line.removeprefix(b"data:").strip()
            if data == DONE.encode():
                yield DONE
                return
            self._data, self._lines = self._data + data, self._lines + 1 if self._data else 1
            if self._lines > _MAX_LINES:
                self.damaged, self._data = True, b""
            try:
                value = orjson.loads(self._data)
            except orjson.JSONDecodeError:
                return
            if too_deep(value, self._data):
                self.damaged = True
            elif isinstance(value, dict):
                yield value
            self._data = b""
