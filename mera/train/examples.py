"""Choose what the student learns from, and count everything that is left out."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from mera.core.errors import InputError
from mera.core.slices import Slice
from mera.core.verdict import Verdict
from mera.models.answers import write_answer
from mera.models.student import Limits
from mera.models.support import unsupported
from mera.models.tokens import ChatTokenizer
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


def select_examples(
    train: Sequence[tuple[Slice, Verdict]], book: SkillBook, tokenizer: ChatTokenizer, limits: Limits
) -> Selection:
    examples, answers = [], 0
    left_out: Counter[str] = Counter()
    for slice, verdict in train:
        known = book.prompt_for(slice.request)
        if verdict.outcome == "fail":
            left_out[f"recorded answer failed: {verdict.reason}"] += 1
        elif needs := unsupported(slice.request):
            left_out[f"uses {needs}"] += 1
        elif known is None:
            graded = verdict.outcome == "pass"
            left_out["too few answers for its signature" if graded else f"can't be graded: {verdict.reason}"] += 1
        else:
            text = write_answer(slice.request, slice.output) if verdict.outcome == "pass" else ""
            example = Example(slice.tape_id, tokenizer.prompt(known[1]), tokenizer.answer(text))
            if len(example.prompt) > limits.prompt_tokens:
                left_out["prompt over student.max_prompt_tokens"] += 1
            elif len(example.answer) > limits.answer_tokens:
                left_out["answer over student.max_answer_tokens"] += 1
            else:
                examples.append(example)
                answers += bool(text)
    return Selection(examples, answers, dict(left_out.most_common()))
