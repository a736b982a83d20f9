"""What the cascade needs of a student."""

from dataclasses import dataclass
from typing import Literal, Protocol


@dataclass(frozen=True)
class Turn:
    role: Literal["system", "user", "assistant"]
    text: str


Chat = tuple[Turn, ...]


@dataclass(frozen=True)
class Completion:
    text: str
    confidence: float
    """The summed log-probability of the answer and its terminator."""
    finished: bool
    input_tokens: int
    output_tokens: int


class PromptTooLongError(Exception):
    """Raised before any work, so it costs nothing."""


class Model(Protocol):
    async def complete(self, chat: Chat, /) -> Completion:
        """Greedy decoding. Calls made together may be batched."""
        ...
