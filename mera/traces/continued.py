"""Responses API calls that send only their new input, and name the call before for the rest."""

from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import asdict, replace

from mera.core.chat import Request
from mera.core.slices import Usage
from mera.core.values import Json, dumps
from mera.traces.calls import Call, Origin, Rejected
from mera.traces.formats.conversations import MAX_MESSAGES
from mera.traces.shelf import Shelf
from mera.traces.times import parse_time

_PREVIOUS = "previous_response_id"
_NOT_HERE = f"the prompt is missing its history: ingest it together with the call that {_PREVIOUS} names"

Stored = Callable[[Collection[str]], Iterable[tuple[str, list[Json]]]]
"""Gives the conversations after those responses that it has."""


def is_chained(call: Call) -> bool:
    return _PREVIOUS in call.request.body or (call.origin.response_id or "").startswith("resp")


class Continuations:
    def __init__(self) -> None:
        self._histories, self._waiting = Shelf(), Shelf()

    def holds(self, call: Call) -> bool:
        """Whether the call must wait for the one before it. If it need not, its prompt is now whole."""
        body = call.request.body
        if _PREVIOUS in body:
            previous = str(body[_PREVIOUS])
            history = self._histories.get("", previous)
            if history is None or len(history) > MAX_MESSAGES:
                self._waiting.put(previous, "", asdict(call) | {"request": body})
                return True
            own = int(call.has_instructions)
            messages = [*body["messages"][:own], *history, *body["messages"][own:]]
            call.request = Request({k: v for k, v in body.items() if k != _PREVIOUS} | {"messages": messages})
        if (id := call.origin.response_id) and is_chained(call):
            output = {key: value for key, value in call.output.items() if key != "reasoning_content"}
            self._histories.put("", id, [*call.request.messages[call.has_instructions :], output])
        return False

    def finish(self, stored: Stored | None = None) -> Iterator[Call | Rejected]:
        waiting = dict.fromkeys(self._waiting.groups())
        for id, messages in stored(waiting) if stored and waiting else ():
            self._histories.put("", id, messages)
        ready = [id for id in waiting if self._histories.get("", id) is not None]
        while ready:
            del waiting[id := ready.pop()]
            for call in list(self._calls_after(id)):
                if self.holds(call):
                    yield _rejected(call, f"over the limit of {MAX_MESSAGES} messages a conversation")
                    continue
                yield call
                if call.origin.response_id in waiting and call.origin.response_id not in ready:
                    ready.append(str(call.origin.response_id))
        for id in waiting:
            yield from (_rejected(call, _NOT_HERE) for call in self._calls_after(id))

    def _calls_after(self, id: str) -> Iterator[Call]:
        for _, fields in self._waiting.items(id):
            origin = Origin(**fields["origin"] | {"timestamp": parse_time(fields["origin"]["timestamp"])})
            usage = fields["usage"] and Usage(**fields["usage"])
            yield Call(**fields | {"origin": origin, "request": Request(fields["request"]), "usage": usage})


def _rejected(call: Call, reason: str) -> Call | Rejected:
    if call.served:  # Each call through the gateway has its cost on record.
        return replace(call, defect=reason)
    return Rejected(call.origin, reason, dumps({"request": call.request.body, "output": call.output}), call.request)
