"""Find the tool calls in a teacher's answer, in any of the three APIs.

The lake's reader keeps one choice and passes over what it doesn't know. A client may act on any of it.
"""

from collections.abc import Iterable, Sequence
from typing import Any

from mera.core.chat import MalformedError, Reply, ToolCall
from mera.core.values import Json
from mera.traces.dialects.parts import tool_call
from mera.traces.loose import as_list, as_object, at, objects

_CALLS = ("function_call", "custom_tool_call", "tool_use")
_OPENINGS = ("content_block_start", "response.output_item.added")
_PIECES = ("response.function_call", "response.custom_tool_call")


def replies_in(answer: Json) -> list[Reply]:
    """The calls of each choice. Raises MalformedError for a call with no name."""
    groups = [_in_choice(choice) for choice in objects(answer.get("choices"))]
    return [_reply(calls) for calls in (*groups, _in_items(answer)) if calls]


def replies_in_stream(answer: Json, call_events: Sequence[Json]) -> list[Reply]:
    """A Responses stream gives each call twice, as an item and in its last event, and a client may use either."""
    replies = replies_in(answer)
    opened = sum(event.get("type") in _OPENINGS for event in call_events)
    if sum(len(reply.tool_calls) for reply in replies) < max(opened, bool(call_events)):
        raise MalformedError("the stream's answer lacks a call that its events had")
    items = [event["item"] for event in call_events if event.get("type") == "response.output_item.done"]
    return [*replies, _reply(items)]


def carries_a_call(event: Json) -> bool:
    """Whether a stream's event holds any part of one."""
    return bool(
        any(map(_in_choice, objects(event.get("choices"))))
        or any(at(event, key, "type") in _CALLS for key in ("item", "content_block"))
        or any(_in_items(as_object(event.get(key))) for key in ("response", "message"))
        or str(event.get("type")).startswith(_PIECES)
    )


def _in_choice(choice: Json) -> list[Any]:
    calls: list[Any] = []
    for message in (as_object(choice.get(key)) for key in ("message", "delta")):
        calls += filter(None, [*as_list(message.get("tool_calls")), message.get("function_call")])
    return calls


def _in_items(answer: Json) -> list[Json]:
    return [item for key in ("output", "content") for item in objects(answer.get(key)) if item.get("type") in _CALLS]


def _reply(calls: Iterable[Any]) -> Reply:
    functions = (tool_call(call)["function"] for call in calls)
    return Reply(tool_calls=tuple(ToolCall(function["name"], function["arguments"]) for function in functions))
