"""What a state knows about each signature."""

from functools import cached_property

from pydantic import Field

from mera.core.chat import Reply, Request
from mera.core.stored import Record
from mera.core.verdict import Verdict
from mera.models.protocol import Chat
from mera.models.render import render
from mera.traces.privacy.finding import Kind
from mera.traces.signatures import Matcher, Signature
from mera.verify.stand_ins import check_stand_ins


class SkillSettings(Record, frozen=True):
    max_tokens: int = Field(64, ge=0, description="Of each signature's text. Every training step pays for them.")
    max_exemplars: int = Field(4, ge=0, description="Per signature.")
    max_pitfalls: int = Field(4, ge=0, description="Per signature.")
    min_examples: int = Field(20, ge=1, description="A signature with fewer verified answers gets no skill.")


class Skill(Record, frozen=True):
    signature: Signature
    instructions: str = ""
    pitfalls: tuple[str, ...] = ()
    exemplars: tuple[str, ...] = ()
    grounded: tuple[str, ...] = ()
    """Fields that must be copied from the conversation."""
    free_text: bool = False
    """Whether some grade can judge this signature's free text. If not, the student may not serve any."""

    @property
    def text(self) -> str:
        pitfalls = (f"Avoid: {pitfall}" for pitfall in self.pitfalls)
        exemplars = (f"Example: {exemplar}" for exemplar in self.exemplars)
        return "\n".join(filter(None, [self.instructions, *pitfalls, *exemplars]))


class SkillBook(Record, frozen=True):
    skills: dict[str, Skill]
    """By signature."""
    redacted: tuple[Kind, ...] = ()
    """The kinds of value that had stand-ins in the traces."""

    def prompt_for(self, request: Request) -> tuple[Skill, Chat] | None:
        """The one way from a request to the student's prompt. None for an unknown signature."""
        match = self._matcher.match(request)
        if match is None:
            return None
        skill = self.skills[match.signature]
        return skill, render(request, skill.text, match.values)

    def knows(self, request: Request) -> bool:
        return self._matcher.match(request) is not None

    def check_stand_ins(self, skill: Skill, chat: Chat, reply: Reply) -> Verdict:
        """The skill's own examples don't count as a source: their stand-ins belong to other people's calls."""
        shown = [chat[0].text.removeprefix(skill.text), *(turn.text for turn in chat[1:])]
        return check_stand_ins(self.redacted, shown, reply)

    @cached_property
    def _matcher(self) -> Matcher:
        return Matcher((skill.signature for skill in self.skills.values()), self.redacted)
