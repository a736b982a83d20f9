"""The prefix cache: a tree of computed tokens, each with a slot that holds its keys and values."""

from collections import Counter, OrderedDict
from collections.abc import Sequence
from typing import Any

import torch
from transformers import Cache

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


class SlotCache(Cache):
    """What transformers sees: a step writes some slots, and attends over some slots."""

    def __init__(self, capacity: int) -> None:
        super().__init__(layers=[])
        self._size = capacity
        self._pools: dict[tuple[int, str], torch.Tensor] = {}
        self._written = self._read = torch.empty(0)

    def aim(self, written: torch.Tensor, read: torch.Tensor) -> None:
        self._written, self._read = written, read
        if (needed := int(read.max()) + 1) > self._size:  # The running calls alone need more than the capacity.
            self._size = needed + needed // 4

    def update(
        self, key_states: torch.Tensor, value_states: torch.Tensor, layer_idx: int, *args: Any, **kwargs: Any
    ) -> tuple[torch.Tensor, torch.Tensor]:
        return self._exchange((layer_idx, "keys"), key_states), self._exchange((layer_idx, "values"), value_states)

    def get_seq_length(self, layer_idx: int = 0) -> int:
        return len(self._read) - len(self._written)

    def _exchange(self, name: tuple[int, str], states: torch.Tensor) -> torch.Tensor:
        rows = states[0].transpose(0, 1)
        pool = self._pools.get(name, rows[:0])
        if len(pool) < self._size:
            self._pools[name] = rows.new_empty(self._size, *rows.shape[1:])
            self._pools[name][: len(pool)] = pool
            pool = self._pools[name]
        pool.index_copy_(0, self._written, rows)
        return pool.index_select(0, self._read).transpose(0, 1)[None]
