"""Many token sequences as one row, in which each shared prefix appears once."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class Pass:
    """One run of the network. Each row is a token, whose keys and values go to a slot."""

    tokens: list[int]
    depths: torch.Tensor
    visible: torch.Tensor
    """Which of the slots that are read (columns) each row attends to."""
    wanted: list[int]
    """The rows whose logits are needed."""
    written: torch.Tensor
    read: torch.Tensor


class PrefixTree:
    """A node sees its ancestors and itself, at its depth, so it computes what it would in a row of its own."""

    def __init__(self) -> None:
        self.tokens: list[int] = []
        self.depths: list[int] = []
        self._children: dict[tuple[int, int], int] = {}
        self._paths: list[tuple[int, list[int]]] = []

    def __len__(self) -> int:
        return len(self.tokens)

    def growth(self, sequence: Sequence[int]) -> int:
        """How many nodes adding the sequence would create."""
        node = -1
        for depth, token in enumerate(sequence):
            if (node := self._children.get((node, token), -1)) < 0:
                return len(sequence) - depth
        return 0

    def add(self, sequence: Sequence[int]) -> list[int]:
        """The node of each token."""
        first_new = len(sequence) - self.growth(sequence)
        path: list[int] = []
        for depth, token in enumerate(sequence):
            edge = (path[-1] if path else -1, token)
            if depth >= first_new:
                self._children[edge] = len(self.tokens)
                self.tokens.append(token)
                self.depths.append(depth)
            path.append(self._children[edge])
        self._paths.append((first_new, path))
        return path

    def as_pass(self, wanted: list[int]) -> Pass:
        slots = torch.arange(len(self))
        return Pass(self.tokens, torch.tensor(self.depths), self._visibility(), wanted, slots, slots)

    def _visibility(self) -> torch.Tensor:
        visible = torch.zeros(len(self), len(self), dtype=torch.bool)
        for first_new, path in self._paths:
            nodes = torch.tensor(path)
            causal = torch.ones(len(path) - first_new, len(path), dtype=torch.bool).tril(first_new)
            visible[nodes[first_new:, None], nodes] = causal
        return visible


def attention_bias(visible: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """The 4D additive form, which transformers hands to attention untouched."""
    bias = torch.zeros(visible.shape, dtype=dtype, device=visible.device)
    return bias.masked_fill_(~visible, torch.finfo(dtype).min)[None, None]
