"""SFT and then GRPO, against the best SFT in the same time, on sums that the student gets right only sometimes."""

import argparse
import json
import random
import sys
import tempfile
import time
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain, combinations_with_replacement, count
from pathlib import Path
from statistics import NormalDist, fmean, stdev

from mera.core.telemetry import turn_off_telemetry

turn_off_telemetry()

from transformers.utils.logging import disable_progress_bar  # noqa: E402

from mera.models.batches import batch_for  # noqa: E402
from mera.models.network import load_base, merge_adapter  # noqa: E402
from mera.models.protocol import Turn  # noqa: E402
from mera.models.student import StudentSettings, pin_student  # noqa: E402
from mera.models.tokens import ChatTokenizer  # noqa: E402
from mera.train.grpo import reinforce  # noqa: E402
from mera.train.grpo_settings import GrpoSettings  # noqa: E402
from mera.train.packing import Example  # noqa: E402
from mera.train.rollouts import decode_all  # noqa: E402
from mera.train.settings import TrainSettings  # noqa: E402
from mera.train.sft import train_adapter  # noqa: E402

DEMONSTRATIONS, VALIDATION_TASKS, TEST_TASKS = 32, 150, 400
ANSWER_TOKENS = 6
# Learning rates and epochs.
WARM_START = (3e-4, 4)
PEERS = [WARM_START, (1e-4, 4), (1e-3, 4), (1e-4, 8), (3e-4, 8), (3e-4, 24)]
GRPO = GrpoSettings()


@dataclass(frozen=True)
class Task:
    prompt: list[int]
    answer: str

    def is_solved_by(self, text: str) -> bool:
        return text.strip() == self.answer


class Bench:
    def __init__(self, scratch: Path) -> None:
        self.base = pin_student(StudentSettings(), scratch).folder()
        self.tokenizer = ChatTokenizer(self.base)
        self.scratch = scratch
        # A pair of numbers is used in one order only, so that no split holds another's task turned round.
        rng, pairs = random.Random(0), list(combinations_with_replacement(range(10, 100), 2))
        tasks = [self._task(*rng.sample(pair, 2)) for pair in rng.sample(pairs, len(pairs))]
        self.test, rest = tasks[:TEST_TASKS], tasks[TEST_TASKS:]
        self.validation, self.train = rest[:VALIDATION_TASKS], rest[VALIDATION_TASKS:]

    def sft(self, seed: int, learning_rate: float, epochs: int) -> Path:
        shown = random.Random(seed).sample(self.train, DEMONSTRATIONS)
        examples = [Example(str(i), task.prompt, self.tokenizer.answer(task.answer)) for i, task in enumerate(shown)]
        output = Path(tempfile.mkdtemp(dir=self.scratch))
        train_adapter(self.base, examples, TrainSettings(learning_rate=learning_rate, epochs=epochs, seed=seed), output)
        return output

    def reward(self, answers: Sequence[tuple[int, str]]) -> list[float]:
        return [float(self.train[index].is_solved_by(text)) for index, text in answers]

    def solved(self, adapter: Path, tasks: Sequence[Task]) -> list[bool]:
        """By greedy decoding, as in serving."""
        batch, prompts = batch_for(merge_adapter(load_base(self.base), adapter)), [task.prompt for task in tasks]
        answers = decode_all(batch, prompts, self.tokenizer.terminator, ANSWER_TOKENS) or []
        completions = map(self.tokenizer.completion, prompts, answers)
        return [c.finished and task.is_solved_by(c.text) for task, c in zip(tasks, completions, strict=True)]

    def _task(self, a: int, b: int) -> Task:
        return Task(self.tokenizer.prompt((Turn("system", "Add."), Turn("user", f"{a}+{b}"))), str(a + b))
