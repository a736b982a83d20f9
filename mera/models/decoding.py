"""Greedy decoding: a batch as one prefix tree, or one plain row for architectures that need it."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from mera.models.network import tree_forward
from mera.models.tree import PrefixTree, attention_bias


@dataclass
class Decoded:
    tokens: list[int] = field(default_factory=list)
    """Ends with the terminator if the answer finished."""
    log_probability: float = 0.0


@torch.inference_mode()
def decode_tree(model: Any, prompts: Sequence[list[int]], terminator: int, max_tokens: int) -> list[Decoded]:
    """Each step feeds one token per unfinished answer, and all of them share one cache."""
    tree = PrefixTree()
    ends = [tree.add(prompt)[-1] for prompt in prompts]
    output = tree_forward(model, tree, ends, use_cache=True)
    visible = tree.visibility()[ends].to(model.device)
    results = [Decoded() for _ in prompts]
    active = list(range(len(prompts)))
    while True:
        _extend([results[i] for i in active], output.logits[0])
        going = [row for row, i in enumerate(active) if not _done(results[i], terminator, max_tokens)]
        active = [active[row] for row in going]
        if not active:
            return results
        itself = torch.eye(len(active), dtype=torch.bool, device=model.device)
        visible = torch.cat([visible[going], itself], dim=1)
        depths = [len(prompts[i]) + len(results[i].tokens) - 1 for i in active]
        output = model(
            input_ids=torch.tensor([[results[i].tokens[-1] for i in active]], device=model.device),
            position_ids=torch.tensor([depths], device=model.device),
            attention_mask=attention_bias(visible, model.dtype),
            cache=output.cache,
            use_cache=True,
        )


@torch.inference_mode()
def decode_plain(model: Any, prompt: list[int], terminator: int, max_tokens: int) -> Decoded:
    result, fresh, cache = Decoded(), prompt, None
    while True:
        output = model(input_ids=torch.tensor([fresh], device=model.device), cache=cache, use_cache=True)
        _extend([result], output.logits[0, -1:])
        if _done(result, terminator, max_tokens):
            return result
        cache = getattr(output, "cache", None)
        fresh = prompt + result.tokens if cache is None else result.tokens[-1:]


def _extend(results: Sequence[Decoded], logits: torch.Tensor) -> None:
    best = logits.float().log_softmax(-1).max(-1)
    for result, token, log_probability in zip(results, best.indices.tolist(), best.values.tolist(), strict=True):
        result.tokens.append(token)
        result.log_probability += log_probability


def _done(result: Decoded, terminator: int, max_tokens: int) -> bool:
    return result.tokens[-1] == terminator or len(result.tokens) >= max_tokens
