"""Train the tagger on frozen vectors, or together with the pretrained encoder."""

import math
import random
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate, groupby
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from mera.models.threads import giving_way
from mera.tiers.encoder.batches import arrays_of, distinct, stacked
from mera.tiers.encoder.network import Backbone, Tagger
from mera.tiers.encoder.passages import Passage
from mera.tiers.encoder.shapes import Form, Target
from mera.tiers.encoder.vectors import Tokens, Vectors, windows_of

_BATCH_TAPES, _BATCH_POSITIONS = 32, 2000
_RATE, _BACKBONE_RATE = 2e-3, 3e-4
_MAX_FEATURES = 12_000


class Lesson(NamedTuple):
    tape_id: str
    signature: int
    passages: Sequence[Passage]
    target: Target


@dataclass(frozen=True)
class Course:
    """What a tagger is trained on."""

    signatures: Sequence[Sequence[Form]]
    lessons: Sequence[Lesson]
    """A tape's come together."""
    frame: tuple[int, int]
    width: int


class Trainer:
    def __init__(self, course: Course) -> None:
        torch.manual_seed(0)
        self._course, self._random = course, random.Random(0)
        self._device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
        self._first_forms = [0, *accumulate(len(forms) + 1 for forms in course.signatures)]
        self._tapes = [list(some) for _, some in groupby(course.lessons, lambda lesson: lesson.tape_id)]
        counts = Counter[int]()
        for tape in self._tapes:
            counts.update(
                np.unique(np.concatenate([p.features for p in distinct([x.passages for x in tape])])).tolist()
            )
        self.vocabulary = np.array(sorted(h for h, n in counts.most_common(_MAX_FEATURES) if n > 1) or [0], np.uint32)
        widths = (span.width for one in course.lessons for seen in one.target.sightings for span in seen.spans)
        self.tagger = Tagger(course.width, len(self.vocabulary), course.signatures, max(widths, default=1))
        self.losses: list[tuple[int, float]] = []
        """By step."""

    def train(
        self, source: Mapping[Tokens, Vectors] | Backbone, epochs: int, seconds: float, tell: Callable[[float], None]
    ) -> float:
        """Gives the epochs that it had time for. The rate falls to nothing as the steps or the seconds run out."""
        groups: list[dict[str, Any]] = [
            {"params": list(self.tagger.to(self._device).train().parameters()), "peak": _RATE}
        ]
        if isinstance(source, Backbone):
            source.to(self._device).eval()
            tuned = [weight for weight in source.parameters() if weight.requires_grad]
            groups.append({"params": tuned, "peak": _BACKBONE_RATE})
        optimiser = torch.optim.AdamW(groups, weight_decay=0.05, betas=(0.9, 0.98), fused=True)
        started, seen, total = time.monotonic(), 0, epochs * len(self._course.lessons)
        for step, batch in enumerate(giving_way(batch for _ in range(epochs) for batch in self._batches()), 1):
            if (done := max(seen / total, (time.monotonic() - started) / seconds)) >= 1:
                break
            for group in optimiser.param_groups:
                group["lr"] = group["peak"] * min((done + 1e-3) / 0.06, 1 - done)
            (loss := self._loss(batch, source)).backward()
            if math.isfinite(value := loss.item()):
                self.losses.append((step, value))
            torch.nn.utils.clip_grad_norm_([w for group in optimiser.param_groups for w in group["params"]], 1.0)
            optimiser.step()
            optimiser.zero_grad()
            seen += len(batch)
            tell(done)
        return seen / len(self._course.lessons)

    def export(self, path: Path) -> None:
        lessons = [self._course.lessons[0]] * 2
        arrays = arrays_of([lesson.passages for lesson in lessons], len(lessons), self.vocabulary)
        inputs = {"vectors": torch.zeros(len(arrays["owners"]), self._course.width)}
        inputs |= {name: torch.from_numpy(array) for name, array in arrays.items()}
        self.tagger.export(inputs | {"signatures": torch.zeros(len(lessons), dtype=torch.long)}, path)

    def _batches(self) -> list[list[Lesson]]:
        """Whole tapes, whose calls share their passages, and of like length, so that little is padding."""
        sizes = [sum(map(len, tape[-1].passages)) for tape in self._tapes]
        order = sorted(range(len(sizes)), key=lambda index: sizes[index] * self._random.uniform(0.75, 1.25))
        batches, tapes, positions = [list[Lesson]()], 0, 0
        for index in order:
            if tapes >= _BATCH_TAPES or positions >= _BATCH_POSITIONS:
                batches.append([])
                tapes = positions = 0
            batches[-1] += self._tapes[index]
            tapes, positions = tapes + 1, positions + sizes[index]
        self._random.shuffle(batches)
        return batches

    def _loss(self, batch: Sequence[Lesson], source: Mapping[Tokens, Vectors] | Backbone) -> Tensor:
        """Any of the ways to a field's value is right, so their probabilities add up."""
        batch = sorted(batch, key=lambda lesson: not lesson.target.sightings)
        asked = max(1, sum(bool(lesson.target.sightings) for lesson in batch))
        requests = [lesson.passages for lesson in batch]
        arrays = {k: self._tensor(v) for k, v in arrays_of(requests, asked, self.vocabulary).items()}
        if isinstance(source, Backbone):
            vectors = self._encoded(distinct(requests), source)
        else:
            vectors = self._tensor(stacked(distinct(requests), source, self._course.width)).float()
        forms = self._tensor([self._first_forms[lesson.signature] + lesson.target.form for lesson in batch])
        signatures = self._tensor([lesson.signature for lesson in batch])
        by_form, by_field = self.tagger(vectors, **arrays, signatures=signatures, forms=forms[:asked])
        loss = functional.nll_loss(by_form, forms, reduction="sum")
        if ways := list(self._ways(batch[:asked], by_field.shape, arrays["ages"].shape[1])):
            longest = max(map(len, ways))
            places = self._tensor([some + [-1] * (longest - len(some)) for some in ways])
            loss = loss - by_field.flatten()[places].masked_fill(places < 0, -1e4).logsumexp(1).sum()
        return loss / len(batch)

    def _ways(self, batch: Sequence[Lesson], shape: torch.Size, length: int) -> Iterator[list[int]]:
        spans = self.tagger.choices_of.shape[1]
        meanings = spans + self.tagger.max_span * length
        for row, lesson in enumerate(batch):
            for column, seen in enumerate(lesson.target.sightings):
                start = (row * shape[1] + column) * shape[2]
                yield [
                    *(start + choice for choice in seen.choices),
                    *(start + spans + (width - 1) * length + first for first, width in seen.spans),
                    *(start + meanings + meaning * length + first for first, meaning in seen.meant),
                ]

    def _encoded(self, passages: Sequence[Passage], backbone: Backbone) -> Tensor:
        """What `TextEncoder` gives, with gradients."""
        (first, last), states = self._course.frame, dict[Tokens, Tensor]()
        by_size: dict[int, list[Tokens]] = defaultdict(list)
        for window in dict.fromkeys(w for passage in passages if passage.tokens for w in windows_of(passage.tokens)):
            by_size[max(len(window), 24).bit_length()].append(window)
        for windows in by_size.values():
            longest = max(map(len, windows))
            tokens = self._tensor([[first, *one, *[last] * (1 + longest - len(one))] for one in windows])
            mask = self._tensor([[1] * (len(one) + 2) + [0] * (longest - len(one)) for one in windows])
            states.update(zip(windows, backbone(tokens, mask).unbind(), strict=True))
        rows = []
        for passage in passages:
            if passage.tokens:
                own = [states[window][: 1 + len(window)] for window in windows_of(passage.tokens)]
                rows += own if len(own) == 1 else [torch.stack([w[:1] for w in own]).mean(0), *(w[1:] for w in own)]
            else:
                rows.append(torch.zeros(len(passage), backbone.width, device=self._device))
        return torch.cat(rows)

    def _tensor(self, values: object) -> Tensor:
        return torch.as_tensor(values, device=self._device)
