"""The fastest way to run a network over a tree that gives what its plain rows give."""

import inspect
from typing import Any, Protocol

import torch
from transformers import Cache

from mera.models.fused import FAMILY, FusedTrees
from mera.models.prefixes import SlotPool
from mera.models.tree import Pass, PrefixTree, attention_bias


class Trees(Protocol):
    device: torch.device

    def __call__(self, work: Pass, pool: SlotPool | None = None) -> torch.Tensor:
        """The logits of the wanted rows. With no pool, the pass reads only its own rows."""
        ...


class MaskedTrees:
    """transformers' own forward pass, with the tree as a dense mask."""

    def __init__(self, network: Any) -> None:
        self.device, self._network = network.device, network

    def __call__(self, work: Pass, pool: SlotPool | None = None) -> torch.Tensor:
        cache = None if pool is None else _PoolCache(pool, work.written.to(self.device), work.read.to(self.device))
        output = self._network(
            input_ids=torch.tensor([work.tokens], device=self.device),
            position_ids=work.depths[None].to(self.device),
            attention_mask=attention_bias(work.visible.to(self.device), self._network.dtype),
            logits_to_keep=torch.tensor(work.wanted, dtype=torch.long, device=self.device),
            cache=cache,
            use_cache=pool is not None,
        )
        logits: torch.Tensor = output.logits[0]
        return logits


class _PoolCache(Cache):
    def __init__(self, pool: SlotPool, written: torch.Tensor, read: torch.Tensor) -> None:
        super().__init__(layers=[])
        self._pool, self._written, self._read = pool, written, read

    def update(
        self, key_states: torch.Tensor, value_states: torch.Tensor, layer_idx: int, *args: Any, **kwargs: Any
    ) -> tuple[torch.Tensor, torch.Tensor]:
        return self._exchange(2 * layer_idx, key_states), self._exchange(2 * layer_idx + 1, value_states)

    def get_seq_length(self, layer_idx: int = 0) -> int:
        return len(self._read) - len(self._written)

    def _exchange(self, name: int, states: torch.Tensor) -> torch.Tensor:
        whole = self._pool.write(name, self._written, states[0].transpose(0, 1))
        return whole.index_select(0, self._read).transpose(0, 1)[None]


def trees_for(network: Any, *, decoding: bool = False) -> Trees | None:
    """None for an architecture that must run row by row. For `decoding`, speed may cost a copy of the weights."""
    config = network.config.get_text_config()
    layers = set(getattr(config, "layer_types", None) or ())
    # A window would need a mask of its own, and a short probe can't show that.
    if layers - {"full_attention"} if layers else getattr(config, "sliding_window", None):
        return None
    kinds: list[Any] = [FusedTrees] * (config.model_type in FAMILY)
    kinds += [MaskedTrees] * ("logits_to_keep" in inspect.signature(network.forward).parameters)
    for kind in kinds:
        try:
            trees: Trees = kind(network)
            if decoding and isinstance(trees, FusedTrees):
                trees.pack()
            if _agrees(trees, network, pooled=False) and (not decoding or _agrees(trees, network, pooled=True)):
                return trees
        except (RuntimeError, TypeError, ValueError, LookupError, AttributeError):
            continue  # It uses its mask, its cache or its layers in a way that this kind does not offer.
    return None


@torch.inference_mode()
def _agrees(trees: Trees, network: Any, *, pooled: bool) -> bool:
    tree, branch = PrefixTree(), [5, 6, 12, 13]
    tree.add([5, 6, 7, 8, 9, 10, 11])
    work = tree.as_pass(tree.add(branch))
    pool = SlotPool(len(tree)) if pooled else None
    logits = trees(work, pool).float()
    if pooled:  # The last token again, with the others read from the pool.
        last = Pass(work.tokens[-1:], work.depths[-1:], work.visible[-1:], [0], work.written[-1:], work.read)
        logits = torch.cat([logits[:-1], trees(last, pool).float()])
    plain = network(input_ids=torch.tensor([branch], device=network.device)).logits[0].float()
    tolerance = 1e-4 if network.dtype == torch.float32 else 5e-2
    return bool(logits.shape == plain.shape and (logits - plain).norm() <= tolerance * plain.norm())
