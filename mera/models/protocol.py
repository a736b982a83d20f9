"""What the cascade needs of a student."""

from dataclasses import dataclass, field
from typing import Literal, Protocol

from mera.core.chat import Request

CLOSED = "The student has been closed."


@dataclass(frozen=True)
class Turn:
    role: Literal["system", "user", "assistant"]
    text: str
    request: Request | None = field(default=None, compare=False, repr=False)
    """On the first turn. Its schemas help to guess the answer, and are no part of the prompt."""


Chat = tuple[Turn, ...]


@dataclass(frozen=True)
class Completion:
    text: str
    confidence: float
    """The summed log-probability of the answer and its terminator."""
    finished: bool
    input_tokens: int
    output_tokens: int


@dataclass
class Decoded:
    tokens: list[int] = field(default_factory=list)
    """Ends with the terminator if the answer finished."""
    log_probability: float = 0.0

    def add(self, token: int, log_probability: float) -> None:
        self.tokens.append(token)
        self.log_probability += log_probability

    def ended(self, terminator: int, max_tokens: int) -> bool:
        return self.tokens[-1:] == [terminator] or len(self.tokens) >= max_tokens


class PromptTooLongError(Exception):
    """Raised before any work, so it costs nothing."""


class Model(Protocol):
    async def complete(self, chat: Chat, /) -> Completion:
        """Greedy decoding. Calls made together may be batched."""
        ...


class ServingModel(Model, Protocol):
    """Any event loop may call it. Cancelling `complete` stops its work."""

    backend: str
    """Where it runs. It equals `State.backend` if that is what the gate judged."""

    async def close(self) -> None:
        """Calls that are still running, and later ones, raise MeraError."""
