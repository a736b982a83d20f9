"""Turn what was read into the lake's rows. This is the one place where redaction happens."""

import math
from collections import Counter
from datetime import UTC, datetime
from typing import Any

import orjson

from mera.core.chat import Request, text_of
from mera.core.lenient_json import as_name, as_text
from mera.core.slices import Usage
from mera.core.values import Json, digest, dumps, parse_container
from mera.ingest.files.entry import EXCERPT_BYTES
from mera.ingest.identity import conversation_names, is_random, link_of
from mera.ingest.records import Action, Call, Feedback, Origin, Rejected
from mera.lake.tapes import Link, named_tape
from mera.privacy.detection import Kind, Screen
from mera.privacy.redaction import Redactor
from mera.providers.answers import is_students
from mera.signatures.matching import Prompt
from mera.signatures.tools import Frame


class RowMaker:
    def __init__(self, redactor: Redactor) -> None:
        self.redactor = redactor
        self._now = datetime.now(UTC)
        self._screen = Screen(redactor.kinds)
        self._last_tools: tuple[object, bytes] = None, b""
        self._replaced: set[Kind] = set()
        self._repeats: Counter[str] = Counter()

    @classmethod
    def of_redacted(cls, kinds: set[Kind]) -> "RowMaker":
        """For what was redacted on its way to the journal. A second pass would give stand-ins for stand-ins."""
        maker = cls(Redactor(b"", frozenset()))
        maker._replaced = kinds
        return maker

    def linked(self, call: Call) -> tuple[Link, Json]:
        tools, (last, spelled) = call.request.body.get("tools"), self._last_tools
        frame = Frame.of(call.request, (), spelled if tools is last else b"")
        self._last_tools = tools, frame.tools
        link = link_of(call, frame)
        return link, self._row(link.id, call, frame)

    def _row(self, id: str, call: Call, frame: Frame) -> Json:
        request, origin, usage = call.request, call.origin, usage_or_estimate(call, frame)
        # The tools are most of a request, and the same from call to call. They are written and searched once.
        (rest := request.body.copy()).pop("tools", None)
        body, output, screen = orjson.dumps(rest), orjson.dumps(call.output), self._screen
        if self.redactor.kinds and (screen.in_repeated(frame.tools) or screen.in_call(body + output)):
            request, output = self._redacted(request, output)
            body, prompt = orjson.dumps(request.body), Prompt.of(request, self.redactor.kinds)
        else:
            body = b'%b,"tools":%b}' % (body[:-1], frame.tools) if frame.tools else body
            prompt = Prompt.of(request, self._replaced, None if self._replaced else frame)
        row = {
            "id": id,
            "timestamp": origin.timestamp or origin.conversation_time,
            "source": origin.source,
            "model": call.model,
            "api": call.request.api,
            "served_by": "student" if is_students(origin.response_id, call.model, call.output) else "teacher",
            "request": body,
            "output": output,
            "input_tokens": usage.input_tokens,
            "cached_tokens": usage.cached_tokens,
            "cache_write_tokens": usage.cache_write_tokens,
            "output_tokens": usage.output_tokens,
            "usage_estimated": usage.estimated,
            "defect": call.defect,
            "prompt_id": prompt.id,
            "frame": prompt.frame,
            "instructions": prompt.instructions,
            "user_lines": prompt.user_lines,
            "tool_names": frame.tool_names,
            "response_id": origin.response_id,
            "span": _span(origin),
            "retries": origin.retries,
        }
        return row | self._episode(origin.episode) if origin.episode else row

    def _episode(self, fields: Json) -> Json:
        names = {key: value for key, value in fields.items() if isinstance(value, str)}
        if not self.redactor.may_change(orjson.dumps(names)):
            return fields
        return fields | dict(zip(names, self.redactor.redact([*names.values()]), strict=True))

    def _redacted(self, request: Request, output: bytes) -> tuple[Request, bytes]:
        rest = {key: value for key, value in request.body.items() if key != "messages"}
        messages, said, others = self.redactor.redact([dumps(request.messages), output.decode(), dumps(rest)], apart=1)
        return Request({"messages": orjson.loads(messages), **orjson.loads(others)}), said.encode()

    def rejected(self, item: Rejected) -> Json:
        # More is searched than is kept, so that the cut can't leave half of a secret that is no longer known as one.
        reason, text = self.redactor.redact([item.reason, item.text[: 2 * EXCERPT_BYTES]])
        asked, parent, _ = conversation_names(item.request.messages) if item.request else (None, None, None)
        # Not named by its place, so that it is known again in a file that was moved or added to.
        content = digest([_about(item.origin), item.text[:EXCERPT_BYTES] or item.reason])
        self._repeats[content] += 1
        return self._whereabouts(item.origin) | {
            "id": digest([content, self._repeats[content]]),
            "reason": reason,
            "text": text[:EXCERPT_BYTES],
            "asked": asked if item.failed else None,
            "parent": parent or asked,
            "previous_response": as_name(item.request.body.get("previous_response_id")) if item.request else None,
        }

    def feedback(self, item: Feedback) -> Json:
        origin = item.origin
        name, value, comment = self.redactor.redact([item.name, as_text(item.value), item.comment or ""])
        return self._whereabouts(origin) | {
            "id": digest([_about(origin), item.name, item.value, item.comment]),
            "span": _span(origin),
            "name": name,
            "score": _score(item.value),
            "value": value,
            "comment": comment or None,
            "call": item.call,
            **({"tape": item.tape, "tape_id": named_tape(item.tape)} if item.tape else {}),
        }

    def action(self, item: Action) -> Json:
        """It has one id, whether the agent sent it to the gateway or its tape's file is ingested."""
        arguments, result = self.redactor.redact([item.arguments, item.result])
        where, response = self._whereabouts(item.origin), item.origin.response_id or ""
        return where | {
            "id": digest(["action", where["tape_id"], item.step]),
            "call": response if is_random(response) else None,
            **{"step": item.step, "library": item.library, "program": item.program, "tool": item.tool},
            **{"arguments": arguments, "result": result},
        }

    def _whereabouts(self, origin: Origin) -> Json:
        return {
            "source": origin.source,
            "timestamp": origin.timestamp,
            "ingested_at": self._now,
            "tape_id": origin.tape_name and named_tape(origin.tape_name),
            "trace": origin.trace_id and named_tape(origin.trace_id),
        }


def _about(origin: Origin) -> list[str | None]:
    return [
        origin.tape_name,
        origin.trace_id,
        origin.span_id,
        origin.timestamp.isoformat() if origin.timestamp else None,
    ]


def _span(origin: Origin) -> str | None:
    return origin.span_id and digest([origin.trace_id, origin.span_id])


def _score(value: Any) -> float | None:
    try:
        score = float({"true": 1, "false": 0}.get(value.lower(), value) if isinstance(value, str) else value)
    except (TypeError, ValueError):
        return None
    return score if math.isfinite(score) else None


def usage_or_estimate(call: Call, frame: Frame) -> Usage:
    """Missing usage is estimated from the text's length and marked, so that no call looks free."""
    return call.usage or Usage.estimate(sum(map(_chars, call.request.messages)) + len(frame.tools), _chars(call.output))


def _chars(message: Json) -> int:
    size = len(message["role"]) + len(text_of(message))
    for call in message.get("tool_calls", ()):
        # Formats differ in how they space the same arguments.
        text = call["function"]["arguments"]
        parsed = parse_container(text) if " " in text or "\\" in text else None
        size += len(call["function"]["name"]) + len(text if parsed is None else dumps(parsed))
    return size
