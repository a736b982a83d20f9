"""The prefix cache: a tree of computed tokens, each with a slot that holds its keys and values."""

from collections import Counter, OrderedDict
from collections.abc import Sequence

import torch

ROOT = -1


class Prefixes:
    """Which slot holds which token after which. A slot is held by the running calls whose path it is on."""

    def __init__(self, capacity: int) -> None:
        self.held: Counter[int] = Counter()
        self._capacity = capacity
        self._slots: dict[tuple[int, int], int] = {}
        self._idle: OrderedDict[int, None] = OrderedDict()
        self._edges: dict[int, tuple[int, int]] = {}

    def __len__(self) -> int:
        return len(self._edges)

    def knows(self, parent: int, token: int) -> bool:
        return (parent, token) in self._slots

    def hold(self, parent: int, token: int) -> int:
        """The token's slot. If it is new, the caller must compute it before anything else reads it."""
        edge = (parent, token)
        if (slot := self._slots.get(edge)) is None:
            slot = self._vacant()
            self._slots[edge], self._edges[slot] = slot, edge
        self._idle.pop(slot, None)
        self.held[slot] += 1
        return slot

    def release(self, path: Sequence[int]) -> None:
        # From the leaf up, so that the slot that has been idle for longest never has a child.
        for slot in reversed(path):
            self.held[slot] -= 1
            if not self.held[slot]:
                del self.held[slot]
                self._idle[slot] = None

    def _vacant(self) -> int:
        if len(self) < self._capacity or not self._idle:
            return len(self)
        slot, _ = self._idle.popitem(last=False)
        del self._slots[self._edges[slot]]
        return slot


class SlotPool:
    """The slots' keys and values: a tensor for each name, with a row for each slot."""

    def __init__(self, capacity: int) -> None:
        self._size = capacity
        self._tensors: dict[int, torch.Tensor] = {}

    def reserve(self, slots: int) -> None:
        if slots > self._size:  # The running calls alone need more than the capacity.
            self._size = slots + slots // 4

    def whole(self, name: int, like: torch.Tensor) -> torch.Tensor:
        """`like` has rows of the tensor's shape and type."""
        old = self._tensors.get(name, like[:0])
        if len(old) < self._size:
            self._tensors[name] = like.new_empty(self._size, *like.shape[1:])
            self._tensors[name][: len(old)] = old
        return self._tensors[name]

    def write(self, name: int, slots: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
        """Gives the whole tensor."""
        return self.whole(name, rows).index_copy_(0, slots, rows)
