"""The short form in which the student writes a reply. It converts back exactly.

    find_order                 a tool call: its name, then one `key: value` line per argument;
    order_id: A-1042           a blank line starts the next call
    > approved                 text or JSON (the mark is left out where the request has no tools)
                               nothing at all: the student passes the call to the teacher

It takes about half the tokens of JSON, and tokens are most of the cost of training and replay.
"""

import re
from typing import Any

import orjson

from mera.core.chat import Reply, Request, ToolCall
from mera.core.values import Json, dumps, parse_container

_TEXT_MARK = "> "
_PLAIN_KEY = re.compile(r"[\w.$-]+")


def write_answer(request: Request, reply: Reply) -> str:
    """Prose that comes with tool calls is left out: the calls are the answer."""
    if reply.tool_calls:
        return "\n\n".join(_write_call(call, request.tools.get(call.name, {})) for call in reply.tool_calls)
    text = compact(reply.content)
    return _TEXT_MARK + text if text and request.tools else text


def read_answer(request: Request, text: str) -> Reply | None:
    """None where the text is not in the form."""
    if not text or not request.tools:
        return Reply(text)
    if text.startswith(_TEXT_MARK):
        return Reply(text.removeprefix(_TEXT_MARK))
    calls = [_read_call(block, request) for block in text.split("\n\n")]
    return None if None in calls else Reply(tool_calls=tuple(filter(None, calls)))


def compact(text: str) -> str:
    value = parse_container(text)
    return text.strip() if value is None else dumps(value)


def _write_call(call: ToolCall, schema: Json) -> str:
    arguments = call.parsed
    if arguments is None or not all(map(_PLAIN_KEY.fullmatch, arguments)):
        return f"{call.name}\n{compact(call.arguments)}"
    lines = (f"{key}: {_write_value(value, _is_string(schema, key))}" for key, value in arguments.items())
    return "\n".join([call.name, *lines])


def _read_call(block: str, request: Request) -> ToolCall | None:
    name, *lines = block.split("\n")
    if len(lines) == 1 and lines[0].startswith("{"):
        return ToolCall(name, lines[0])
    arguments: Json = {}
    for line in lines:
        key, separator, value = line.partition(": ")
        if not separator or key in arguments:
            return None
        arguments[key] = _read_value(value, _is_string(request.tools.get(name, {}), key))
    return ToolCall(name, dumps(arguments)) if name else None


def _is_string(schema: Json, key: str) -> bool:
    properties = schema.get("properties")
    field = properties.get(key) if isinstance(properties, dict) else None
    return isinstance(field, dict) and field.get("type") == "string"


def _write_value(value: Any, is_string: bool) -> str:
    bare = isinstance(value, str) and value != "" and value == value.strip() and "\n" not in value
    return str(value) if bare and _read_value(value, is_string) == value else dumps(value)


def _read_value(text: str, is_string: bool) -> Any:
    if is_string and not text.startswith('"') and text != "null":
        return text
    try:
        return orjson.loads(text)
    except orjson.JSONDecodeError:
        return text
