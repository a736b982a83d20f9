"""How well a model knows some examples' answers, from one pass over them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from mera.models.passes import Trees
from mera.train.packing import Example, answer_logits


@dataclass(frozen=True)
class Scored:
    examples: list[Example]
    losses: torch.Tensor
    """Of each example, summed over its answer."""
    exact: list[bool]
    """Whether greedy decoding would give each answer."""


class _CrossEntropy(torch.autograd.Function):
    """Each row's loss and likeliest token, in one buffer of the logits' size where torch's takes three."""

    @staticmethod
    def forward(ctx: Any, logits: torch.Tensor, targets: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        top, best = logits.max(-1, keepdim=True)
        ctx.odds, ctx.targets = (logits - top).exp_(), targets[:, None]
        ctx.total = ctx.odds.sum(-1, keepdim=True)
        return (ctx.total.log() + (top - logits.gather(-1, ctx.targets)))[:, 0], best[:, 0]

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor, _: torch.Tensor) -> tuple[torch.Tensor, None]:
        odds, ctx.odds = ctx.odds, None
        return odds.mul_(gradient[:, None] / ctx.total).scatter_add_(-1, ctx.targets, -gradient[:, None]), None


def score_rows(
    model: Any, examples: Sequence[Example], trees: Trees | None, max_nodes: int | None = None
) -> Iterator[Scored]:
    for row, logits in answer_logits(model, examples, trees, max_nodes):
        targets = torch.tensor([token for example in row for token in example.answer], device=logits.device)
        lengths = [len(example.answer) for example in row]
        each, best = _CrossEntropy.apply(logits.float(), targets)  # type: ignore[no-untyped-call]
        losses, hits = each.split(lengths), (best == targets).cpu().split(lengths)
        yield Scored(row, torch.stack([loss.sum() for loss in losses]), [bool(hit.all()) for hit in hits])


@torch.no_grad()
def losses_by_slice(
    model: Any, examples: Sequence[Example], trees: Trees | None, max_nodes: int | None = None
) -> dict[str, float]:
    rows = score_rows(model, examples, trees, max_nodes)
    return {e.slice_id: loss for row in rows for e, loss in zip(row.examples, row.losses.tolist(), strict=True)}
