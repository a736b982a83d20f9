"""What a set of outcomes costs, against always asking the teacher."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from pydantic import Field

from mera.core.slices import Usage
from mera.core.stored import Record
from mera.gate.replay import Outcome, share

ATTEMPT_COST = 0.1
"""The paper's rule: a student's attempt costs a tenth of a teacher's call."""


class Tokens(Record, frozen=True):
    """A mean for each call."""

    input_tokens: float
    cached_tokens: float
    output_tokens: float

    @classmethod
    def of(cls, weighted: Iterable[tuple[float, Usage]], calls: float) -> "Tokens":
        pairs = list(weighted)
        return cls(**{name: sum(w * getattr(usage, name) for w, usage in pairs) / calls for name in cls.model_fields})


class Prices(Record, frozen=True):
    teacher_input: float = Field(2.5, ge=0, description="Dollars per million tokens, as are the next four.")
    teacher_cached_input: float = Field(1.25, ge=0, description="For input that the teacher had cached.")
    teacher_output: float = Field(10.0, gt=0, description="Reasoning tokens included.")
    student_input: float = Field(0.1, ge=0, description="Of the student's own, shorter prompt.")
    student_output: float = Field(0.4, ge=0, description="Charged for dropped answers too.")
    training_per_hour: float = Field(1.0, ge=0, description="Dollars, for the break-even figure.")
    hosting_per_hour: float = Field(0, ge=0, description="Dollars for serving the student, beyond its tokens' price.")
    model: str | None = Field(None, description="Whose list prices fill in unset teacher prices. Unset: the teacher's.")

    def teacher(self, usage: Usage | Tokens) -> float:
        fresh = usage.input_tokens - usage.cached_tokens
        sent = fresh * self.teacher_input + usage.cached_tokens * self.teacher_cached_input
        return (sent + usage.output_tokens * self.teacher_output) / 1e6

    def student(self, usage: Usage | Tokens) -> float:
        return (usage.input_tokens * self.student_input + usage.output_tokens * self.student_output) / 1e6


def teacher_dollars(outcomes: Sequence[Outcome], prices: Prices) -> float:
    return sum(outcome.weight * prices.teacher(outcome.teacher_usage) for outcome in outcomes)


def cascade_dollars(outcomes: Sequence[Outcome], prices: Prices) -> float:
    attempts = sum(o.weight * prices.student(o.student_usage) for o in outcomes if o.student_usage)
    return attempts + sum(weight * prices.teacher(usage) for weight, usage in fallback_usage(outcomes))


def cost_ratio(outcomes: Sequence[Outcome], prices: Prices) -> float:
    return cascade_dollars(outcomes, prices) / teacher_dollars(outcomes, prices)


class PromptCache:
    """The teacher's, along one tape. A turn that the state took never reached it, and so can't have been cached."""

    def __init__(self, warm_tokens: int = 0) -> None:
        self._warm_tokens, self._missed = warm_tokens, False

    def skip(self) -> None:
        self._missed = True

    def billed(self, usage: Usage) -> Usage:
        """`usage` may come from a run in which the teacher took every turn."""
        cached = min(usage.cached_tokens, self._warm_tokens) if self._missed else usage.cached_tokens
        self._warm_tokens, self._missed = usage.input_tokens, False
        return replace(usage, cached_tokens=cached)


def fallback_usage(outcomes: Sequence[Outcome]) -> Iterator[tuple[float, Usage]]:
    caches: dict[str, PromptCache] = {}
    for outcome in outcomes:
        cache = caches.setdefault(outcome.tape_id, PromptCache(outcome.teacher_usage.cached_tokens))
        if outcome.served:
            cache.skip()
        else:
            yield outcome.weight, cache.billed(outcome.teacher_usage)


def call_cost(outcome: Outcome, attempt_cost: float = ATTEMPT_COST) -> float:
    """In teacher's calls."""
    return attempt_cost * (outcome.student_usage is not None) + (not outcome.served)


def cost_ratio_1_to_10(outcomes: Sequence[Outcome]) -> float:
    return share(outcomes, call_cost)
