"""The error budget. Each look at a gate tape spends some of it, so that rerunning can't fish for an admission."""

import math
import uuid
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from mera.core.slices import Slice, effective_size
from mera.core.stored import Document
from mera.storage.store import Store

FIRST_SHARE = 0.8


def alpha_of(look: int, budget: float) -> float:
    """What a tape's first, second, ... look may spend. All of them together come to the budget."""
    return budget * (FIRST_SHARE if look == 1 else (1 - FIRST_SHARE) / (look * (look - 1)))


@dataclass(frozen=True)
class Look:
    number: int
    """One more than the most looks that any of its tapes has had."""
    slices: list[Slice]


def plan_look(slices: Sequence[Slice], earlier: Mapping[str, int], budget: float) -> Look:
    """Fresh tapes alone at a generous level, or more tapes at a stricter one: whichever proves more.

    The choice reads no outcome, so it can't favour a candidate.
    """
    numbers = sorted({earlier.get(slice.tape_id, 0) + 1 for slice in slices}) or [1]
    looks = [Look(n, [slice for slice in slices if earlier.get(slice.tape_id, 0) < n]) for n in numbers]
    return max(looks, key=lambda look: effective_size(look.slices) / -math.log(alpha_of(look.number, budget)))


class _Entry(Document, frozen=True):
    tapes: tuple[str, ...]
    number: int = 1


@dataclass(frozen=True)
class Ledger:
    store: Store

    @property
    def _folder(self) -> Path:
        return self.store.root / "looks"

    def counts(self) -> Counter[str]:
        paths = [self.store.fetch(path) for path in self.store.listing(self._folder) if path.suffix == ".json"]
        return Counter(tape for path in paths for tape in _Entry.load(path).tapes)

    def record(self, look: Look, name: str | None = None) -> None:
        """Call before replaying, so that killing a gate that is going badly saves nothing.

        A name stands for one candidate on one set of slices. Recording it again spends no more.
        """
        tapes = tuple(sorted({slice.tape_id for slice in look.slices}))
        self.store.save(_Entry(tapes=tapes, number=look.number), self._folder / f"{name or uuid.uuid4().hex}.json")

    def recall(self, name: str, slices: Sequence[Slice]) -> Look | None:
        """The look at these slices that was recorded under the name."""
        if (entry := self.store.load(_Entry, self._folder / f"{name}.json")) is None:
            return None
        tapes = set(entry.tapes)
        return Look(entry.number, [slice for slice in slices if slice.tape_id in tapes])
