"""The tier that answers with no model, where one of the SkillBook's experiences applies."""

from pathlib import Path

from mera.core.chat import Request
from mera.signatures.matching import Match
from mera.skills.book import SkillBook
from mera.skills.experiences import Situation, replay
from mera.tiers.protocol import EXPERIENCES, Declined, Proposal, Tier, TierKind, TierSpec, TrainingData


class Experiences(Tier):
    def __init__(self, book: SkillBook) -> None:
        self._book = book

    async def propose(self, request: Request, match: Match) -> Proposal | Declined:
        experiences = self._book.skills[match.signature].experiences
        situation = Situation.of(request, match.values) if experiences else None
        if not (situation and (found := replay(experiences, situation))):
            return Declined("no experience")
        (first, *_), reply = found
        return Proposal(reply, experience=first.id)


class ExperiencesKind(TierKind):
    """They are mined into the SkillBook, where other tiers read their plans, so this tier has no files."""

    name = EXPERIENCES

    def fit(self, data: TrainingData, folder: Path) -> TierSpec | Declined:
        if not data.book.can_replay:
            return Declined("no step of the conversations always has the same answer")
        return TierSpec(name=self.name, limits_novelty=False)

    async def open(self, spec: TierSpec, folder: Path, book: SkillBook) -> Tier:
        return Experiences(book)
