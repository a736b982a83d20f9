"""One recorded model call."""

from dataclasses import dataclass
from typing import Literal

from mera.core.chat import Reply, Request

Split = Literal["train", "calibrate", "gate", "report"]


@dataclass(frozen=True)
class Usage:
    input_tokens: int
    """Cached tokens included."""
    output_tokens: int
    cached_tokens: int = 0
    estimated: bool = False


@dataclass(frozen=True)
class Slice:
    id: str
    tape_id: str
    signature: str
    request: Request
    output: Reply
    usage: Usage
    defect: str | None = None
    """Why the output is no key and no training target, such as being cut off."""
