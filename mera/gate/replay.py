"""Run the cascade over recorded slices, with the recording standing in for the teacher."""

import asyncio
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import cache, partial

from mera.core import progress
from mera.core.chat import Reply
from mera.core.slices import Slice, Usage
from mera.core.values import counted
from mera.core.verdict import Grade, Verdict
from mera.runtime.attempts import (
    Attempt,
    CascadeResult,
    OperatingPoint,
    altered,
    answer_among,
    attempts_at,
    reason_among,
)
from mera.runtime.cascade import Answerer
from mera.tiers.protocol import UNASKED
from mera.verify.judge import UNREACHED
from mera.verify.verifiers import grade_reply, grade_slice


@dataclass(frozen=True)
class GradedAttempt(Attempt):
    right: bool = False
    """Of its draft, served or not. One that can't be graded is not right."""
    unreached: bool = False
    """Whether the draft counts as wrong only because the judge could not be asked."""
    agrees: bool = False
    """Whether the draft passes against the teacher's answer. It differs from `right` only where there is a label."""


@dataclass(frozen=True)
class Outcome:
    """One replayed call. If several points were explored, choose one with `at` before asking what was served."""

    tape_id: str
    signature: str
    teacher_usage: Usage
    attempts: tuple[GradedAttempt, ...] = ()
    gradable: bool = True
    teacher_right: bool = True
    """True where nothing can grade it, which is the hardest case for a student."""
    declined: str = ""
    weight: float = 1.0
    model: str | None = None
    """The teacher's, which prices the call."""
    is_labelled: bool = False
    """Whether the teacher and the attempts were graded against a true answer."""

    @property
    def answer(self) -> GradedAttempt | None:
        return answer_among(self.attempts)

    @property
    def served(self) -> bool:
        return self.answer is not None

    @property
    def tier(self) -> str | None:
        """The one that answered."""
        return answer.tier if (answer := self.answer) else None

    @property
    def by(self) -> str:
        return answer.by if (answer := self.answer) else "teacher"

    @property
    def reason(self) -> str:
        return reason_among(self.attempts, self.declined)

    @property
    def models_run(self) -> int:
        return sum(attempt.usage is not None for attempt in self.attempts)

    @property
    def right(self) -> bool:
        return answer.right if (answer := self.answer) else self.teacher_right and not self.is_unasked

    @property
    def is_unasked(self) -> bool:
        return any(attempt.reason.startswith(UNASKED) for attempt in self.attempts)

    @property
    def false_accept(self) -> bool:
        return (answer := self.answer) is not None and not answer.right

    @property
    def disagrees(self) -> bool:
        return (answer := self.answer) is not None and not (answer.agrees if self.is_labelled else answer.right)

    def attempt(self, tier: str) -> GradedAttempt | None:
        return next((attempt for attempt in self.attempts if attempt.tier == tier), None)

    def at(self, point: OperatingPoint | None) -> "Outcome":
        attempts = attempts_at(self.attempts, point)
        return self if attempts == self.attempts else altered(self, attempts=attempts)


@dataclass(frozen=True)
class Grading:
    """How a cycle grades its replays."""

    grade: Grade
    threads: int = 1
    second_answers: Mapping[str, bool] = field(default_factory=dict)
    """By slice, whether the teacher passed when asked again. Elsewhere its recorded answer stands for it."""

    def replay(self, state: Answerer, slices: Sequence[Slice], stage: str) -> list[Outcome]:
        """One outcome per slice, in order. `stage`, unless empty, names the work in progress reports."""
        outcomes = asyncio.run(replay_async(state, self.grade, slices, stage, len(slices), self.threads))
        again = (self.second_answers.get(slice.id) for slice in slices)
        pairs = zip(outcomes, again, strict=True)
        return [o if right is None else replace(o, teacher_right=right) for o, right in pairs]


def unjudged(*_: object) -> Verdict:
    """The grade for a replay that only asks who answers, or how fast."""
    return Verdict("unjudged")


def share(outcomes: Sequence[Outcome], value: Callable[[Outcome], float]) -> float:
    """The mean over the calls that the outcomes stand for."""
    return sum(o.weight * value(o) for o in outcomes) / sum(o.weight for o in outcomes)


def tier_shares(outcomes: Sequence[Outcome]) -> dict[str, float]:
    """Of all calls, by each tier that answered any."""
    weights: dict[str, float] = {}
    for outcome in outcomes:
        if tier := outcome.tier:
            weights[tier] = weights.get(tier, 0) + outcome.weight
    total = sum(outcome.weight for outcome in outcomes)
    return {tier: weight / total for tier, weight in weights.items()}


async def replay_async(
    state: Answerer, grade: Grade, slices: Sequence[Slice], stage: str, at_once: int, graders: int = 1
) -> list[Outcome]:
    finished = instant = 0
    report = progress.report if stage else lambda *_: None
    turns = asyncio.Semaphore(at_once)

    async def one(slice: Slice) -> CascadeResult:
        nonlocal finished, instant
        async with turns:
            result = await state(slice.as_sent)
        # Slices that never reach a model end at once, and would make the time left look short.
        finished += result.was_tried
        instant += not result.was_tried
        if result.was_tried:
            report(stage, min(0.999, finished / (len(slices) - instant)), f"{finished + instant:,} of {len(slices):,}")
        return result

    def grade_all(results: Sequence[CascadeResult]) -> list[Outcome]:
        with ThreadPoolExecutor(graders) as pool:
            return list((pool.map if graders > 1 else map)(partial(graded_outcome, grade), slices, results))

    report(stage, 0)
    # A grade may wait on a sandbox or a judge, and the gateway replays on the loop that it serves from.
    outcomes = await asyncio.to_thread(grade_all, await asyncio.gather(*map(one, slices)))
    report(stage, 1, counted(len(slices), "call"))
    return outcomes


def graded_outcome(grade: Grade, slice: Slice, result: CascadeResult) -> Outcome:
    """Without a label the teacher's answer is the key, so every disagreement counts against the state."""
    key, recorded = slice, grade_slice(grade, slice, slice.output).outcome
    if slice.label:
        labelled = replace(slice, output=slice.label, defect=None)
        # A defect may be the log's and not the teacher's, so the teacher gets the benefit of the doubt.
        found = grade_slice(grade, labelled, slice.label if slice.defect else slice.output).outcome
        key, recorded = (slice, recorded) if found == "unjudged" else (labelled, found)

    @cache  # Tiers often give the same answer, and a judge is paid for each.
    def verdict_on(draft: Reply | None, is_recorded: bool) -> Verdict:
        against = slice if is_recorded else key
        return Verdict("fail") if draft is None else grade_slice(partial(grade_reply, grade), against, draft)

    def graded(attempt: Attempt) -> GradedAttempt:
        verdict, agrees = verdict_on(attempt.draft, key is slice), verdict_on(attempt.draft, True).outcome == "pass"
        right, unreached = verdict.outcome == "pass", verdict.reason == UNREACHED
        return GradedAttempt(**vars(attempt), right=right, unreached=unreached, agrees=agrees)

    return Outcome(
        tape_id=slice.tape_id,
        signature=result.signature or slice.signature or "unknown",
        teacher_usage=slice.usage,
        attempts=tuple(map(graded, result.attempts)),
        gradable=recorded != "unjudged",
        teacher_right=recorded != "fail",
        declined=result.declined,
        weight=slice.weight,
        model=slice.model,
        is_labelled=key is not slice,
    )
