"""Parse a log's lines without parsing the same tools again in each. They are often most of a line."""

import json
import secrets
from collections import deque
from contextlib import suppress
from typing import Any

import orjson

from mera.core.values import too_deep
from mera.ingest.files.entry import MAX_RECORD_VALUES, Entry
from mera.ingest.files.json_records import parse
from mera.ingest.sources import Source

_KEY = b'"tools":'
_MOST_LISTS, _MOST_BYTES = 32, 2**18
_LEARN_EVERY = 16
"""Of lines whose tools are not known. Learning is slow, and in some logs no list comes twice."""


class RepeatedTools:
    """Lines that spell their tools alike share one list, so nothing may change it."""

    def __init__(self) -> None:
        self._known: deque[tuple[bytes, list[Any]]] = deque(maxlen=_MOST_LISTS)
        self._mark = secrets.token_hex(16)
        self._spelled_mark = orjson.dumps(self._mark)
        self._misses = 0

    def parse(self, source: Source, line: int, raw: bytes) -> Entry:
        """Gives what `json_records.parse` does."""
        if len(raw) <= MAX_RECORD_VALUES and (start := raw.find(_KEY) + len(_KEY)) >= len(_KEY):
            for spelling, tools in self._known:
                if raw.startswith(spelling, start):
                    if record := self._around(raw[:start], tools, raw[start + len(spelling) :]):
                        return Entry(source, f"line {line}", record, raw)
                    break
            else:
                if not self._misses % _LEARN_EVERY:
                    self._learn(raw[start : start + _MOST_BYTES])
                self._misses += 1
        return parse(source, line, raw)

    def _around(self, before: bytes, tools: list[Any], after: bytes) -> Any:
        """A mark that no log can hold stands in for the list, and shows whether those were the request's tools."""
        text = b"".join((before, self._spelled_mark, after))
        try:
            record = orjson.loads(text)
            request = record.get("request", record)
            if request["tools"] != self._mark or too_deep(record, text):
                return None
        except (ValueError, KeyError, TypeError, AttributeError):
            return None
        request["tools"] = tools
        return record

    def _learn(self, rest: bytes) -> None:
        with suppress(ValueError, RecursionError):
            text = rest.decode(errors="surrogateescape")
            _, end = json.JSONDecoder().raw_decode(text, len(text) - len(text.lstrip(" ")))
            tools = orjson.loads(spelling := text[:end].encode())
            if type(tools) is list and not too_deep([[tools]], b"[[%b]]" % spelling):
                self._known.appendleft((spelling, tools))
