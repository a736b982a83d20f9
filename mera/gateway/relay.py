"""Pass the teacher's stream on, event by event.

Its ending is held back until the call has been recorded and is known to be whole. So a client that has seen an
ending has a call that is in the lake, and a stream that was cut short ends in an error.
"""

import re
from collections.abc import Iterable
from typing import Any, Literal

from mera.core.values import Json
from mera.gateway.actions import carries_a_call
from mera.gateway.errors import RequestError
from mera.gateway.replies import END, event
from mera.gateway.teacher import MAX_ANSWER_BYTES
from mera.traces.dialects.sse import DONE, EventParser
from mera.traces.dialects.streams import Stream
from mera.traces.loose import objects

_CUT = RequestError(502, "The teacher's stream ended before its answer did.")


class Relay:
    def __init__(
        self, *, is_chat: bool, choices: int = 1, tool_calls: Literal["ignore", "note", "hold"] = "ignore"
    ) -> None:
        """With "hold", the ending starts at the first piece of a tool call. Both it and "note" fill `call_events`."""
        self.call_events: list[Json] = []
        self._is_chat, self._tool_calls = is_chat, tool_calls
        self._parser, self._stream = EventParser(), Stream(choices)
        self._held: list[Json] = []
        self._head: Json = {}
        self._size = 0

    @property
    def is_ending(self) -> bool:
        """Whether no more of the answer is due. Token counts may still follow."""
        return self._stream.finished

    @property
    def is_over(self) -> bool:
        return self._stream.ended or bool(self._stream.error) or self._parser.damaged or self._size > MAX_ANSWER_BYTES

    @property
    def is_whole(self) -> bool:
        return self._stream.finished and not self._parser.damaged and self._size <= MAX_ANSWER_BYTES

    def feed(self, piece: bytes) -> bytes:
        """What can be sent now. An empty piece is the end of the teacher's body."""
        self._size += len(piece)
        if ready := self._take(self._parser.feed(piece) if piece else self._parser.close()):
            return ready
        # Long arguments take a while, and a client that heard nothing might give up.
        return b": waiting\n\n" if piece.startswith(b":") or (piece and self._is_holding_calls) else b""

    @property
    def _is_holding_calls(self) -> bool:
        return self._tool_calls == "hold" and bool(self.call_events)

    def _take(self, events: Iterable[Any]) -> bytes:
        ready = []
        for value in events:
            if self.is_over:
                break
            self._stream.add(value)
            if value == DONE:
                continue
            self._head = self._head if self._head.get("id") or not value.get("choices") else value
            if self._tool_calls != "ignore" and carries_a_call(value):
                self.call_events.append(value)
            is_held = self._held or self._is_holding_calls
            if is_held or self._stream.finished or self._stream.error or _announces_an_end(value):
                self._held.append(value)
            elif not self._is_chat or "choices" in value:
                ready.append(self._event(value))
        return b"".join(ready)

    def finish(self) -> tuple[Json, bytes]:
        """The response for the record, and the rest of the stream."""
        if not self.is_whole:
            error = self._stream.error
            body = _CUT.body | (
                {"error": error if isinstance(error, dict) else {"message": str(error)}} if error else {}
            )
            return self.so_far(), self.error_event(body)
        if not self._is_chat:
            return self._stream.response(), b"".join(map(self._event, self._held))
        head = {key: self._head.get(key) for key in ("id", "created", "model")} | {"object": "chat.completion.chunk"}
        before, after = ([head | {"choices": [choice]} for choice in choices] for choices in self._stream.complete())
        endings = [chunk for chunk in self._held if chunk.get("choices")]
        # The chunk with the reason may also open a call, and a call must be opened before it is added to.
        if before:
            reasons = [choice for chunk in endings for choice in objects(chunk["choices"]) if choice["finish_reason"]]
            after += [head | {"choices": [{**choice, "delta": {}}]} for choice in reasons]
            for choice in reasons:
                choice["finish_reason"] = None
        counts: list[Json] = [
            chunk | {"choices": []} for chunk in self._held if not chunk.get("choices") and "usage" in chunk
        ]
        return self._stream.response(), b"".join(map(event, [*endings, *before, *after, *counts])) + END

    def error_event(self, body: Json) -> bytes:
        return event(body, None if self._is_chat else "error")

    def so_far(self) -> Json:
        return self._stream.response(damaged=not self.is_whole)

    def _event(self, value: Json) -> bytes:
        name = None if self._is_chat else value.get("type")
        return event(value, name if isinstance(name, str) and re.fullmatch(r"[\w.]+", name) else None)


def _announces_an_end(value: Json) -> bool:
    """Of the answer, or of one of its choices."""
    return value.get("type") == "message_delta" or any(c.get("finish_reason") for c in objects(value.get("choices")))
