"""Fit one tagger for all the signatures that want one: on frozen vectors first, and then fine-tuned if that may pay."""

import math
import shutil
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import torch
from safetensors.numpy import save_file
from tokenizers import Tokenizer

from mera.core import progress
from mera.core.cores import CORES
from mera.core.curves import Curve, thinned
from mera.models.pinning import BaseModelRef
from mera.tiers.encoder.batches import distinct
from mera.tiers.encoder.heads import Answer, TaggerHead
from mera.tiers.encoder.network import Backbone
from mera.tiers.encoder.shapes import Example
from mera.tiers.encoder.task import Task, embed
from mera.tiers.encoder.tier import TAGGER_FILE, Method
from mera.tiers.encoder.training import Course, Lesson, Trainer
from mera.tiers.encoder.vectors import TextEncoder, Tokens, Vectors, frame_of

# For each core and minute of `encoder.max_minutes`. Work is planned by counts, so a busy machine trains the same model.
_TAGGED_POSITIONS, _TUNED_TOKENS = 250_000, 20_000
_MINILM_WEIGHTS = 10.6e6
"""Those that are tuned in the model that `_TUNED_TOKENS` is for."""
_EPOCHS, _TUNING_EPOCHS, _MOST_EPOCHS = 6, 4, 30
_LEAST_LESSONS = 12_000
"""Over all epochs, so a small log gets more of them."""
_TRIAL_LESSONS = 2000
"""Of a signature, where fine-tuning may follow. Enough to find that its traffic is too regular to need that."""


class Tagging:
    def __init__(
        self,
        tasks: Sequence[Task],
        base: BaseModelRef,
        tokenizer: Tokenizer,
        frozen: TextEncoder,
        merit: Callable[[Sequence[Example], Sequence[Answer]], float],
        minutes: float,
    ) -> None:
        self._tasks, self._base, self._tokenizer, self._frozen, self._merit = tasks, base, tokenizer, frozen, merit
        self._core_minutes, self._seconds_left, self._notes = CORES * minutes, 60 * minutes, list[str]()
        self.curves: dict[str, Curve] = {}

    def fit(self, folder: Path) -> list[str]:
        """It gives each task the better tagger's merit, stores that tagger if any task keeps it, and returns notes."""
        lessons, backbone = self._lessons(), Backbone(self._base.folder(), is_tuned=True)
        tuning_epochs = self._tuning_epochs(lessons, backbone)
        first = self._lessons(_TRIAL_LESSONS) if tuning_epochs else lessons
        held_out = [example for task in self._tasks for example in task.held_out]
        vectors = embed(self._frozen, [*first, *held_out], by_token=True)
        room = _TAGGED_POSITIONS * self._core_minutes / sum(map(len, distinct([one.passages for one in first])))
        with tempfile.TemporaryDirectory() as scratch:
            kept: Method = "tagger"
            self._attempt(kept, first, vectors, max(2, _epochs(_EPOCHS, first, room)), Path(scratch, kept))
            if tuning_epochs and any(task.has_room for task in self._tasks):
                self._attempt("fine-tuned", lessons, backbone, tuning_epochs, Path(scratch, "fine-tuned"))
                kept = max(kept, "fine-tuned", key=self._served)
                for task in self._tasks:
                    del task.merits["tagger" if kept == "fine-tuned" else "fine-tuned"]
            if any(task.method == kept for task in self._tasks):
                shutil.copytree(Path(scratch, kept), folder, dirs_exist_ok=True)
        return self._notes

    def _lessons(self, most: int | None = None) -> list[Lesson]:
        return [
            Lesson(example.tape_id, number, example.passages, target)
            for number, task in enumerate(self._tasks)
            for example, target in zip(task.examples[: task.trained][:most], task.targets, strict=False)
        ]

    def _tuning_epochs(self, lessons: Sequence[Lesson], backbone: Backbone) -> int:
        """0 where there is no time for two."""
        size = sum(weight.numel() for weight in backbone.parameters() if weight.requires_grad) / _MINILM_WEIGHTS
        tokens = sum(len(passage.tokens) for passage in distinct([lesson.passages for lesson in lessons]))
        room = _MOST_EPOCHS if torch.cuda.is_available() else _TUNED_TOKENS * self._core_minutes / size / max(1, tokens)
        return _epochs(_TUNING_EPOCHS, lessons, room) if room >= 2 else 0

    def _attempt(
        self,
        method: Method,
        lessons: Sequence[Lesson],
        source: Mapping[Tokens, Vectors] | Backbone,
        epochs: int,
        folder: Path,
    ) -> None:
        """It is scored as exported, since that is what would serve."""
        stage, started = "Training the tagger" if method == "tagger" else "Fine-tuning", time.monotonic()
        forms, width = [task.forms for task in self._tasks], self._frozen.width
        trainer = Trainer(Course(forms, lessons, frame_of(self._tokenizer), width))
        if (done := trainer.train(source, epochs, max(1, self._seconds_left), progress.teller(stage))) < epochs:
            self._notes.append(f"{stage} ran out of encoder.max_minutes after {done:.1f} of {epochs} epochs.")
        self.curves["tagger_loss" if method == "tagger" else "fine_tuning_loss"] = thinned(trainer.losses)
        self._seconds_left -= time.monotonic() - started
        folder.mkdir(0o700)
        trainer.export(folder / TAGGER_FILE)
        save_file({"features": trainer.vocabulary}, (folder / TAGGER_FILE).with_suffix(".safetensors"))
        if isinstance(source, Backbone):
            source.export(folder / "tuned.onnx")
            texts = (passage.tokens for task in self._tasks for one in task.held_out for passage in one.passages)
            source = TextEncoder(folder / "tuned.onnx", self._tokenizer, "").encode(texts, by_token=True)
        head = TaggerHead(folder / TAGGER_FILE, forms)
        for number, task in enumerate(self._tasks):
            answers = [head.answer(number, example.passages, source, width) for example in task.held_out]
            task.merits[method] = self._merit(task.held_out, answers)
        summary = f"{done:.3g} epochs of {len(lessons):,} calls; might serve {self._served(method):.0%}"
        progress.report(stage, 1, summary)

    def _served(self, method: Method) -> float:
        sizes = [len(task.held_out) for task in self._tasks]
        return sum(task.merits[method] * size for task, size in zip(self._tasks, sizes, strict=True)) / sum(sizes)


def _epochs(usual: int, lessons: Sequence[Lesson], room: float) -> int:
    return min(max(usual, math.ceil(_LEAST_LESSONS / len(lessons))), _MOST_EPOCHS, int(room))
