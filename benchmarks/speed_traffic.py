"""A log in two renderings: mera's default, and as it was logged, with its tool block and JSON answers."""

import random
import tempfile
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from pathlib import Path
from typing import Self

from mera.core.chat import Reply, Request, text_of
from mera.core.slices import Slice
from mera.core.values import Json, dumps
from mera.demo.traffic import write_traffic
from mera.lake.dataset import Dataset
from mera.models.pinning import StudentSettings
from mera.models.prompts import render
from mera.models.protocol import Chat, Turn
from mera.models.tokens import ChatTokenizer
from mera.skills.book import SkillBook, SkillSettings
from mera.skills.mining import build_skillbook
from mera.tiers.decoder.train.examples import select_examples
from mera.tiers.decoder.train.tokenized import Example
from mera.verify.verifiers import Verifiers
from mera.workload.folder import Workload, create_workload, settings_text

SNIPS = Path("snips/traces.jsonl.gz")
BATCH = 16


@dataclass(frozen=True)
class Prompts:
    """Plain data, so that it can be sent to another process and rendered there."""

    book: str
    requests: list[Json]
    logged: bool = False

    def first(self, count: int, *, logged: bool = False) -> Self:
        return replace(self, requests=self.requests[:count], logged=logged)

    def chats(self) -> list[Chat]:
        requests = [Request(body) for body in self.requests]
        if self.logged:
            return [logged_chat(request) for request in requests]
        book = SkillBook.model_validate_json(self.book)
        return [book.prompt_for(request)[1] for request in requests]


@dataclass(frozen=True)
class Traffic:
    examples: list[Example]
    """The train split in the default rendering, every prompt with its full skill."""
    unseen: list[Example]
    """The calibrate split, likewise."""
    logged_batch: list[Example]
    held_out: Prompts
    """Distinct requests, a tape's together and in order."""


def load(log: Path | None, base: Path) -> Traffic:
    """With no `log`, the demo's."""
    data, tokenizer = _dataset(log), ChatTokenizer(base)
    train = Verifiers().verify_recorded(data.splits["train"])
    book = build_skillbook(train, data, SkillSettings(), tokenizer.count)
    limits, calibrate = StudentSettings().limits(tokenizer.context_tokens), data.splits["calibrate"]
    examples = select_examples(train, book, tokenizer, limits).examples
    unseen = select_examples(Verifiers().verify_recorded(calibrate), book, tokenizer, limits).examples
    learned = {example.slice_id for example in examples}
    batch = _by_tape([slice for slice, _ in train if slice.id in learned])[:BATCH]
    known = (slice.request for slice in _by_tape(data.splits["report"]) if book.match(slice.request))
    distinct = {logged_text(request): request.body for request in known}
    logged_batch = [_logged_example(slice, tokenizer) for slice in batch]
    return Traffic(examples, unseen, logged_batch, Prompts(book.model_dump_json(), list(distinct.values())))


def logged_chat(request: Request) -> Chat:
    """The turns of `render` with the logged text, so that they keep whatever else they say about the request."""
    turns = render(request, "", ())
    return tuple(replace(turn, text=text) for turn, text in zip(turns, logged_text(request), strict=True))


def logged_text(request: Request) -> tuple[str, ...]:
    """Of each turn. SmolLM2's chat template has no place for tools, so they follow the instructions as compact JSON."""
    system = f"{request.instructions}\n\nTools:\n{dumps(request.body['tools'])}"
    runs = groupby(request.conversation, lambda message: message["role"] == "assistant")
    return (system, *("\n".join(map(_message_text, run)) for _, run in runs))


def warm_up_chat() -> Chat:
    """It shares nothing with a log but the chat template's opening."""
    return (Turn("system", "Answer in one word."), Turn("user", "What colour is grass?"))


def _message_text(message: Json) -> str:
    return _reply_text(Reply.from_message(message)) if message["role"] == "assistant" else text_of(message)


def _reply_text(reply: Reply) -> str:
    return "\n".join(dumps({"name": call.name, "arguments": call.parsed}) for call in reply.tool_calls) or reply.content


def _logged_example(slice: Slice, tokenizer: ChatTokenizer) -> Example:
    prompt, answer = tokenizer.prompt(logged_chat(slice.request)), tokenizer.answer(_reply_text(slice.output))
    return Example(slice.tape_id, prompt, answer, slice.id, slice.signature)


def _by_tape(slices: Sequence[Slice]) -> list[Slice]:
    tapes: dict[str, list[Slice]] = defaultdict(list)
    for slice in slices:
        tapes[slice.tape_id].append(slice)
    return [slice for id in random.Random(0).sample(sorted(tapes), len(tapes)) for slice in tapes[id]]


def _dataset(log: Path | None) -> Dataset:
    with tempfile.TemporaryDirectory() as scratch:
        create_workload(folder := Path(scratch), settings_text(folder))
        if log is None:
            write_traffic(log := folder / "traffic.jsonl")
        workload = Workload.open(folder)
        workload.ingest([str(log.resolve())])
        return workload.dataset(workload.snapshot())
