"""Confidence limits on the drop in quality, for calls that are not independent within a tape."""

import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

from scipy.special import betaincinv

_MAX_SLICES = 10**7


@dataclass(frozen=True)
class Drop:
    """Slices where the cascade did worse than the teacher (losses) or better (wins).

    The limits are Clopper-Pearson's for losses and for wins, joined by MOVER, after all three counts are
    divided by `inflation`. That guard has no proof; `tests/gate/test_simulations.py` measures its error rate.
    """

    slices: float
    losses: float = 0
    wins: float = 0
    inflation: float = 1
    """How many slices carry the evidence of one independent slice."""

    @classmethod
    def of(cls, differences: Iterable[tuple[str, int]]) -> "Drop":
        """From each slice's tape, and its teacher's score less the cascade's: 1, 0 or -1."""
        lengths, sums, counts = Counter[str](), Counter[str](), Counter[int]()
        for tape, difference in differences:
            lengths[tape] += 1
            sums[tape] += difference
            counts[difference] += 1
        if not lengths:
            return cls(0)
        mean = (counts[1] - counts[-1]) / lengths.total()
        by_tape = sum((sums[tape] - mean * length) ** 2 for tape, length in lengths.items())
        by_call = sum(n * (difference - mean) ** 2 for difference, n in counts.items())
        # A few errors can't show whether errors cluster. So one long tape that failed whole is assumed.
        guard = sum(m**3 for m in lengths.values()) / sum(m**2 for m in lengths.values())
        return cls(lengths.total(), counts[1], counts[-1], max(1, (by_tape + guard**2) / (by_call + guard)))

    @property
    def observed(self) -> float:
        return (self.losses - self.wins) / self.slices if self.slices else 0.0

    def upper(self, alpha: float) -> float:
        if not self.slices:
            return 1.0
        n, losses, wins = (count / self.inflation for count in (self.slices, self.losses, self.wins))
        most_losses = betaincinv(losses + 1, n - losses, 1 - alpha) if losses < n else 1.0
        fewest_wins = betaincinv(wins, n - wins + 1, alpha) if wins else 0.0
        return self.observed + math.hypot(most_losses - losses / n, wins / n - fewest_wins)

    def lower(self, alpha: float) -> float:
        return -Drop(self.slices, self.wins, self.losses, self.inflation).upper(alpha)

    def slices_needed(self, margin: float, alpha: float) -> int | None:
        """How many slices in all would prove the margin, if they kept these rates. None if no number would."""

        def proves(slices: int) -> bool:
            scale = slices / self.slices if self.slices else 0
            return Drop(slices, self.losses * scale, self.wins * scale, self.inflation).upper(alpha) <= margin

        low, high = 0, _MAX_SLICES
        if not proves(high):
            return None
        while high - low > 1:
            middle = (low + high) // 2
            low, high = (low, middle) if proves(middle) else (middle, high)
        return high
