"""Many token sequences as one row, in which each shared prefix appears once, and attention over it."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch.nn.functional import pad, scaled_dot_product_attention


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


_BLOCK_ROWS = (8, 16, 32, 64, 128, 256, 512)
# What a block costs beyond its pairs of a row and a key: gathering a key, in rows, and the call itself, in pairs.
_GATHER_ROWS, _CALL_PAIRS = 8, {"cpu": 4_000, "cuda": 400_000}
# CUDA's kernel would otherwise copy each block's mask into this alignment, in every layer.
_ALIGNMENT = {"cpu": 1, "cuda": 16}


class BlockAttention:
    """Planned once for a pass, and used by every layer. `visible` has a column for each of `slots`."""

    def __init__(self, visible: torch.Tensor, slots: torch.Tensor, group: int, like: torch.Tensor) -> None:
        self._rows = min(_BLOCK_ROWS, key=lambda rows: _cost(visible, rows, like.device.type))
        self._biases, keys = [], []
        for part in visible.split(self._rows):
            (columns,) = part.any(0).nonzero(as_tuple=True)
            extra = -len(columns) % _ALIGNMENT[like.device.type]
            seen = pad(part[:, columns], (0, extra)).repeat_interleave(group, 0).to(like.device)
            self._biases.append(attention_bias(seen, like.dtype))
            keys.append(slots[torch.cat([columns, columns[:1].expand(extra)])])
        self._keys, self._sizes = torch.cat(keys).to(like.device), [len(block) for block in keys]

    def __call__(self, queries: torch.Tensor, memory: torch.Tensor, scale: float) -> torch.Tensor:
        """`queries` is [rows, key heads, group, size] and `memory` is [slots, 2, key heads, size]: keys and values.

        The query heads that share a key head become rows of one head, so that no key is copied for them.
        """
        _, heads, group, size = queries.shape
        gathered = memory.index_select(0, self._keys)

        def attend(part: torch.Tensor, block: torch.Tensor, bias: torch.Tensor) -> torch.Tensor:
            keys, values = block.permute(1, 2, 0, 3).unsqueeze(1).unbind()
            folded = part.transpose(0, 1).reshape(1, heads, -1, size)
            output = scaled_dot_product_attention(folded, keys, values, bias, scale=scale)
            return output.view(heads, -1, group, size).transpose(0, 1)

        if len(self._biases) == 1:  # A decoding step, where each operation's overhead counts.
            return attend(queries, gathered, self._biases[0]).flatten(1)
        return torch.cat([*map(attend, queries.split(self._rows), gathered.split(self._sizes), self._biases)]).flatten(
            1
        )


class StackedAttention:
    """As `BlockAttention`, in plain products over all blocks at once, in bf16 on a CPU.

    There torch's fused kernel is slower than in float32. This keeps every score for the backward pass, which is
    over a gigabyte at the most pairs of a row and a key that it takes.
    """

    _ROWS, _MOST_PAIRS = 64, 2_000_000

    def __init__(self, visible: torch.Tensor, slots: torch.Tensor, group: int, dtype: torch.dtype) -> None:
        blocks = self._blocks(visible)
        seen = blocks.any(1)
        columns = seen.argsort(dim=1, descending=True, stable=True)[:, : int(seen.sum(1).max())]
        narrowed = blocks.take_along_dim(columns[:, None], 2).repeat_interleave(group, 1)
        self._keys, self._bias = slots[columns.flatten()], attention_bias(narrowed, dtype)[0].transpose(0, 1)

    @classmethod
    def suits(cls, visible: torch.Tensor) -> bool:
        return bool(cls._blocks(visible).any(1).sum(1).max() * len(visible) <= cls._MOST_PAIRS)

    @classmethod
    def _blocks(cls, visible: torch.Tensor) -> torch.Tensor:
        return pad(visible, (0, 0, 0, -len(visible) % cls._ROWS)).view(-1, cls._ROWS, visible.shape[1])

    def __call__(self, queries: torch.Tensor, memory: torch.Tensor, scale: float) -> torch.Tensor:
        (rows, heads, group, size), count = queries.shape, len(self._bias)
        keys, values = memory.index_select(0, self._keys).unflatten(0, (count, -1)).permute(2, 0, 3, 1, 4).unbind()
        filled = pad(queries * scale, (0, 0, 0, 0, 0, 0, 0, -rows % self._ROWS))
        folded = filled.unflatten(0, (count, -1)).transpose(1, 2).reshape(count, heads, -1, size)
        output: torch.Tensor = (folded @ keys.transpose(2, 3)).add_(self._bias).softmax(-1) @ values
        return output.view(count, heads, -1, group, size).transpose(1, 2).reshape(-1, heads * group * size)[:rows]


def _cost(visible: torch.Tensor, rows: int, device: str) -> int:
    if rows >= 2 * len(visible) and rows != _BLOCK_ROWS[0]:
        return 2**62
    keys = pad(visible, (0, 0, 0, -len(visible) % rows)).unflatten(0, (-1, rows)).amax(1).sum(1)
    return int(keys.sum()) * (min(rows, len(visible)) + _GATHER_ROWS) + len(keys) * _CALL_PAIRS[device]
