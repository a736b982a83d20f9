"""The ways to answer without the teacher.

The names here are public, for a kind of your own: see docs/concepts/tiers.md.
"""

from mera.core.slices import Usage
from mera.tiers.protocol import CrossFitted, Declined, Proposal, Tier, TierKind, TierSpec, TrainingData

__all__ = ["CrossFitted", "Declined", "Proposal", "Tier", "TierKind", "TierSpec", "TrainingData", "Usage"]
