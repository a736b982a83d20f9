"""What a check or a grade says, and the two kinds of verifier."""

from dataclasses import dataclass
from typing import Literal, Protocol

from mera.core.chat import Reply, Request


@dataclass(frozen=True)
class Verdict:
    """`unjudged` means that the verifier has no opinion. It is never read as a pass."""

    outcome: Literal["pass", "fail", "unjudged"]
    reason: str = ""

    def __post_init__(self) -> None:
        if self.outcome not in ("pass", "fail", "unjudged"):
            raise ValueError(f"an outcome is 'pass', 'fail' or 'unjudged', not {self.outcome!r}")


PASS = Verdict("pass")


class Check(Protocol):
    """Runs in serving, so it is never given the key."""

    def __call__(self, request: Request, reply: Reply, /) -> Verdict: ...


class Grade(Protocol):
    """Has the key, so it runs only in replay."""

    def __call__(self, request: Request, reply: Reply, key: Reply, /) -> Verdict: ...
