"""A model call as a reader found it, before it has a tape or a signature."""

from dataclasses import dataclass
from datetime import UTC, datetime
from functools import cached_property
from typing import Any

from mera.core.chat import INSTRUCTION_ROLES, Reply, Request, text_of
from mera.core.slices import Usage
from mera.core.values import Json, digest, dumps
from mera.traces.signatures import Prompt


@dataclass(frozen=True)
class Call:
    request: Request
    output: Json
    model: str | None = None
    response_id: str | None = None
    timestamp: datetime | None = None
    usage: Usage | None = None
    tape_name: str | None = None
    """The conversation's id, where the source has one."""
    defect: str | None = None

    @cached_property
    def id(self) -> str:
        """The same for every record of this call."""
        # The content is included because mocks and some proxies give every response one id.
        occasion = self.response_id or (self.timestamp and self.timestamp.isoformat())
        tools = list(self.request.tools) if self.response_id else self.prompt.frame
        return digest([occasion, self.tape_name, self.request.instructions, tools, self.end])

    @cached_property
    def prompt(self) -> Prompt:
        return Prompt.of(self.request)

    @property
    def end(self) -> str:
        """Names the conversation as it stood after this call."""
        return self.prefixes[-1][1]

    @cached_property
    def prefixes(self) -> list[tuple[int, str]]:
        """The length and name of the conversation after each assistant message, this call's own last."""
        name, found = "", []
        for length, message in enumerate([*self.request.messages, self.output], 1):
            # Instructions are left out: many agents put the current time in them.
            if message["role"] not in INSTRUCTION_ROLES:
                name = digest([name, gist(message)])
            if message["role"] == "assistant":
                found.append((length, name))
        return found

    def usage_or_estimate(self) -> Usage:
        """Missing usage is estimated from the text's length and marked, so that no call looks free."""
        if self.usage:
            return self.usage
        tools = self.request.body.get("tools")
        sent = sum(map(_chars, self.request.messages)) + (len(dumps(tools)) if tools else 0)
        return Usage.estimate(sent, _chars(self.output))


def gist(message: Json) -> list[Any]:
    """What a message says, without the ids and spellings that change when a client sends it back."""
    calls = Reply.from_message(message).tool_calls
    content = message.get("content")
    media = [p for p in content if not (isinstance(p, dict) and "text" in p)] if isinstance(content, list) else []
    return [
        message["role"],
        text_of(message).strip(),
        media,
        [[c.name, c.parsed or c.arguments] for c in calls],
    ]


def _chars(message: Json) -> int:
    reply = Reply.from_message(message)
    return len(message["role"]) + len(reply.content) + sum(len(c.name + c.arguments) for c in reply.tool_calls)


def parse_time(value: Any) -> datetime | None:
    """ISO 8601, or seconds to nanoseconds since 1970. A time with no zone is taken as UTC."""
    try:
        if isinstance(value, str) and not value.replace(".", "", 1).isdigit():
            moment = datetime.fromisoformat(value.strip().removesuffix(" UTC"))
            return moment.astimezone(UTC) if moment.tzinfo else moment.replace(tzinfo=UTC)
        seconds = float(value)
        while 1e11 < seconds < 1e20:
            seconds /= 1000
        return datetime.fromtimestamp(seconds, UTC)
    except (TypeError, ValueError, OverflowError, OSError):
        return None
