"""The built-in check that values are copied from the conversation, where the traces show they always are."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator

from mera.core.chat import Reply, Request, text_of
from mera.core.values import leaves, parse_container, unquoted
from mera.core.verdict import PASS, Verdict

MIN_OBSERVATIONS = 10
_WORD = re.compile(r"[A-Za-z0-9]{2}")


def learn_grounded(calls: Iterable[tuple[Request, Reply]]) -> tuple[str, ...]:
    """The fields, as `tool.argument`, that were seen often enough and were copied every time."""
    seen: Counter[str] = Counter()
    invented: set[str] = set()
    for request, reply in calls:
        context = _context(request)
        for field, value in _fields(reply):
            seen[field] += 1
            if field not in invented and not _occurs(value, context):
                invented.add(field)
    return tuple(sorted(field for field, n in seen.items() if n >= MIN_OBSERVATIONS and field not in invented))


def check_grounding(grounded: Iterable[str], request: Request, reply: Reply) -> Verdict:
    wanted, context = set(grounded), _context(request)
    for field, value in _fields(reply):
        if field in wanted and not _occurs(value, context):
            return Verdict("fail", f"{field} is not copied from the conversation")
    return PASS


def _fields(reply: Reply) -> Iterator[tuple[str, str]]:
    calls: list[tuple[str, object]] = [(call.name, call.parsed) for call in reply.tool_calls]
    for name, container in calls or [("answer", parse_container(reply.content))]:
        for field, value in leaves(container, name):
            if value is not None and not isinstance(value, bool):
                yield field, unquoted(value)


def _context(request: Request) -> str:
    """Everything said so far. JSON is unpacked too, since its escapes would hide a value."""
    pieces = []
    for message in request.messages:
        for text in (text_of(message), *(call.arguments for call in Reply.from_message(message).tool_calls)):
            pieces.append(text)
            if "\\" in text and (container := parse_container(text)):
                pieces += [unquoted(value) for _, value in leaves(container)]
    return "\n".join(pieces)


def _occurs(value: str, context: str) -> bool:
    """As a whole: `A-104` is not grounded by `A-1042`."""
    start = context.find(value) if value else -1
    while start >= 0:
        end = start + len(value)
        if not (start and _WORD.match(context, start - 1)) and not _WORD.match(context, end - 1):
            return True
        start = context.find(value, start + 1)
    return not value
