"""Which recorded calls become training examples, and how a later round mixes them."""

import json
import math
import random
import zlib
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any, Protocol

from mera.core.chat import Reply
from mera.core.errors import InputError
from mera.core.slices import Slice
from mera.core.values import parse_container, same
from mera.core.verdict import Verdict
from mera.models.pinning import Limits
from mera.models.prompts import read_answer, write_answer
from mera.models.protocol import Chat
from mera.providers.support import unsupported
from mera.skills.book import SkillBook
from mera.tiers.decoder.train.tokenized import Example


@dataclass(frozen=True)
class Selection:
    examples: list[Example]
    answers: int
    """Examples that teach an answer. The rest teach the student to pass a call that nothing can grade."""
    left_out: dict[str, int]
    """Slices by reason, commonest first."""

    def require_answers(self) -> None:
        if not self.answers:
            reasons = "; ".join(f"{n:,} {reason}" for reason, n in list(self.left_out.items())[:3])
            raise InputError(
                f"No call in the train split gives an answer to learn: {reasons}. Ingest more calls that end in "
                "a tool call, JSON or a label, change the limit that is named, or add a grade "
                "(docs/how-to/check-and-grade.md)."
            )


class Encoder(Protocol):
    def prompt(self, chat: Chat, /) -> list[int]: ...
    def answer(self, text: str, /) -> list[int]: ...


def select_examples(
    train: Sequence[tuple[Slice, Verdict]], book: SkillBook, tokenizer: Encoder, limits: Limits, bare_share: float = 0
) -> Selection:
    """About `bare_share` of the tapes are shown without their skill's lines."""
    examples, answers = [], 0
    left_out: Counter[str] = Counter()
    for slice, verdict in train:
        is_bare = zlib.crc32(slice.tape_id.encode()) < bare_share * 2**32
        example = example_of(slice, verdict, book.bare if is_bare else book, tokenizer, limits)
        if isinstance(example, str):
            left_out[example] += 1
        else:
            examples.append(example)
            answers += verdict.outcome == "pass"
    return Selection(examples, answers, dict(left_out.most_common()))


def verified_sample(pairs: Sequence[tuple[Slice, Verdict]], each: int) -> list[tuple[Slice, Verdict]]:
    """Up to `each` verified slices of every signature, no two of them from one tape."""
    groups: dict[str, dict[str, tuple[Slice, Verdict]]] = defaultdict(dict)
    for slice, verdict in sorted(pairs, key=lambda pair: pair[0].id):  # Ids are hashes, so this is a fair order.
        if verdict.outcome == "pass" and len(groups[slice.signature]) < each:
            groups[slice.signature].setdefault(slice.tape_id, (slice, verdict))
    return [pair for group in groups.values() for pair in group.values()]


def example_of(slice: Slice, verdict: Verdict, book: SkillBook, tokenizer: Encoder, limits: Limits) -> Example | str:
    """The example, or why there is none."""
    graded = verdict.outcome == "pass"
    if verdict.outcome == "fail":
        return f"recorded answer failed: {verdict.reason}"
    if needs := unsupported(slice.request):
        return f"uses {needs}"
    if (match := book.match(slice.request)) is None:
        return "too few answers for its signature" if graded else f"can't be graded: {verdict.reason}"
    if graded and (copied := book.check_stand_ins(slice.request, match, slice.output)).outcome != "pass":
        return f"recorded answer failed: {copied.reason}"
    text = write_answer(slice.request, slice.output) if graded else ""
    if graded and not _same_steps(read_answer(slice.request, text), slice.output):
        return "answer does not parse back from its training text"
    prompt = tokenizer.prompt(book.prompt(slice.request, match))
    example = Example(slice.tape_id, prompt, tokenizer.answer(text), slice.id, slice.signature)
    if len(example.prompt) > limits.prompt_tokens:
        return "prompt over student.max_prompt_tokens"
    return "answer over student.max_answer_tokens" if len(example.answer) > limits.answer_tokens else example


def _same_steps(back: Reply | None, reply: Reply) -> bool:
    """Prose that comes with tool calls is not taught, so it is not compared."""
    return back is not None and same(_steps(back), _steps(reply))


def _steps(reply: Reply) -> Any:
    return [[call.name, _value(call.arguments.strip() or "{}")] for call in reply.tool_calls] or [_value(reply.content)]


def _value(text: str) -> Any:
    # orjson, which wrote the text, rounds an integer past 64 bits. The standard parser shows the loss.
    return text.strip() if parse_container(text) is None else json.loads(text)


_LEAST_HARD = 0.1
"""Of the room. Beyond it unseen examples come first: they are as likely to be hard, and are no repeat."""


@dataclass(frozen=True)
class Mix:
    unseen: list[Example]
    hard: list[Example]
    old: list[Example]

    @property
    def examples(self) -> list[Example]:
        return [*self.unseen, *self.hard, *self.old]


def mix(examples: Sequence[Example], knew: Mapping[str, bool], room: int, old_share: float, seed: int) -> Mix:
    """`knew` says whether the adapter gave a slice's answer when it last met it, least recent first.

    `room` is about how many examples there is time for. Unseen examples are a sample of all the traffic, so they
    count towards `old_share`.
    """
    by_id = {example.slice_id: example for example in examples}
    unseen = [example for example in examples if example.slice_id not in knew]
    # The latest misses were made by the best student, so they are the likeliest to be hard still.
    missed = [by_id[id] for id in reversed(list(knew)) if id in by_id and not knew[id]]
    wanted = max(room * _LEAST_HARD, (room - len(unseen)) * (1 - old_share))
    hard = missed[: math.ceil(wanted)]
    unseen = _whole_tapes(unseen, room - len(hard), random.Random(seed))
    known = _by_turns([example for example in examples if knew.get(example.slice_id)], random.Random(seed))
    old = known[: max(0, math.ceil(len(hard) * old_share / (1 - old_share)) - len(unseen))]
    # However few they are, what the adapter knew of one signature must not be crowded out by the others.
    present = {example.signature for example in (*unseen, *old)}
    return Mix(unseen, hard, old + list({e.signature: e for e in known if e.signature not in present}.values()))


def _whole_tapes(examples: Sequence[Example], count: int, rng: random.Random) -> list[Example]:
    tapes: dict[str, list[Example]] = defaultdict(list)
    for example in examples:
        tapes[example.tape_id].append(example)
    shuffled = rng.sample(list(tapes.values()), len(tapes))
    return [example for tape in shuffled for example in tape][: max(0, count)]


def _by_turns(examples: Sequence[Example], rng: random.Random) -> list[Example]:
    """Shuffled, with the signatures taking turns."""
    groups: dict[str, list[Example]] = defaultdict(list)
    for example in rng.sample(list(examples), len(examples)):
        groups[example.signature].append(example)
    return [example for turn in zip_longest(*groups.values()) for example in turn if example]
