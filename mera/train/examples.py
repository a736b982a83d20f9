"""Choose what the student learns from, and count everything that is left out."""

import json
import zlib
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from mera.core.chat import Reply
from mera.core.errors import InputError
from mera.core.slices import Slice
from mera.core.values import parse_container, same
from mera.core.verdict import Verdict
from mera.models.answers import read_answer, write_answer
from mera.models.protocol import Chat
from mera.models.student import Limits
from mera.models.support import unsupported
from mera.skills.book import SkillBook
from mera.train.packing import Example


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
                f"No slice of the train split gives an answer to learn: {reasons}. Ingest more calls that end in "
                "a tool call, JSON or a label, change the limit that is named, or add a grade (docs/verifiers.md)."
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
    if (known := book.prompt_for(slice.request)) is None:
        return "too few answers for its signature" if graded else f"can't be graded: {verdict.reason}"
    if graded and (copied := book.check_stand_ins(*known, slice.output)).outcome != "pass":
        return f"recorded answer failed: {copied.reason}"
    text = write_answer(slice.request, slice.output) if graded else ""
    if graded and not _same_steps(read_answer(slice.request, text), slice.output):
        return "answer does not parse back from its training text"
    example = Example(slice.tape_id, tokenizer.prompt(known[1]), tokenizer.answer(text), slice.id, slice.signature)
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
