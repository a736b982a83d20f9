"""How well a model knows some examples' answers, from one pass over them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn.functional import cross_entropy

from mera.models.passes import Trees
from mera.train.packing import Example, answer_logits


@dataclass(frozen=True)
class Scored:
    examples: list[Example]
    losses: torch.Tensor
    """Of each example, summed over its answer."""
    exact: list[bool]
    """Whether greedy decoding would give each answer."""


def score_rows(
    model: Any, examples: Sequence[Example], trees: Trees | None, max_nodes: int | None = None
) -> Iterator[Scored]:
    for row, logits in answer_logits(model, examples, trees, max_nodes):
        targets = torch.tensor([token for example in row for token in example.answer], device=logits.device)
        lengths = [len(example.answer) for example in row]
        losses = cross_entropy(logits.float(), targets, reduction="none").split(lengths)
        hits = (logits.argmax(-1) == targets).cpu().split(lengths)
        yield Scored(row, torch.stack([loss.sum() for loss in losses]), [bool(hit.all()) for hit in hits])


@torch.no_grad()
def losses_by_slice(
    model: Any, examples: Sequence[Example], trees: Trees | None, max_nodes: int | None = None
) -> dict[str, float]:
    rows = score_rows(model, examples, trees, max_nodes)
    return {e.slice_id: loss for row in rows for e, loss in zip(row.examples, row.losses.tolist(), strict=True)}
