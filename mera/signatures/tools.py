"""The tools that a request offers, in no order, and those that a signature takes."""

from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import permutations
from typing import Any

import orjson

from mera.core.chat import Request
from mera.core.lenient_json import as_object, at
from mera.core.stored import Record
from mera.core.values import Json, digest, dumps
from mera.privacy.detection import Kind, masked

_DEFAULTS: dict[str, Any] = {"tool_choice": "auto", "parallel_tool_calls": True, "response_format": {"type": "text"}}
_MAX_REORDERED = 6
_NO_ARGUMENTS: tuple[Json, ...] = ({}, {"type": "object"}, {"type": "object", "properties": {}})
"""Chat completions may leave such a schema out, and Anthropic's API may not."""


@dataclass(frozen=True)
class Offer:
    """A frame, without the order of its tools."""

    settings: str
    """A hash of the fields that shape the answer."""
    tools: frozenset[tuple[str, str]]
    """Each one's name, and a hash of its definition."""


@dataclass(frozen=True, eq=False)
class Frame:
    """The tools, and the fields that shape the answer."""

    tools: bytes
    """As JSON."""
    _settings: bytes
    _redacted: frozenset[Kind]

    @classmethod
    def of(cls, request: Request, redacted: Collection[Kind] = (), tools: bytes = b"") -> "Frame":
        """A caller that has the request's `tools` from another frame saves writing them again."""
        get = request.body.get
        tools = tools or (orjson.dumps(listed) if (listed := get("tools")) else b"")
        return _frame(tools, orjson.dumps([*map(get, _DEFAULTS)]), frozenset(redacted))

    @cached_property
    def id(self) -> str:
        """The same whether or not a format spells the defaults out. It heeds the tools' order, as stored ids do."""
        return _name(self._with(_plain(self._listed())), self._redacted)

    @cached_property
    def tool_names(self) -> tuple[str, ...]:
        return tuple(tool["function"]["name"] for tool in self._listed() if tool.get("function"))

    @cached_property
    def offer(self) -> Offer:
        tools = frozenset(_named_tool(orjson.dumps(tool), self._redacted) for tool in self._listed())
        return Offer(_name(_in_any_api(self._with([])), self._redacted)[:12], tools)

    @cached_property
    def ids_in_any_order(self) -> frozenset[str]:
        """For a signature that stored only a frame's id. A longer list has too many orders to try."""
        listed = _plain(self._listed())
        if not 1 < len(listed) <= _MAX_REORDERED:
            return frozenset([self.id])
        if listed != (in_order := sorted(listed, key=dumps)):  # All orders share the work.
            return _frame(orjson.dumps(in_order), self._settings, self._redacted).ids_in_any_order
        # Masking is slow, and changes few lists.
        kinds = self._redacted if self.id != _name(self._with(listed), frozenset()) else frozenset()
        return frozenset(_name(self._with([*order]), kinds) for order in permutations(listed))

    def _listed(self) -> list[Json]:
        listed: list[Json] = orjson.loads(self.tools or b"[]")
        return listed

    def _with(self, tools: list[Json]) -> Json:
        given = zip(_DEFAULTS.items(), orjson.loads(self._settings), strict=True)
        fields = {field: value for (field, default), value in given if value not in (None, default)}
        return fields | ({"tools": tools} if tools else {})


_frame = lru_cache(256)(Frame)


def _plain(tools: list[Json]) -> list[Json]:
    for function in (tool["function"] for tool in tools if tool.get("function")):
        # Many tracers don't record `strict`, and the schema check holds the student to the schema either way.
        function.pop("strict", None)
        if not function.get("description"):
            function.pop("description", None)
    return tools


def _in_any_api(settings: Json) -> Json:
    """Anthropic's API gives an answer's schema no name and no `strict`."""
    if not (spec := as_object(at(settings, "response_format", "json_schema"))):
        return settings
    said = {key: value for key, value in spec.items() if value and key not in ("name", "strict")}
    return settings | {"response_format": {"type": "json_schema", "json_schema": said}}


def _name(value: Json, redacted: frozenset[Kind]) -> str:
    text = dumps(value) if redacted else ""
    hidden = masked(text, redacted)
    return digest(value if hidden == text else hidden)


@lru_cache(4096)
def _named_tool(text: bytes, redacted: frozenset[Kind]) -> tuple[str, str]:
    (tool,) = _plain([orjson.loads(text)])
    if (function := tool.get("function")) and function.get("parameters") in _NO_ARGUMENTS:
        function.pop("parameters", None)
    name = tool["function"]["name"] if tool.get("function") else tool.get("type")
    return str(name), _name(orjson.loads(orjson.dumps(tool, option=orjson.OPT_SORT_KEYS)), redacted)[:12]


class ToolSet(Record, frozen=True):
    """The offers that a signature takes. Each tool is its name and a hash of its definition."""

    settings: str
    always: tuple[tuple[str, str], ...] = ()
    sometimes: tuple[tuple[str, str], ...] = ()

    @classmethod
    def of(cls, offers: Collection[Offer]) -> "ToolSet":
        (settings,), lists = {offer.settings for offer in offers}, [offer.tools for offer in offers]
        always = frozenset.intersection(*lists)
        sometimes = frozenset.union(*lists) - always
        return cls(settings=settings, always=tuple(sorted(always)), sometimes=tuple(sorted(sometimes)))

    def takes(self, offer: Offer) -> bool:
        least, most = self._limits
        return offer.settings == self.settings and least <= offer.tools <= most

    @property
    def names(self) -> list[str]:
        return sorted(name for name, _ in (*self.always, *self.sometimes))

    @cached_property
    def _limits(self) -> tuple[frozenset[tuple[str, str]], frozenset[tuple[str, str]]]:
        return frozenset(self.always), frozenset(self.always + self.sometimes)
