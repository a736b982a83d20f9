"""Fit the encoder tier: learn each signature's shapes, try the methods that could suit it, and keep the best."""

import shutil
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import partial
from itertools import accumulate
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

from mera.core import progress
from mera.core.chat import Request, text_of
from mera.core.cores import CORES
from mera.core.curves import Curve
from mera.core.errors import InputError, MeraError, brief
from mera.core.slices import Slice
from mera.core.values import file_digest
from mera.core.verdict import Verdict
from mera.models.pinning import BaseModelRef
from mera.providers.support import unsupported
from mera.tiers.encoder.heads import Answer, Floats, LinearHead, pooled
from mera.tiers.encoder.kind import EncoderSettings
from mera.tiers.encoder.linear import fit_linear
from mera.tiers.encoder.passages import PassageReader, TooLongError, fixed_text
from mera.tiers.encoder.pretrained import FROZEN, exported, pin_encoder
from mera.tiers.encoder.shapes import Example, learn_forms
from mera.tiers.encoder.task import Task, embed, merit
from mera.tiers.encoder.tier import BACKEND, HEADS_FILE, Head, Heads, proposal_of
from mera.tiers.encoder.vectors import TOKENIZER_FILE, TextEncoder, Tokens, open_tokenizer
from mera.tiers.protocol import ENCODER, CrossFitted, Declined, Proposal, TierSpec, TrainingData

_MIN_ANSWERS, _NAME_CHARS = 20, 200
_EMBEDDED_TOKENS = 50_000
"""For each core and minute of `encoder.max_minutes`."""


def fit_encoder(
    data: TrainingData, folder: Path, settings: EncoderSettings, root: Path, cache: Path
) -> CrossFitted | Declined:
    """`cache` keeps the exported model and its vectors for the next cycle."""
    progress.report("Fetching the encoder", 0)
    try:
        said = (m for slice, _ in data.train[:: 1 + len(data.train) // 500] for m in slice.request.conversation)
        base = pin_encoder(settings, root, [text_of(message)[:2000] for message in said if message["role"] == "user"])
        source = exported(base, cache)
    except Exception as error:  # Whatever the Hub, transformers or the exporter raises.
        reason = str(error) if isinstance(error, MeraError) else f"The encoder can't be used: {brief(error)}."
        if settings.model:
            raise InputError(f"{reason} encoder.model needs a tokenizer.json and a model like BERT.") from error
        return Declined(reason.rstrip("."))  # A machine with no way to the Hub still has its other tiers.
    progress.report("Fetching the encoder", 1, base.name)
    return _Fitting(data, folder, settings, base, source, cache).run()


class _Fitting:
    def __init__(
        self, data: TrainingData, folder: Path, settings: EncoderSettings, base: BaseModelRef, source: Path, cache: Path
    ) -> None:
        self._data, self._folder, self._base, self._source = data, folder, base, source
        self._tokenizer, self._merit = open_tokenizer(source), partial(merit, data.margin, data.agreement)
        self._encoder = TextEncoder(source / FROZEN, self._tokenizer, file_digest(source / "frozen.weights"), cache)
        self._minutes, self._notes = settings.max_minutes, list[str]()
        self._linear: dict[Task, tuple[LinearHead, list[Answer]]] = {}

    def run(self) -> CrossFitted | Declined:
        if not (tasks := self._tasks()):
            return Declined("no prompt's answers are labels, or JSON or single tool calls whose values can be found")
        for task in (task for task in tasks if task.suits_linear):
            self._fit_linear(task)
        curves: dict[str, Curve] = {}
        if tagged := [task for task in tasks if task.wants_a_tagger]:
            from mera.tiers.encoder.tagging import Tagging  # It imports torch.

            tagging = Tagging(tagged, self._base, self._tokenizer, self._encoder, self._merit, self._minutes)
            self._notes += tagging.fit(self._folder)
            curves = tagging.curves
        if not (tasks := [task for task in tasks if task.merits]):
            return Declined("the calibrate split has no call to choose a method on")
        heads = {task.id: Head(method=task.method, forms=task.forms, fixed=task.fixed) for task in tasks}
        if all(head.method == "linear" for head in heads.values()):
            tagged = []
        self._write(Heads(by_signature=heads, tagged={task.id: task.forms for task in tagged}))
        held_out: dict[str, Proposal | Declined] = {}
        for task, (head, answers) in self._linear.items():
            if task.method == "linear":
                save_file(dict(head.weights), self._folder / f"{task.id}.safetensors")
                rows = list(zip(task.slices, task.examples, answers, strict=True))[task.trained :]
                held_out |= {slice.id: proposal_of(answer, example.passages) for slice, example, answer in rows}
        options = {"methods": {task.id: task.method for task in tasks}}
        spec = TierSpec(name=ENCODER, base=self._base, backend=BACKEND, options=options)
        return CrossFitted(spec, held_out, (*map(_note, tasks), *self._notes), curves)

    def _tasks(self) -> list[Task]:
        progress.report("Learning the answers' shapes", 0)
        reader, tasks = PassageReader(self._tokenizer), []
        train, calibrate = _by_signature(self._data.train), _by_signature(self._data.calibrate)
        for id, pairs in train.items():
            fixed = fixed_text(slice.request for slice, _ in pairs)
            known, held_out = (self._examples(reader, some, fixed) for some in (pairs, calibrate[id]))
            fitting, known = len(known), self._affordable(known, len(pairs) / len(self._data.train))
            forms, targets = learn_forms([one for _, one in known], [one for _, one in held_out], self._data.agreement)
            if sum(target.is_built for target in targets) >= _MIN_ANSWERS:
                slices, examples = map(list, zip(*known, *held_out, strict=True))
                tasks.append(Task(id, fixed, slices, examples, len(known), forms, targets))
                if len(known) < fitting:
                    self._notes.append(f"In encoder.max_minutes, the encoder read {len(known):,} of {fitting:,} calls.")
        forms_found = sum(len(task.forms) for task in tasks)
        progress.report(
            "Learning the answers' shapes", 1, f"{forms_found:,} in {len(tasks):,} of {len(train):,} prompts"
        )
        return tasks

    def _examples(
        self, reader: PassageReader, pairs: Iterable[tuple[Slice, Verdict]], fixed: Sequence[str]
    ) -> list[tuple[Slice, Example]]:
        examples = []
        for slice, verdict in pairs:
            if (match := self._data.book.match(slice.request)) is None:
                continue
            try:
                passages = reader.read(slice.request, match.values, fixed)
            except TooLongError:
                continue
            examples.append(
                (slice, Example(slice.tape_id, passages, slice.output if verdict.outcome == "pass" else None))
            )
        return examples

    def _affordable(self, known: list[tuple[Slice, Example]], share: float) -> list[tuple[Slice, Example]]:
        """Tapes are in the order of their hashes, so the first ones are a fair sample."""
        seen, sizes = set[Tokens](), []
        for _, example in known:
            sizes.append(sum(len(text) for text in {passage.tokens for passage in example.passages} - seen))
            seen.update(passage.tokens for passage in example.passages)
        room = _EMBEDDED_TOKENS * CORES * self._minutes * max(share, 0.1)
        return known[: sum(total <= room for total in accumulate(sizes))]

    def _fit_linear(self, task: Task) -> None:
        vectors, width = embed(self._encoder, task.examples, by_token=False), self._encoder.width
        progress.report("Fitting a linear head", 0)
        features = np.array([pooled(one.passages, vectors, width, 1 + task.is_conversation) for one in task.examples])

        def of_names(names: Sequence[str]) -> Floats:
            asked = (Request({"messages": [{"role": "user", "content": name[:_NAME_CHARS]}]}) for name in names)
            read = [PassageReader(self._tokenizer).read(request, ()) for request in asked]
            own = self._encoder.encode((passages[-1].tokens for passages in read), by_token=False)
            rows = [pooled(passages[-1:], own, width, 1 + task.is_conversation) for passages in read]
            return np.array(rows, np.float32).reshape(len(names), features.shape[1])

        _, answers = self._linear[task] = fit_linear(task.forms, task.examples, task.targets, features, of_names)
        # Its rivals can be judged only on the calibrate split.
        start = task.trained if task.held_out and (task.is_conversation or task.has_examples_to_tune_on) else 0
        task.merits["linear"] = self._merit(task.examples[start:], answers[start:])
        progress.report("Fitting a linear head", 1, f"might serve {task.merits['linear']:.0%}")

    def _write(self, heads: Heads) -> None:
        heads.save(self._folder / HEADS_FILE)
        uses_frozen = any(head.encoder == "frozen" for head in heads.by_signature.values())
        for path in self._source.iterdir():
            if uses_frozen or path.name == TOKENIZER_FILE:
                shutil.copyfile(path, self._folder / path.name)


def _by_signature(pairs: Iterable[tuple[Slice, Verdict]]) -> dict[str, list[tuple[Slice, Verdict]]]:
    """An answer that failed is no target, and says nothing of when the teacher speaks."""
    groups = defaultdict(list)
    for slice, verdict in sorted(pairs, key=lambda pair: pair[0].tape_id):
        if verdict.outcome != "fail" and not unsupported(slice.request):
            groups[slice.signature].append((slice, verdict))
    return groups


def _note(task: Task) -> str:
    names = {"linear": "a linear head", "tagger": "a tagger on frozen vectors", "fine-tuned": "a fine-tuned tagger"}
    return f"For the prompt {task.id}, the encoder is {names[task.method]}."
