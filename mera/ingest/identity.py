"""Name a call, and each point in its conversation, so that its other records and its neighbours can be found.

Names are taken before redaction, so that changing what is redacted never makes an old call look new.
"""

import re
from functools import lru_cache

from mera.core.chat import INSTRUCTION_ROLES, gist
from mera.core.values import Json, digest
from mera.ingest.records import Call
from mera.lake.tapes import Link, named_tape
from mera.providers.thoughts import thought_apart
from mera.signatures.tools import Frame

_RANDOM = re.compile(r"[A-Za-z0-9]{16}|[0-9a-f]{8}-[0-9a-f]{4}-")
_REMEMBERED_CHARS = 4096


def is_random(id: str) -> bool:
    """Providers' ids are. Mocks and converters count from `call_0`, so theirs say nothing across records."""
    return (len(id) >= 16 and id.isascii() and id[-16:].isalnum()) or _RANDOM.search(id) is not None


def link_of(call: Call, frame: Frame) -> Link:
    origin, messages, output = call.origin, call.request.messages, call.output
    asked, parent, cites = conversation_names(messages)
    end = name_after(asked, output)
    issued = issued_id(output)
    # The content is part of every id, because mocks and some proxies give every response the same one.
    if issued:
        anonymous = digest([issued, end])
    elif origin.response_id and not origin.timestamp:
        anonymous = None
    else:
        time = origin.timestamp and origin.timestamp.isoformat()
        anonymous = digest([time, origin.tape_name, call.request.instructions, frame.id, end])
    if not origin.response_id:
        id, alias = str(anonymous), None
    elif is_random(origin.response_id):
        id, alias = digest([origin.response_id, end]), anonymous
    else:
        id = digest([origin.response_id, origin.tape_name, call.request.instructions, frame.tool_names, end])
        alias = anonymous
    tape_id = named_tape(origin.tape_name) if origin.tape_name else None
    trace = named_tape(origin.trace_id) if origin.trace_id else None
    return Link(id, end, parent, asked, len(messages), tape_id, alias, trace, issued, cites)


def issued_id(answer: Json) -> str | None:
    id = answer["tool_calls"][0]["id"] if "tool_calls" in answer else None
    return id if id and is_random(id) else None


def name_after(name: str, message: Json) -> str:
    """Each call of a conversation repeats the messages before it, so the usual ones are named once."""
    content, calls = message.get("content"), message.get("tool_calls")
    if not calls and type(content) is str and len(content) <= _REMEMBERED_CHARS:
        return _name_after(name, message["role"], content)
    if calls and content is None and len(calls) == 1:
        tool, arguments = calls[0]["function"]["name"], calls[0]["function"]["arguments"]
        if type(tool) is type(arguments) is str and len(arguments) <= _REMEMBERED_CHARS:
            return _name_after(name, message["role"], None, tool, arguments)
    return digest([name, gist(message)])


@lru_cache(2048)
def _name_after(name: str, role: str, content: str | None, tool: str | None = None, arguments: str = "") -> str:
    calls = () if tool is None else ({"function": {"name": tool, "arguments": arguments}},)
    return digest([name, gist({"role": role, "content": content, "tool_calls": calls})])


def conversation_names(messages: list[Json]) -> tuple[str, str | None, str | None]:
    """The name of the whole, its name after the last assistant message, and the last tool call's id."""
    name, parent, cites = "", None, None
    for message in messages:
        role = message["role"]
        # Instructions are left out: many agents put the current time in them.
        if role in INSTRUCTION_ROLES or (role == "assistant" and not (message["content"] or "tool_calls" in message)):
            continue
        if role == "assistant" and message["content"]:  # A client may send it back with its thought or without.
            message = thought_apart(message, messages)
        name = name_after(name, message)
        if role == "assistant":
            parent = name
            cites = message["tool_calls"][0]["id"] if "tool_calls" in message else cites
    return name, parent, cites if cites and is_random(cites) else None
