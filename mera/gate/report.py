"""The figures that a user reads: what a state saves, and at what risk."""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence

from mera.core.stored import Document, Record
from mera.gate.cost import Prices, cost_ratio, cost_ratio_1_to_10, teacher_dollars
from mera.gate.decide import Decision, GateSettings, Ruling
from mera.gate.replay import Outcome
from mera.traces.dataset import Dataset


class SignatureScore(Record, frozen=True):
    slices: int
    student_share: float
    false_accept_rate: float


class Scores(Record, frozen=True):
    """Rates are fractions of all slices unless their name says otherwise."""

    slices: int
    tapes: int
    quality: float
    teacher_quality: float
    student_share: float
    fallback_rate: float
    """The student was tried, and the teacher answered all the same."""
    false_accept_rate: float
    student_error_rate: float | None
    """Among the student's own answers."""
    tape_error_rate: float
    """Among tapes: those with any wrong answer from the student."""
    ungradable_share: float
    estimated_usage_share: float
    cost_ratio: float
    cost_ratio_1_to_10: float
    saving_per_1000_calls: float
    """In dollars."""
    teacher_reasons: dict[str, int]
    signatures: dict[str, SignatureScore]


def score(outcomes: Sequence[Outcome], prices: Prices) -> Scores:
    n = len(outcomes)
    served = sum(o.served for o in outcomes)
    wrong = [o for o in outcomes if o.false_accept]
    tapes = len({o.tape_id for o in outcomes})
    ratio = cost_ratio(outcomes, prices)
    groups: dict[str, list[Outcome]] = defaultdict(list)
    for outcome in outcomes:
        groups[outcome.signature].append(outcome)
    return Scores(
        slices=n,
        tapes=tapes,
        quality=sum(o.right for o in outcomes) / n,
        teacher_quality=sum(o.teacher_right for o in outcomes) / n,
        student_share=served / n,
        fallback_rate=sum(o.student_usage is not None and not o.served for o in outcomes) / n,
        false_accept_rate=len(wrong) / n,
        student_error_rate=len(wrong) / served if served else None,
        tape_error_rate=len({o.tape_id for o in wrong}) / tapes,
        ungradable_share=sum(not o.gradable for o in outcomes) / n,
        estimated_usage_share=sum(o.teacher_usage.estimated for o in outcomes) / n,
        cost_ratio=ratio,
        cost_ratio_1_to_10=cost_ratio_1_to_10(outcomes),
        saving_per_1000_calls=(1 - ratio) * teacher_dollars(outcomes, prices) / n * 1000,
        teacher_reasons=dict(Counter(o.reason.partition(":")[0] for o in outcomes if not o.served).most_common()),
        signatures={
            id: SignatureScore(
                slices=len(group),
                student_share=sum(o.served for o in group) / len(group),
                false_accept_rate=sum(o.false_accept for o in group) / len(group),
            )
            for id, group in sorted(groups.items())
        },
    )


class GateEvidence(Record, frozen=True):
    settings: GateSettings
    slices: int
    look: int
    alpha: float
    decision: Decision


class TrainingFacts(Record, frozen=True):
    student: str
    backend: str
    packed: bool
    """False where the architecture can't share prefixes, and so ran row by row."""
    examples: int
    examples_seen: int
    left_out: dict[str, int]
    seconds: float
    loss: float


class Report(Scores, Document, frozen=True):
    """The scores are on the report split, which chose nothing."""

    verdict: Ruling
    reason: str
    content_hash: str
    snapshot: str
    parent: int | None
    """The champion that it was judged against."""
    break_even_calls: int | None
    prices: Prices
    gate: GateEvidence
    training: TrainingFacts
    notes: tuple[str, ...]


def break_even_calls(scores: Scores, training: TrainingFacts, prices: Prices) -> int | None:
    spent = training.seconds / 3600 * prices.training_per_hour
    return math.ceil(spent / scores.saving_per_1000_calls * 1000) if scores.saving_per_1000_calls > 0 else None


def notes_on(scores: Scores, data: Dataset, training: TrainingFacts, prices: Prices) -> tuple[str, ...]:
    """What a reader needs in order not to over-read the figures."""
    left_out = "; ".join(f"{n:,} {reason}" for reason, n in list(training.left_out.items())[:3])
    openings = {slice.tape_id: slice for slice in reversed(data.splits["report"])}.values()
    midway = sum(any(m["role"] == "assistant" for m in slice.request.messages) for slice in openings) / len(openings)
    notes = {
        f"{midway:.0%} of tapes start in mid-conversation. If your agent trims its history, log a conversation_id: "
        "without one, a conversation is spread over the splits and these figures are too good.": midway > 0.2,
        "Where the recorded answer is the only key, quality is agreement, not accuracy. The teacher is taken "
        "to agree with itself every time, so the verdict is conservative.": True,
        f"{scores.ungradable_share:.0%} of calls can't be graded (free text or a cut-off answer). They stay with the "
        "teacher, and count as errors if the student takes one.": scores.ungradable_share,
        f"Token counts are estimated for {scores.estimated_usage_share:.0%} of calls.": scores.estimated_usage_share,
        "Dollars use placeholder prices. Set yours under [prices] in mera.toml.": prices == Prices(),
        f"{data.seen_in_train:,} held-out slices repeat a training request, and were left out.": data.seen_in_train,
        f"{data.superseded:,} held-out slices have a prompt that was since edited, and were left out.": data.superseded,
        f"Training left out {sum(training.left_out.values()):,} slices: {left_out}.": left_out,
        "This architecture can't share prefixes, so it ran row by row, which is slower.": not training.packed,
    }
    return tuple(note for note, applies in notes.items() if applies)
