"""Greedy decoding in plain rows: the reference, and the way for architectures that can't run a tree."""

from collections.abc import Iterator
from typing import Any

import torch

from mera.models.protocol import Decoded


def decode_plain(model: Any, prompt: list[int], terminator: int, max_tokens: int) -> Decoded:
    result = Decoded()
    for _ in plain_steps(model, prompt, result):
        if result.ended(terminator, max_tokens):
            break
    return result


@torch.inference_mode()
def plain_steps(model: Any, prompt: list[int], result: Decoded) -> Iterator[None]:
    """Each step adds a token to `result`."""
    fresh, cache = prompt, None
    while True:
        output = model(input_ids=torch.tensor([fresh], device=model.device), cache=cache, use_cache=True)
        result.add(*likeliest(output.logits[0, -1:])[0])
        yield
        cache = getattr(output, "cache", None)
        fresh = prompt + result.tokens if cache is None else result.tokens[-1:]


def likeliest(logits: torch.Tensor) -> list[tuple[int, float]]:
    """Each row's best token, with its log-probability."""
    best = logits.float().log_softmax(-1).max(-1)
    if not best.values.isfinite().all():
        raise FloatingPointError("The student's logits are not finite numbers.")
    return list(zip(best.indices.tolist(), best.values.tolist(), strict=True))
