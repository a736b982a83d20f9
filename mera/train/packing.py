"""Examples into steps, and a step's logits with no padding and each shared prefix computed once."""

import random
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from mera.models.passes import Trees
from mera.models.tree import PrefixTree

ROW_NODES = {"cpu": 1024, "cuda": 4096}


@dataclass(frozen=True)
class Example:
    """The loss covers `answer`, which ends with its terminator. Tool output is only ever in `prompt`."""

    tape_id: str
    prompt: list[int]
    answer: list[int]
    slice_id: str = ""
    signature: str = ""

    @property
    def inputs(self) -> list[int]:
        return self.prompt + self.answer[:-1]


def shuffled_steps(examples: Sequence[Example], batch_size: int, rng: random.Random) -> Iterator[list[Example]]:
    """One epoch. A tape's calls go together because each one's prompt extends the last one's."""
    tapes: dict[str, list[Example]] = defaultdict(list)
    for example in examples:
        tapes[example.tape_id].append(example)
    runs = [tape[i : i + batch_size] for tape in tapes.values() for i in range(0, len(tape), batch_size)]
    rng.shuffle(runs)
    step: list[Example] = []
    for run in runs:
        step += run
        if len(step) >= batch_size:
            yield step
            step = []
    if step:
        yield step


def rows_of(step: Sequence[Example], max_nodes: int) -> Iterator[list[Example]]:
    """Split a step so that each part's tree has at most `max_nodes` beside one example's. An example is never cut."""
    tree, row = PrefixTree(), list[Example]()
    for example in sorted(step, key=lambda example: example.prompt):
        if row and len(tree) + tree.growth(example.inputs) > max_nodes + len(row[0].inputs):
            yield row
            tree, row = PrefixTree(), []
        tree.add(example.inputs)
        row.append(example)
    if row:
        yield row


def answer_logits(
    model: Any, examples: Sequence[Example], trees: Trees | None, max_nodes: int | None = None
) -> Iterator[tuple[list[Example], torch.Tensor]]:
    """Each row's examples, with the logits that predict their answers' tokens in turn.

    With no `trees`, each example is an ordinary row: the reference, and the way for the other architectures.
    """
    if not trees:
        for example in examples:
            inputs = torch.tensor([example.inputs], device=model.device)
            yield [example], model(input_ids=inputs, use_cache=False).logits[0, len(example.prompt) - 1 :]
        return
    for row in rows_of(examples, ROW_NODES[model.device.type] if max_nodes is None else max_nodes):
        tree = PrefixTree()
        nodes = [node for example in row for node in tree.add(example.inputs)[len(example.prompt) - 1 :]]
        yield row, trees(tree.as_pass(nodes))
