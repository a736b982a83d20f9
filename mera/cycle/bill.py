"""What the teacher's calls in the lake have cost, by prompt."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field, replace

from mera.core.slices import Usage
from mera.core.values import counted
from mera.gate.pricing import Pricing
from mera.lake.manifest import Snapshot
from mera.lake.queries import connect

# Not summed, since a price may rise with the prompt's length.
_USAGES = """
SELECT signature, model, coalesce(timestamp >= $since, false), count(*),
       input_tokens, output_tokens, cached_tokens, usage_estimated, cache_write_tokens
FROM _slices WHERE served_by = 'teacher' GROUP BY ALL
"""
_LAST_MONTH = """
SELECT min(timestamp), epoch(max(timestamp) - min(timestamp)) / 86400 FROM _calls
WHERE timestamp >= (SELECT max(timestamp) - INTERVAL 30 DAYS FROM _calls)
"""
_NAMED_MODELS = 10


@dataclass
class Bill:
    """In dollars, with each call at its model's prices."""

    days: float | None
    """That the log's last 30 days span. None where that is less than an hour, and so gives no pace."""
    whole: dict[str, float] = field(default_factory=lambda: defaultdict(float))
    recent: dict[str, float] = field(default_factory=lambda: defaultdict(float))
    """Both by signature."""
    input: float = 0
    estimated: int = 0
    """Calls whose counts of tokens were not logged."""
    models: set[str | None] = field(default_factory=set)
    unpriced: Counter[str] = field(default_factory=Counter)
    """Calls, by model."""
    unknown: set[str] = field(default_factory=set)
    """The signatures that have such a call."""

    @classmethod
    def of(cls, snapshot: Snapshot, pricing: Pricing) -> "Bill":
        with connect(snapshot) as db:
            ((since, days),) = db.sql(_LAST_MONTH).fetchall()
            bill = cls(days if days and days >= 1 / 24 else None)
            db.execute(_USAGES, {"since": since})
            while rows := db.fetchmany(10_000):
                for signature, model, is_recent, calls, *tokens in rows:
                    bill._add(signature, model, calls, Usage(*tokens), pricing, is_recent=is_recent)
        return bill

    def _add(
        self, signature: str, model: str | None, calls: int, usage: Usage, pricing: Pricing, *, is_recent: bool
    ) -> None:
        self.models.add(model)
        self.estimated += calls if usage.estimated else 0
        if (dollars := pricing.teacher_if_known(usage, model)) is None:
            self.unpriced[model or "no model named"] += calls
            self.unknown.add(signature)
            return
        self.whole[signature] += calls * dollars
        self.recent[signature] += calls * dollars * is_recent
        self.input += calls * pricing.teacher(replace(usage, output_tokens=0), model)

    @property
    def total(self) -> float | None:
        """None where any call's price is unknown."""
        return None if self.unpriced else sum(self.whole.values())

    def spend(self, signature: str) -> float | None:
        return None if signature in self.unknown else self.whole[signature]

    def a_month(self, signature: str) -> float | None:
        return self.recent[signature] / self.days * 30 if self.days and signature not in self.unknown else None

    def notes(self, pricing: Pricing) -> list[str]:
        notes = [f"Token counts are estimated for {counted(self.estimated, 'call')}."] * bool(self.estimated)
        notes += pricing.notes(self.models)
        if self.days and self.days < 7:
            notes.append(f"A month's dollars suppose the pace of just {counted(self.days * 24, 'hour')} of calls.")
        if self.unpriced:
            models = ", ".join([*self.unpriced][:_NAMED_MODELS])
            notes.append(f"The price of {counted(self.unpriced.total(), 'call')} is unknown: {models}.")
        return notes
