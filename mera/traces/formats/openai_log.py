"""OpenAI chat completion logs: `{"request": ..., "response": ...}`, one call per record."""

from collections.abc import Iterator
from typing import Any

from mera.core.chat import MalformedError, Reply, clean_message, clean_request
from mera.core.slices import Usage
from mera.core.values import Json, dumps, parse_container
from mera.traces.calls import Call, parse_time

_TAPE_FIELDS = ("tape_id", "conversation_id", "session_id", "thread_id")
_DEFECTS = {"length": "cut off at the token limit", "content_filter": "cut off by a content filter"}
_MAX_TOKENS = 2**31


def recognises(record: Json) -> bool:
    return "request" in record or "response" in record


def read(record: Json) -> Iterator[Call]:
    request = clean_request(_body(record, "request"))
    response = _body(record, "response")
    if error := response.get("error"):
        raise MalformedError(f"the call failed, so there is no answer: {dumps(error)[:200]}")
    choices = response.get("choices")
    choice = choices[0] if isinstance(choices, list) and choices and isinstance(choices[0], dict) else {}
    if not isinstance(choice.get("message"), dict):
        raise MalformedError("no assistant message, so there is nothing to learn from")
    output = clean_message({**choice["message"], "role": "assistant"}, "choices[0].message")
    defect = _DEFECTS.get(str(choice.get("finish_reason")))
    if Reply.from_message(output) == Reply():
        defect = defect or ("refused" if output.get("refusal") else "empty")
    yield Call(
        request,
        output,
        model=_name(response.get("model") or request.body.get("model")),
        response_id=_name(response.get("id")),
        timestamp=parse_time(record.get("timestamp")) or parse_time(response.get("created")),
        usage=_usage(response.get("usage")),
        tape_name=_tape_name(record, record.get("metadata"), request.body.get("metadata")),
        defect=defect,
    )


def _body(record: Json, half: str) -> Json:
    """Loggers store a body as an object or as JSON text, bare or under `body`."""
    value = record.get(half)
    if isinstance(value, dict) and "body" in value:
        value = value["body"]
    if isinstance(value, str):
        value = parse_container(value)
    if not isinstance(value, dict):
        raise MalformedError(f"no `{half}` object, so there is nothing to learn from")
    return value


def _name(value: Any) -> str | None:
    return str(value) if isinstance(value, str | int) and value != "" else None


def _tape_name(*places: Any) -> str | None:
    names = (_name(place.get(field)) for place in places if isinstance(place, dict) for field in _TAPE_FIELDS)
    return next(filter(None, names), None)


def _usage(usage: Any) -> Usage | None:
    sent, received = _count(usage, "prompt_tokens"), _count(usage, "completion_tokens")
    # Proxies write zeros where they were told nothing.
    if not sent or not received:
        return None
    return Usage(sent, received, min(sent, _count(usage.get("prompt_tokens_details"), "cached_tokens")))


def _count(counts: Any, field: str) -> int:
    value = counts.get(field) if isinstance(counts, dict) else None
    if isinstance(value, str) and value.isdecimal() and len(value) < 10:
        return int(value)
    return int(value) if isinstance(value, int | float) and 0 < value < _MAX_TOKENS else 0
