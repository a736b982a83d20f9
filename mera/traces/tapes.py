"""Put calls on tapes: by the source's own id, or else by one call's messages continuing another's."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

from mera.core.values import digest


@dataclass(slots=True)
class Link:
    """What is needed to place one call. `tape_id` is None until it has been placed."""

    id: str
    end: str
    """Names the conversation after this call."""
    parent: str | None
    """Names the conversation after the previous assistant message."""
    asked: str
    """Names the request. Two calls with one parent and one request are a retry."""
    depth: int
    tape_id: str | None = None


def named_tape(name: str) -> str:
    return digest(["tape", name])


def assign_tapes(stored: Iterable[Link], new: Iterable[Link]) -> None:
    """Fill in `tape_id` on the new calls. A stored call never moves, whatever order calls arrive in.

    Many conversations open alike ("Hi", "How can I help?"), so a call is continued only once. Without
    that rule they would all merge into one tape.
    """
    stored = list(stored)
    new = sorted(new, key=lambda link: link.depth)
    placed = _Placed()
    for link in sorted(stored, key=lambda link: link.depth):
        placed.add(link)
    # The calls that a stored call was waiting for take its tape, from the latest turn backwards.
    waiting = placed.orphans
    for link in reversed(new):
        if link.tape_id is None and waiting.get(link.end):
            link.tape_id = waiting[link.end].pop()
            if link.parent:
                waiting[link.parent].append(link.tape_id)
    for link in new:
        placed.add(link)


class _Placed:
    def __init__(self) -> None:
        self.orphans: dict[str, list[str]] = defaultdict(list)
        self._open_ends: dict[str, list[str]] = defaultdict(list)
        self._asked: dict[str, str] = {}

    def add(self, link: Link) -> None:
        ends = self._open_ends.get(link.parent or "", [])
        if link.tape_id is None:
            link.tape_id = ends.pop() if ends else self._asked.get(link.asked) or digest(["tape", link.id])
        elif link.tape_id in ends:
            ends.remove(link.tape_id)
        elif link.parent and link.asked not in self._asked:
            self.orphans[link.parent].append(link.tape_id)
        if link.parent:
            self._asked[link.asked] = link.tape_id
        self._open_ends[link.end].append(link.tape_id)
