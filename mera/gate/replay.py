"""Run the cascade over recorded slices, with the recording standing in for the teacher."""

import asyncio
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from mera.core import progress
from mera.core.chat import Request
from mera.core.slices import Slice, Usage
from mera.core.verdict import Grade
from mera.routing.router import OperatingPoint
from mera.runtime.cascade import NOT_CONFIDENT, Answerer, Attempt, run_cascade
from mera.verify.verifiers import grade_slice


@dataclass(frozen=True)
class Outcome:
    tape_id: str
    signature: str
    teacher_usage: Usage
    gradable: bool = True
    teacher_right: bool = True
    """True where nothing can grade it, which is the hardest case for the student."""
    student_usage: Usage | None = None
    """None where the student was not tried."""
    confidence: float | None = None
    """Set only where the student's answer was served."""
    student_right: bool = False
    """An answer that can't be graded is not right."""
    reason: str = ""
    weight: float = 1.0

    @property
    def served(self) -> bool:
        return self.confidence is not None

    @property
    def right(self) -> bool:
        return self.student_right if self.served else self.teacher_right

    @property
    def false_accept(self) -> bool:
        return self.served and not self.student_right

    def at(self, point: OperatingPoint) -> "Outcome":
        """What the cascade does at a point with the same router cut and a higher confidence threshold."""
        if self.confidence is None or point.trusts(self.confidence):
            return self
        return replace(self, confidence=None, reason=NOT_CONFIDENT)


def share(outcomes: Sequence[Outcome], value: Callable[[Outcome], float]) -> float:
    """The mean over the calls that the outcomes stand for."""
    return sum(o.weight * value(o) for o in outcomes) / sum(o.weight for o in outcomes)


def replay(student: Answerer, grade: Grade, slices: Sequence[Slice], stage: str) -> list[Outcome]:
    """One outcome per slice, in order. `stage` names the work in progress reports."""
    return asyncio.run(replay_async(student, grade, slices, stage, len(slices)))


async def replay_async(
    student: Answerer, grade: Grade, slices: Sequence[Slice], stage: str, at_once: int
) -> list[Outcome]:
    finished = instant = 0
    turns = asyncio.Semaphore(at_once)

    async def one(slice: Slice) -> Outcome:
        async def teacher(request: Request, /) -> Attempt:
            return Attempt("teacher", slice.output, usage=slice.usage)

        nonlocal finished, instant
        async with turns:
            attempt, *_ = await run_cascade([student, teacher], slice.request)
        # Slices that never reach the model end at once, and would make the time left look short.
        finished += attempt.usage is not None
        instant += attempt.usage is None
        if attempt.usage is not None:
            progress.report(stage, finished / (len(slices) - instant), f"{finished + instant:,} of {len(slices):,}")
        return _outcome(slice, attempt, grade)

    progress.report(stage, 0)
    outcomes = await asyncio.gather(*map(one, slices))
    progress.report(stage, 1, f"{len(slices):,} slices")
    return outcomes


def _outcome(slice: Slice, attempt: Attempt, grade: Grade) -> Outcome:
    recorded = grade_slice(grade, slice, slice.output).outcome
    return Outcome(
        tape_id=slice.tape_id,
        signature=attempt.signature or slice.signature or "unknown",
        teacher_usage=slice.usage,
        gradable=recorded != "unjudged",
        teacher_right=recorded != "fail",
        student_usage=attempt.usage,
        confidence=attempt.confidence,
        student_right=attempt.reply is not None and grade_slice(grade, slice, attempt.reply).outcome == "pass",
        reason=attempt.reason,
        weight=slice.weight,
    )
