"""Rollouts of many turns. Whatever comes between the model's answers is in the next prompt, and bears no loss."""

import math
import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

from mera.models.batches import Call
from mera.models.protocol import Decoded
from mera.train.grpo_settings import GrpoSettings
from mera.train.lora import Learner
from mera.train.rollouts import Turns, sampling_batch


class Dialogue(Protocol):
    def prompt(self) -> list[int] | None:
        """For the next turn. None once it is over."""

    def take(self, prompt: list[int], answer: Decoded, /) -> None: ...

    def reward(self) -> float: ...


@dataclass(frozen=True)
class DialogueGroup:
    rollouts: list[Turns]
    rewards: list[float]


class Dialogues:
    """`begin` makes a new dialogue for a task's index."""

    def __init__(
        self, learner: Learner, begin: Callable[[int], Dialogue], settings: GrpoSettings, answer_tokens: int
    ) -> None:
        self._batch, self._begin, self._samples = sampling_batch(learner, settings), begin, settings.samples
        self._stop = learner.tokenizer.terminator, answer_tokens

    def groups(self, indices: Sequence[int], deadline: float = math.inf) -> list[DialogueGroup]:
        """From the adapter as it is now. There are none if time runs out."""
        dialogues = [self._begin(index) for index in indices for _ in range(self._samples)]
        if (rollouts := self._play(dialogues, deadline)) is None:
            return []
        rewards, size = [dialogue.reward() for dialogue in dialogues], self._samples
        return [DialogueGroup(rollouts[i : i + size], rewards[i : i + size]) for i in range(0, len(rewards), size)]

    def _play(self, dialogues: Sequence[Dialogue], deadline: float) -> list[Turns] | None:
        """No dialogue waits for another's turn, and the cache keeps its earlier ones."""
        rollouts, waiting, owners = [Turns() for _ in dialogues], deque[Call](), dict[Call, int]()

        def ask(index: int) -> None:
            if prompt := dialogues[index].prompt():
                waiting.append(call := Call(prompt))
                owners[call] = index

        for index in range(len(dialogues)):
            ask(index)
        try:
            while owners and time.monotonic() < deadline:
                self._batch.step(lambda: waiting.popleft() if waiting else None)
                for call in self._batch.calls:
                    if call.answer.ended(*self._stop):
                        self._batch.remove(call)
                        rollouts[index := owners.pop(call)].append((call.prompt, call.answer.tokens))
                        dialogues[index].take(call.prompt, call.answer)
                        ask(index)
            return None if owners else rollouts
        finally:
            self._batch.clear()  # Its cache holds for these weights alone.
