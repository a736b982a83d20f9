"""Sample a group of answers to each prompt, and have them rewarded."""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from mera.models.batches import Batch, Call, batch_for
from mera.models.decoding import Sampler
from mera.models.protocol import Decoded
from mera.train.grpo_settings import GrpoSettings
from mera.train.lora import Learner

Reward = Callable[[Sequence[tuple[int, str]]], Sequence[float]]
"""A reward for each pair of a prompt's index and an answer. No pair comes twice in one call."""

# Samples share most of their tokens, so far more of them than of served calls fit in a batch.
_BATCH_SAMPLES = 256


@dataclass(frozen=True)
class Group:
    prompt: list[int]
    answers: list[list[int]]
    rewards: list[float]


class Rollouts:
    def __init__(
        self, learner: Learner, prompts: Sequence[list[int]], reward: Reward, settings: GrpoSettings, answer_tokens: int
    ) -> None:
        sampler = Sampler(settings.temperature, settings.top_p, torch.Generator().manual_seed(settings.seed))
        self._batch = batch_for(learner.model, learner.packed, choose=sampler, max_calls=_BATCH_SAMPLES)
        self._tokenizer = learner.tokenizer
        self._prompts = prompts
        self._reward = reward
        self._samples = settings.samples
        self._answer_tokens = answer_tokens

    def groups(self, indices: Sequence[int], deadline: float = math.inf) -> list[Group]:
        """From the adapter as it is now. There are none if time runs out. An unfinished answer earns 0."""
        asked = [index for index in indices for _ in range(self._samples)]
        prompts = [self._prompts[index] for index in asked]
        answers = decode_all(self._batch, prompts, self._tokenizer.terminator, self._answer_tokens, deadline)
        if answers is None:
            return []
        completions = map(self._tokenizer.completion, prompts, answers)
        pairs = [(index, c.text) if c.finished else None for index, c in zip(asked, completions, strict=True)]
        distinct = [pair for pair in dict.fromkeys(pairs) if pair]
        earned = dict(zip(distinct, self._reward(distinct) if distinct else (), strict=True))
        rewards = [float(earned[pair]) if pair else 0.0 for pair in pairs]
        tokens = [answer.tokens for answer in answers]
        return [
            Group(prompts[i], tokens[i : i + self._samples], rewards[i : i + self._samples])
            for i in range(0, len(asked), self._samples)
        ]


def decode_all(
    batch: Batch, prompts: Sequence[list[int]], terminator: int, max_tokens: int, deadline: float = math.inf
) -> list[Decoded] | None:
    """None if time runs out. The batch is left empty, because its cache holds for these weights alone."""
    calls = [Call(prompt) for prompt in prompts]
    waiting = iter(calls)
    try:
        while time.monotonic() < deadline:
            batch.step(lambda: next(waiting, None))
            if not batch.calls:
                return [call.answer for call in calls]
            for call in batch.calls:
                if call.answer.ended(terminator, max_tokens):
                    batch.remove(call)
        return None
    finally:
        batch.clear()
