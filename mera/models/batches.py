"""The calls that are being decoded, advanced one step at a time."""

from collections.abc import Callable, Iterator
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch

from mera.models.decoding import Choose, decode_plain, likeliest, plain_steps
from mera.models.network import supports_trees
from mera.models.prefixes import ROOT, Prefixes, SlotCache
from mera.models.protocol import Decoded
from mera.models.tree import attention_bias

CACHE_TOKENS = 8192
# Every token in a step attends over all that the batch holds, so past this size it costs more than it shares.
_BATCH_CALLS, _BATCH_TOKENS = 48, 1024
# A long prompt is read over several steps, so that the answers beside it keep coming.
_STEP_TOKENS = 256


@dataclass(eq=False)
class Call:
    prompt: list[int]
    answer: Decoded = field(default_factory=Decoded)
    result: Future[Decoded] = field(default_factory=Future)


Waiting = Callable[[], Call | None]


class Batch(Protocol):
    @property
    def calls(self) -> list[Call]: ...

    def step(self, waiting: Waiting) -> None:
        """Take in the waiting calls that there is room for, and run the network once."""

    def remove(self, call: Call) -> None: ...

    def clear(self) -> None:
        """Forget the calls, and everything computed."""


class RowBatch:
    """One call at a time, with no prefix cache."""

    def __init__(self, network: Any, choose: Choose = likeliest) -> None:
        self._network = network
        self._choose = choose
        self._steps: dict[Call, Iterator[None]] = {}

    @property
    def calls(self) -> list[Call]:
        return list(self._steps)

    def step(self, waiting: Waiting) -> None:
        if not self._steps and (call := waiting()):
            self._steps[call] = plain_steps(self._network, call.prompt, call.answer, self._choose)
        for steps in self._steps.values():
            next(steps)

    def remove(self, call: Call) -> None:
        del self._steps[call]

    def clear(self) -> None:
        self._steps.clear()


@dataclass
class _Step:
    rows: dict[int, int] = field(default_factory=dict)
    """The row of each slot that the step computes."""
    tokens: list[int] = field(default_factory=list)
    depths: list[int] = field(default_factory=list)
    runs: list[tuple[slice, list[int]]] = field(default_factory=list)
    """Consecutive rows, with the path that they lie on."""
    ends: dict[Call, int] = field(default_factory=dict)
    """The row that gives each call its next token."""


class TreeBatch:
    """All calls in one row, as branches of the cached prefix tree."""

    def __init__(
        self, network: Any, cache_tokens: int = CACHE_TOKENS, choose: Choose = likeliest, max_calls: int = _BATCH_CALLS
    ) -> None:
        self._network = network
        self._choose = choose
        self._max_calls = max_calls
        self._capacity = cache_tokens
        self.clear()

    @property
    def calls(self) -> list[Call]:
        return list(self._paths)

    @torch.inference_mode()
    def step(self, waiting: Waiting) -> None:
        step = _Step()
        for running in self._paths:
            self._plan(running, step)
        while self._has_room(step) and (call := waiting()):
            self._paths[call] = []
            self._plan(call, step)
        if step.rows:
            for call, chosen in zip(step.ends, self._choose(self._forward(step)), strict=True):
                call.answer.add(*chosen)

    def remove(self, call: Call) -> None:
        self._prefixes.release(self._paths.pop(call))

    def clear(self) -> None:
        self._paths: dict[Call, list[int]] = {}
        self._prefixes = Prefixes(self._capacity)
        self._cache = SlotCache(self._capacity)

    def _has_room(self, step: _Step) -> bool:
        beside_longest = len(self._prefixes.held) - max(map(len, self._paths.values()), default=0)
        return len(self._paths) < self._max_calls and len(step.rows) < _STEP_TOKENS and beside_longest < _BATCH_TOKENS

    def _plan(self, call: Call, step: _Step) -> None:
        path, tokens, first = self._paths[call], call.prompt + call.answer.tokens, len(step.rows)
        for depth in range(len(path), len(tokens)):
            parent, last = path[-1] if path else ROOT, depth == len(tokens) - 1
            known = self._prefixes.knows(parent, tokens[depth])
            if not known and not last and len(step.rows) >= _STEP_TOKENS:
                break
            path.append(slot := self._prefixes.hold(parent, tokens[depth]))
            # Logits are not cached, so the last token is computed even if it is known.
            if (last or not known) and slot not in step.rows:
                step.rows[slot] = len(step.rows)
                step.tokens.append(tokens[depth])
                step.depths.append(depth)
            if last:
                step.ends[call] = step.rows[slot]
        if len(step.rows) > first:
            step.runs.append((slice(first, len(step.rows)), path))

    def _forward(self, step: _Step) -> torch.Tensor:
        device = self._network.device
        read, depths = torch.tensor(sorted(self._prefixes.held)), torch.tensor(step.depths)
        visible = torch.zeros(len(depths), len(read), dtype=torch.bool)
        for rows, path in step.runs:
            visible[rows, torch.searchsorted(read, torch.tensor(path))] = torch.arange(len(path)) <= depths[rows, None]
        self._cache.aim(torch.tensor(list(step.rows), device=device), read.to(device))
        # Samples of one prompt end at the same row until they differ.
        ends = {row: place for place, row in enumerate(dict.fromkeys(step.ends.values()))}
        output = self._network(
            input_ids=torch.tensor([step.tokens], device=device),
            position_ids=depths[None].to(device),
            attention_mask=attention_bias(visible.to(device), self._network.dtype),
            logits_to_keep=torch.tensor(list(ends), dtype=torch.long, device=device),
            cache=self._cache,
            use_cache=True,
        )
        logits: torch.Tensor = output.logits[0]
        return logits if len(ends) == len(step.ends) else logits[[ends[row] for row in step.ends.values()]]


def batch_for(
    network: Any, cache_tokens: int = CACHE_TOKENS, choose: Choose = likeliest, max_calls: int = _BATCH_CALLS
) -> Batch:
    if supports_trees(network) and _supports_slots(network):
        return TreeBatch(network, cache_tokens, choose, max_calls)
    return RowBatch(network, choose)


def _supports_slots(network: Any) -> bool:
    """An architecture may reach into its cache in ways that ours does not offer."""
    call, batch = Call([5, 6, 7]), TreeBatch(network, cache_tokens=8)
    arrivals = iter([call])
    try:
        for _ in range(2):
            batch.step(lambda: next(arrivals, None))
    except (RuntimeError, TypeError, ValueError, LookupError, AttributeError, FloatingPointError):
        return False
    plain = decode_plain(network, call.prompt, terminator=-1, max_tokens=2)
    tolerance = 1e-3 if network.dtype == torch.float32 else 0.5
    return abs(call.answer.log_probability - plain.log_probability) <= tolerance
