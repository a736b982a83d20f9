"""The fastest way to run a network over a tree that gives what its plain rows give."""

import inspect
import logging
from collections.abc import Sequence
from typing import Any, Protocol

import torch
from torch.nn.functional import kl_div
from transformers import Cache

from mera.core.errors import brief
from mera.tiers.decoder.engine.fused import FAMILY, FusedTrees
from mera.tiers.decoder.engine.prefixes import SlotPool
from mera.tiers.decoder.engine.tree import Pass, PrefixTree, attention_bias

logger = logging.getLogger(__name__)
_INT8_DIVERGENCE = 0.1
"""In nats a token. This only catches a graph that is broken. What rounding costs is for the gate to judge."""


class Trees(Protocol):
    device: torch.device
    batch_tokens: int
    """How many tokens a batch may hold beside its longest call, before more cost more than they share."""

    def __call__(self, work: Pass, pool: SlotPool | None = None) -> torch.Tensor:
        """The logits of the wanted rows. With no pool, the pass reads only its own rows."""
        ...


class MaskedTrees:
    """transformers' own forward pass, with the tree as a dense mask."""

    batch_tokens = 1024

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


def trees_for(network: Any) -> Trees | None:
    """None for an architecture that must run row by row."""
    config = network.config.get_text_config()
    layers = set(getattr(config, "layer_types", None) or ())
    is_windowed = layers - {"full_attention"} if layers else getattr(config, "sliding_window", None)
    # A short probe can't show these: a window needs a mask of its own, and this rope goes by the row's longest branch.
    if is_windowed or getattr(config, "window_size", None) or "longrope" in str(getattr(config, "rope_parameters", "")):
        return None
    kinds: list[Any] = [FusedTrees] * (config.model_type in FAMILY)
    kinds += [MaskedTrees] * ("logits_to_keep" in inspect.signature(network.forward).parameters)
    for kind in kinds:
        try:
            trees: Trees = kind(network)
            if _agrees(trees, network):
                return trees
            cause = "its logits differ"
        except torch.OutOfMemoryError:
            raise
        except (RuntimeError, TypeError, ValueError, LookupError, AttributeError) as error:
            cause = brief(error)  # It uses its mask, its cache or its layers in a way that this kind does not offer.
        logger.warning("%s can't run as %s: %s.", config.model_type, kind.__name__, cause)
    return None


@torch.no_grad()
def in_int8(network: Any, prompt: Sequence[int]) -> Trees | None:
    """For a network that `FusedTrees` runs. None if it is too large, or if 8 bits are too few for it on `prompt`."""
    from mera.tiers.decoder.engine.int8 import MOST_PARAMETERS, Int8Trees

    head = network.lm_head.weight  # The graph holds it, and not the embeddings.
    if network.num_parameters(exclude_embeddings=True) + head.numel() > MOST_PARAMETERS:
        return None
    trees, tree = Int8Trees(network), PrefixTree()
    rounded = trees(tree.as_pass(tree.add(prompt))).log_softmax(-1)
    plain = network(input_ids=torch.tensor([prompt])).logits[0].log_softmax(-1)
    if kl_div(rounded, plain, reduction="batchmean", log_target=True) <= _INT8_DIVERGENCE:
        return trees
    logger.warning("%s runs in float32, since its logits differ too much in int8.", network.config.model_type)
    return None


@torch.inference_mode()
def _agrees(trees: Trees, network: Any) -> bool:
    """On a branch of a tree, and on its last token again with the others read from a pool."""
    tree, branch = PrefixTree(), [5, 6, 12, 13]
    tree.add([5, 6, 7, 8, 9, 10, 11])
    work, pool = tree.as_pass(tree.add(branch)), SlotPool(len(tree))
    last = Pass(work.tokens[-1:], work.depths[-1:], work.visible[-1:], [0], work.written[-1:], work.read)
    logits = torch.cat([trees(work, pool), trees(last, pool)]).float()
    plain = network(input_ids=torch.tensor([branch], device=network.device)).logits[0, [0, 1, 2, 3, 3]].float()
    tolerance = 1e-4 if network.dtype == torch.float32 else 5e-2
    return bool(logits.shape == plain.shape and (logits - plain).norm() <= tolerance * plain.norm())
