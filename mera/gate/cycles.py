"""What each cycle did, judged on the calibrate split: which one is best, and when the gains have stopped."""

from collections.abc import Sequence
from typing import Literal

from pydantic import Field

from mera.core.curves import Curve
from mera.core.stored import Record
from mera.gate.cost import attempt_dollars, teacher_dollars, with_price
from mera.gate.pricing import Pricing
from mera.gate.replay import Outcome, share
from mera.routing.router import RouterComparison
from mera.skills.revising import SkillChange
from mera.tiers.decoder.train.settings import GrpoResult

_MARGIN_SHARES = (0.25, 0.375, 0.5, 0.625, 0.75, 1.0)


class CycleSettings(Record, frozen=True):
    count: int = Field(1, ge=1, le=100, description="The most that `mera cycle` and a scheduled run go through.")
    min_gain: float = Field(0.01, ge=0, description="Stop after one that gains no more than this in cost or accuracy.")
    old_share: float = Field(
        0.5, ge=0, lt=1, description="The least share of a later cycle's examples that are not hard."
    )
    rate_decay: float = Field(0.75, gt=0, le=1, description="Each cycle's learning rate, as a share of the last one's.")


class TrainingFacts(Record, frozen=True):
    student: str
    backend: str
    worker: str = ""
    """The Ray node's name."""
    packed: bool
    """False where the architecture can't share prefixes, and so ran row by row."""
    examples: int
    examples_seen: int
    left_out: dict[str, int]
    seconds: float
    loss: float
    mix: dict[str, int] = {}  # noqa: RUF012
    """After the first cycle, how many of the examples on offer were `unseen`, `hard` and `old`."""
    curve: Curve = ()
    """The loss by step."""


class TrialFacts(Record, frozen=True):
    rank: int
    learning_rate: float
    batch_size: int
    losses: tuple[float, ...]
    """Per answer on the calibrate split, at each rung that it reached."""
    status: Literal["finished", "stopped", "failed"]
    chosen: bool = False


class CycleFacts(Record, frozen=True):
    """A candidate: the student after a cycle's SFT, or after its GRPO."""

    cycle: int
    after: Literal["sft", "grpo"]
    accuracy: float
    """Of the student's own answers, among the slices that can be graded and that no experience takes."""
    cost: float
    """Against the teacher's, with errors within the margin. It picked the best candidate, and so flatters that one."""
    forgotten: float | None
    """The share of those slices that the candidate it started from had right, and it has wrong."""
    training: TrainingFacts
    grpo: GrpoResult | None = None
    skill_changes: tuple[SkillChange, ...] = ()
    routers: RouterComparison | None = None
    chosen: bool = False


def _is_drafted_right(outcome: Outcome) -> bool:
    return any(attempt.right for attempt in outcome.attempts[-1:])


def _is_the_students(outcome: Outcome) -> bool:
    return outcome.gradable and outcome.by != "skill"


def accuracy_of(outcomes: Sequence[Outcome]) -> float:
    """The outcomes, here and below, are one student's `Calibration`."""
    gradable = list(filter(_is_the_students, outcomes))
    return share(gradable, _is_drafted_right) if gradable else 0.0


def forgotten_share(before: Sequence[Outcome], after: Sequence[Outcome]) -> float | None:
    pairs = [(a, b) for a, b in zip(before, after, strict=True) if _is_the_students(b)] if before and after else []
    lost = sum(b.weight for a, b in pairs if _is_drafted_right(a) and not _is_drafted_right(b))
    return lost / sum(b.weight for _, b in pairs) if pairs else None


def cost_within(outcomes: Sequence[Outcome], margin: float, prices: Pricing) -> float:
    """Serving the most confident answers first. One threshold would turn on a few errors, so it averages several."""
    outcomes = with_price(outcomes, prices)
    if not (always := teacher_dollars(outcomes, prices)):
        return 1.0
    total = sum(outcome.weight for outcome in outcomes)
    ranked = sorted((o for o in outcomes if o.served), key=lambda o: (-(o.attempts[-1].confidence or 0), o.right))
    served = []
    for part in _MARGIN_SHARES:
        errors = 0.0
        for outcome in ranked:
            errors += outcome.weight * (outcome.teacher_right - outcome.right)
            if errors > part * margin * total:
                break
            served.append(outcome)
    return 1 + (attempt_dollars(outcomes, prices) - teacher_dollars(served, prices) / len(_MARGIN_SHARES)) / always


def merit(facts: CycleFacts) -> tuple[float, float]:
    return -facts.cost, facts.accuracy


def has_gained(history: Sequence[CycleFacts], min_gain: float) -> bool:
    """Whether the latest cycle beat all before it. Accuracy counts too: it rises before the cost can fall."""
    latest = [facts for facts in history if facts.cycle == history[-1].cycle]
    earlier = history[: -len(latest)]
    return (
        not earlier
        or min(f.cost for f in earlier) - min(f.cost for f in latest) > min_gain
        or max(f.accuracy for f in latest) - max(f.accuracy for f in earlier) > min_gain
    )
