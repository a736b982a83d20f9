"""A signature is the template behind a prompt. This module matches requests to known ones."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

from mera.core.chat import Request, text_of
from mera.core.stored import Record
from mera.core.values import digest

_FRAME_FIELDS = ("tools", "tool_choice", "parallel_tool_calls", "response_format")
_MIN_LINE_WORDS = 4
_MAX_LINES = 32


@dataclass(frozen=True)
class Prompt:
    """The parts of a request that decide its signature."""

    frame: str
    """A hash of the tools and of the fields that shape the answer."""
    instructions: str
    user_lines: tuple[str, ...]
    """Hashes of the lines of the first user message that could be fixed instructions."""

    @classmethod
    def of(cls, request: Request) -> "Prompt":
        frame = {field: value for field in _FRAME_FIELDS if (value := request.body.get(field)) not in (None, [])}
        opening = next((text_of(m) for m in request.conversation if m["role"] == "user"), "")
        lines = opening.strip().splitlines()
        # In a long message, instructions come first or last.
        if len(lines) > _MAX_LINES:
            lines = lines[: _MAX_LINES // 2] + lines[-_MAX_LINES // 2 :]
        # A message of one line is the user's own, apart from what leads up to a colon.
        leads = [line.partition(": ")[0] for line in lines if ": " in line]
        long = (text for text in leads + (lines if len(lines) > 1 else []) if len(text.split()) >= _MIN_LINE_WORDS)
        return cls(digest(frame), request.instructions, tuple(digest(line.strip())[:12] for line in long))

    @property
    def id(self) -> str:
        return digest([self.frame, self.instructions, self.user_lines])


class Slot(Record, frozen=True):
    """A place in the instructions that varies. It is kept narrow so that it can't swallow an edit."""

    max_chars: int
    punctuation: str | None = None
    """What a value may hold besides letters, digits and spaces. None allows anything."""

    @property
    def pattern(self) -> str:
        allowed = r"[\s\S]" if self.punctuation is None else rf"[\w {re.escape(self.punctuation)}]"
        return f"({allowed}{{0,{self.max_chars}}}?)"


class Template(Record, frozen=True):
    """Fixed parts, with a slot between each two."""

    parts: tuple[str, ...]
    slots: tuple[Slot, ...] = ()

    def values(self, text: str) -> tuple[str, ...] | None:
        """What fills each slot, or None if the text is not an instance."""
        if not self.slots:
            return () if text == self.parts[0] else None
        match = self._regex.match(text)
        return match.groups() if match else None

    @cached_property
    def _regex(self) -> re.Pattern[str]:
        # A fixed "50" must not match the start of "500" or "50.5" and leave the rest to a slot.
        ends = [r"(?!\w|[.,]\d)" if part[-1:].isalnum() and part[-1].isascii() else "" for part in self.parts]
        ends[-1] = r"\Z"
        first, *rest = (re.escape(part) + end for part, end in zip(self.parts, ends, strict=True))
        # Atomic groups never backtrack into an earlier slot, which keeps matching linear.
        groups = (f"(?>{slot.pattern}{part})" for slot, part in zip(self.slots, rest, strict=True))
        return re.compile(first + "".join(groups))


class Signature(Record, frozen=True):
    frame: str
    template: Template
    user_lines: tuple[str, ...] = ()
    predecessor: str | None = None

    @cached_property
    def id(self) -> str:
        return digest([self.frame, self.template.parts, self.user_lines])[:12]


@dataclass(frozen=True)
class Match:
    signature: str
    values: tuple[str, ...]


class Matcher:
    """Recognises the given signatures and no others."""

    def __init__(self, signatures: Iterable[Signature]) -> None:
        # The most specific first, for a text that fits two.
        self._signatures = sorted(signatures, key=lambda s: (-sum(map(len, s.template.parts)), s.id))
        self._fixed_lines = {line for signature in self._signatures for line in signature.user_lines}

    def match(self, request: Request) -> Match | None:
        prompt = Prompt.of(request)
        lines = tuple(line for line in prompt.user_lines if line in self._fixed_lines)
        for signature in self._signatures:
            if (signature.frame, signature.user_lines) == (prompt.frame, lines):
                values = signature.template.values(prompt.instructions)
                if values is not None:
                    return Match(signature.id, tuple(value.strip() for value in values))
        return None
