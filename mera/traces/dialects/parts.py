"""The pieces of one message: text, tool calls, tool results, thoughts and media."""

import hashlib
from dataclasses import dataclass, field
from typing import Any

from mera.core.chat import MalformedError
from mera.core.values import Json
from mera.traces.loose import as_name, as_object, as_text, at, first

_TEXT = ("text", "input_text", "output_text", "refusal")
_THOUGHTS = ("thinking", "redacted_thinking", "reasoning")
_CALLS = ("tool_use", "tool_call", "tool-call", "function_call")
_RESULTS = ("tool_result", "tool_call_response", "tool-result", "function_call_output", "custom_tool_call_output")
# Gemini and Bedrock name a part by its one key, where the others give it a `type`.
_KEYED = {
    "functionCall": "tool_call",
    "function_call": "tool_call",
    "toolUse": "tool_call",
    "functionResponse": "tool_result",
    "function_response": "tool_result",
    "toolResult": "tool_result",
    "reasoningContent": "reasoning",
    "cachePoint": "reasoning",
}
_MEDIA = ("image", "audio", "video", "file", "document", "blob", "uri", "inline", "binary")
_INLINE_FIELDS = ("data", "bytes", "base64", "file_data", "content", "result")


@dataclass(slots=True)
class Parts:
    content: list[Json] = field(default_factory=list)
    """Text, and whatever else the model read or made, in order."""
    calls: list[Json] = field(default_factory=list)
    results: list[Json] = field(default_factory=list)
    """As whole tool messages."""
    thoughts: list[str] = field(default_factory=list)

    def add(self, part: Any) -> None:
        if not isinstance(part, dict):
            self._add_text(part)
            return
        kind = part.get("type") or part.get("part_kind")
        if kind is None and (key := next((key for key in _KEYED if part.get(key)), None)):
            kind, part = _KEYED[key], as_object(part[key])
        if kind in _THOUGHTS or part.get("thought") is True:
            if isinstance(thought := first(part, "thinking", "content", "text", "reasoning"), str):
                self.thoughts.append(thought)
        elif kind in _TEXT or (kind is None and part.get("text") is not None):
            self._add_text(first(part, "text", "content", "refusal"))
        elif kind in _CALLS:
            self.calls.append(tool_call(part))
        elif kind in _RESULTS:
            self.results.append(_tool_result(part))
        elif kind is None and "json" in part:
            self._add_text(part["json"])
        else:
            self.content.append(_reference(part))

    def _add_text(self, value: Any) -> None:
        if text := as_text(value):
            self.content.append({"type": "text", "text": text})

    def flat_content(self, role: str = "user") -> str | list[Json]:
        """Text alone is a string, however the source cut it up. A model's blocks are pieces of one text."""
        if all(part["type"] == "text" for part in self.content):
            return ("" if role == "assistant" else "\n").join(part["text"] for part in self.content)
        return self.content


def parts_of(content: Any) -> Parts:
    parts = Parts()
    if isinstance(content, list) and all(map(_is_part, content)):
        for part in content:
            parts.add(part)
    else:  # Data, such as the rows that a tool returned.
        parts.add(as_text(content))
    return parts


def _is_part(value: Any) -> bool:
    if not isinstance(value, dict):
        return isinstance(value, str)
    named = isinstance(value.get("type") or value.get("part_kind"), str)
    return named or any(key in _KEYED or key in ("text", "json") or key.startswith(_MEDIA) for key in value)


def tool_call(call: Any) -> Json:
    call = as_object(call)
    function = as_object(call.get("function") or call.get("custom")) or call
    name = function.get("name") or first(function, "toolName", "tool_name", "tool.name")
    if not isinstance(name, str):
        raise MalformedError("a tool call has no function name")
    arguments = function.get("arguments")
    if not arguments or type(arguments) is not str:
        arguments = as_text(first(function, "arguments", "args", "input", "parameters", "tool.args") or {})
    id = as_name(call.get("call_id") or call.get("id") or first(call, "toolCallId", "toolUseId", "tool_call_id"))
    return {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}


def _tool_result(part: Json) -> Json:
    id = as_name(first(part, "tool_use_id", "call_id", "toolCallId", "toolUseId", "id"))
    result = next((part[key] for key in ("content", "response", "result", "output") if part.get(key) is not None), "")
    return {"role": "tool", "tool_call_id": id, "content": result_content(result)}


def result_content(result: Any) -> str | list[Json]:
    """A tool's result. Rows of data may have a `type` of their own, so only text and media count as parts."""
    kinds = [part.get("type") or (len(part) == 1 and next(iter(part))) for part in map(as_object, _items(result))]
    if kinds and all(kind in _TEXT or kind == "json" or _is_media(kind) for kind in kinds):
        return parts_of(result).flat_content()
    return as_text(result)


def _items(value: Any) -> list[Any]:
    return value if isinstance(value, list) else []


def _is_media(kind: Any) -> bool:
    return kind in ("image", "image_url", "input_image", "input_audio", "audio", "input_file", "document")


def _reference(part: Json) -> Json:
    """A part that is not text. Inline bytes give way to their hash: they are large, and can't be redacted."""
    kind, source = as_name(part.get("type")) or next(iter(part), "unknown"), as_object(part.get("source"))
    if "image" in kind or part.get("modality") == "image":
        url = at(part, "image_url", "url") or at(part, "image", "image", "url") or at(part, "image", "url")
        url = url or first(part, "image_url", "url", "uri", "image") or source.get("url")
        if data := source.get("data") or first(part, "base64", "data", "content"):
            url = f"data:{source.get('media_type') or part.get('mime_type')};base64,{data}"
        if isinstance(url, str):
            return {"type": "image_url", "image_url": {"url": _without_bytes(url, "url")}}
    fields = {key: value for key, value in part.items() if key not in ("text", "cache_control") and value is not None}
    return {**_without_bytes(fields, ""), "type": kind}


def _without_bytes(value: Any, key: str) -> Any:
    if isinstance(value, dict):
        return {name: _without_bytes(item, name) for name, item in value.items()}
    if isinstance(value, list):
        return [_without_bytes(item, key) for item in value]
    if isinstance(value, str) and value.startswith("data:") and ";base64," in value[:200]:
        head, _, data = value.partition(";base64,")
        return f"{head};sha256,{_hash(data)}"
    if isinstance(value, str) and key in _INLINE_FIELDS and len(value) > 71 and " " not in value:
        return f"sha256:{_hash(value)}"
    return value


def _hash(data: str) -> str:
    return hashlib.sha256(data.encode()).hexdigest()
