"""GRPO against a clock, with DAPO's asymmetric clip, dropped groups and token-level loss.

Unlike in DAPO, a dropped group is not replaced, so that a step takes bounded time even if every group is dropped.
"""

import math
import random
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import fmean, stdev
from typing import cast

import torch

from mera.core.curves import thinned
from mera.tiers.decoder.engine.tree import PrefixTree
from mera.tiers.decoder.train.lora import Learner
from mera.tiers.decoder.train.packing import rows_of
from mera.tiers.decoder.train.rollouts import Helper, Reward, Rewarded, Rollouts, Source
from mera.tiers.decoder.train.settings import GrpoResult, GrpoSettings
from mera.tiers.decoder.train.tokenized import Example

_WARM_UP, _WARM_UP_UPDATES = 0.1, 5
_REWARD_STEPS = 10
_SAVE_SECONDS = 2.0
_LEAST_SPREAD = 1e-4

Weights = Mapping[str, torch.Tensor]


@dataclass(frozen=True, kw_only=True)
class Sample(Example):
    advantage: float
    weight: float
    """Of each of its tokens in the step's loss."""


@dataclass
class Row:
    """Samples that are run together. The log-probabilities are of their answers' tokens, end to end."""

    samples: list[Sample]
    reference: torch.Tensor | None = None
    old: torch.Tensor | None = None
    """Under the adapter that sampled them. The first pass sets it."""


def reinforce(
    base: Path,
    start: Path,
    prompts: Sequence[list[int]],
    reward: Reward,
    settings: GrpoSettings,
    answer_tokens: int,
    output: Path,
    on_step: Callable[[GrpoResult], None] = lambda _: None,
    helpers: Sequence[Helper] = (),
) -> GrpoResult:
    """Go on from the adapter in `start` until time is up, and write a PEFT adapter to `output`, changed or not."""

    def rollouts(learner: Learner) -> Rollouts:
        return Rollouts(learner, prompts, reward, settings, answer_tokens, helpers)

    return reinforce_with(base, start, len(prompts), rollouts, settings, output, on_step)


def reinforce_with(
    base: Path,
    start: Path,
    tasks: int,
    source: Callable[[Learner], Source],
    settings: GrpoSettings,
    output: Path,
    on_step: Callable[[GrpoResult], None],
) -> GrpoResult:
    """As `reinforce`, on rollouts of any number of turns."""
    started = time.monotonic()
    seconds = settings.max_minutes * 60
    deadline = started + seconds - min(_SAVE_SECONDS, seconds / 10)
    learner = Learner(base, start, settings.seed)
    reference = _copy(learner.weights) if settings.kl else None
    rollouts = source(learner)
    state, rewards, first_step = GrpoResult(), list[float](), time.monotonic()
    for indices in _shuffled_steps(tasks, settings):
        try:
            groups = rollouts.groups(indices, deadline)
        except (FloatingPointError, torch.OutOfMemoryError):  # What it has learned is the gate's to judge.
            break
        if not groups:
            break
        kept = [group for group in groups if len(set(group.rewards)) > 1 or not settings.drop_equal_groups]
        updates = _learn(learner, kept, settings, reference, state, deadline)

        now = time.monotonic()
        rewards.append(fmean(fmean(group.rewards) for group in groups))
        window = min(_REWARD_STEPS, math.ceil(len(rewards) / 2))
        state = GrpoResult(
            done=min(1.0, (now - first_step) / (deadline - first_step)),
            steps=len(rewards),
            updates=updates,
            groups=state.groups + len(groups),
            groups_dropped=state.groups_dropped + len(groups) - len(kept),
            first_reward=fmean(rewards[:window]),
            last_reward=fmean(rewards[-window:]),
            curve=thinned(list(enumerate(rewards, 1))),
            seconds=now - started,
        )
        on_step(state)
    probe = learner.save(output)
    return state.model_copy(update={"done": 1.0, "seconds": time.monotonic() - started, "probe": probe})


def _learn(
    learner: Learner,
    groups: Sequence[Rewarded],
    settings: GrpoSettings,
    reference: Weights | None,
    state: GrpoResult,
    deadline: float,
) -> int:
    """How many updates there have been by its end."""
    rows: list[Row] = []
    updates = state.updates

    def accumulate(is_first: bool) -> float | None:
        if is_first:
            rows[:] = rows_for(learner, groups, settings)
        elif nodes != learner.row_nodes:  # Smaller rows would lose the probabilities that the clip is measured from.
            return None
        return accumulate_gradients(learner, rows, settings, reference, deadline)

    for count in range(settings.updates_per_step if groups else 0):
        nodes = learner.row_nodes
        if learner.within_memory(partial(accumulate, count == 0)) is None:
            break
        warmth = min(1.0, max(state.done / _WARM_UP, (updates + 1) / _WARM_UP_UPDATES))
        updates += learner.step(settings.learning_rate * warmth * (1 - state.done))
    return updates


def rows_for(learner: Learner, groups: Sequence[Rewarded], settings: GrpoSettings) -> list[Row]:
    count = sum(len(group.rewards) for group in groups)
    tokens = sum(len(answer) for group in groups for turns in group.rollouts for _, answer in turns)
    samples = []
    for group in groups:
        mean, spread = fmean(group.rewards), stdev(group.rewards) + _LEAST_SPREAD
        for turns, reward in zip(group.rollouts, group.rewards, strict=True):
            shared_by = tokens if settings.token_level_loss else count * sum(len(answer) for _, answer in turns)
            samples += [Sample("", *turn, advantage=(reward - mean) / spread, weight=1 / shared_by) for turn in turns]
    if not learner.trees or not samples:
        return [Row([sample]) for sample in samples]
    return [Row(cast("list[Sample]", row)) for row in rows_of(samples, learner.row_nodes)]


def accumulate_gradients(
    learner: Learner, rows: Sequence[Row], settings: GrpoSettings, reference: Weights | None, deadline: float = math.inf
) -> float | None:
    """The loss of one pass, or None if time ran out before its end."""
    total = 0.0
    for row in rows:
        if time.monotonic() > deadline:
            return None
        if reference is not None and row.reference is None:
            with _swapped(learner.weights, reference):
                row.reference = log_probabilities(learner, row.samples, settings.temperature)
        new = log_probabilities(learner, row.samples, settings.temperature)
        if row.old is None:
            row.old = new.detach()
        advantage, weight = new.new_tensor([(s.advantage, s.weight) for s in row.samples for _ in s.answer]).T
        ratio = (new - row.old).exp()
        clipped = ratio.clamp(1 - settings.clip_low, 1 + settings.clip_high)
        losses = -torch.minimum(ratio * advantage, clipped * advantage)
        if row.reference is not None:
            gap = row.reference - new
            # Without the ratio, the estimate's gradient would be that of the divergence the other way round.
            losses = losses + settings.kl * ratio * (gap.exp() - gap - 1)
        (loss := losses @ weight).backward()
        total += loss.item()
    return total


def log_probabilities(learner: Learner, samples: Sequence[Sample], temperature: float) -> torch.Tensor:
    model = learner.model
    if learner.trees:
        tree = PrefixTree()
        nodes = torch.tensor([node for s in samples for node in tree.add(s.inputs)[len(s.prompt) - 1 :]])
        distinct, places = nodes.unique(return_inverse=True)
        logits = learner.trees(tree.as_pass(distinct.tolist()))
    else:
        (sample,) = samples
        inputs = torch.tensor([sample.inputs], device=model.device)
        logits = model(input_ids=inputs, use_cache=False).logits[0, len(sample.prompt) - 1 :]
        places = torch.arange(len(logits))
    targets = [token for sample in samples for token in sample.answer]
    return torch.log_softmax(logits.float() / temperature, -1)[places.tolist(), targets]


def _shuffled_steps(count: int, settings: GrpoSettings) -> Iterator[list[int]]:
    rng = random.Random(settings.seed)
    while count:
        order = rng.sample(range(count), count)
        for i in range(0, count, settings.prompts_per_step):
            yield order[i : i + settings.prompts_per_step]


def _copy(weights: Weights) -> Weights:
    return {name: weight.detach().clone() for name, weight in weights.items()}


@contextmanager
def _swapped(weights: Weights, others: Weights) -> Iterator[None]:
    """The same network with another adapter's weights, which spares a second copy of the base."""
    own = _copy(weights)
    with torch.no_grad():
        for name, weight in weights.items():
            weight.copy_(others[name])
        try:
            yield
        finally:
            for name, weight in weights.items():
                weight.copy_(own[name])
