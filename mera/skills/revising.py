"""Add, edit and retire a skill's lines on their measured effect."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean, stdev
from typing import Literal

from mera.core.stored import Record
from mera.skills.book import Line, Skill, written

Action = Literal["added", "edited", "retired", "kept", "declined"]
# In standard errors. A new line is one of several tried, so it must show more than one that is there already.
_TO_ADD, _TO_KEEP = 2.0, 1.0
_MIN_SLICES = 5


class SkillChange(Record, frozen=True):
    signature: str
    action: Action
    line: str
    replaced: str | None = None
    effect: float
    """How much the line lowers the loss of a held-out answer, in nats."""
    error: float
    """The standard error of that."""
    slices: int


@dataclass(frozen=True)
class _Effect:
    mean: float
    error: float
    slices: int

    @classmethod
    def of(cls, without: Mapping[str, float], with_it: Mapping[str, float]) -> "_Effect | None":
        gains = [without[id] - with_it[id] for id in without if id in with_it]
        if len(gains) < _MIN_SLICES or not all(map(math.isfinite, gains)):
            return None
        return cls(fmean(gains), stdev(gains) / math.sqrt(len(gains)), len(gains))

    def shows(self, errors: float) -> bool:
        return self.mean > errors * self.error


class Revision:
    """One skill under review. `losses` gives the student's loss on each held-out slice under a skill's text."""

    def __init__(
        self, skill: Skill, losses: Callable[[Skill], Mapping[str, float]], fits: Callable[[Skill], bool]
    ) -> None:
        self.skill = skill
        self._measure, self._fits = losses, fits
        self._losses: dict[str, Mapping[str, float]] = {}
        self._worth: dict[Line, float] = {}

    def steps(self, proposals: Sequence[Line]) -> Iterator[SkillChange]:
        """Each step measures one line, and `skill` is whole after any of them."""
        present = self.skill.lines
        for line in present:
            if effect := self._effect(without := self._without(line), self.skill):
                self._worth[line] = effect.mean
                self.skill = self.skill if effect.shows(_TO_KEEP) else without
                yield self._change("kept" if effect.shows(_TO_KEEP) else "retired", line, effect)
        for line in (line for line in dict.fromkeys(proposals) if line not in present):
            yield from self._try(line)

    def _try(self, line: Line) -> Iterator[SkillChange]:
        """Beside the others if there is room, else in place of the least useful one that makes room."""
        for replaced in (None, *sorted(self.skill.lines, key=lambda old: self._worth.get(old, 0))):
            if self._fits(grown := self.skill.with_lines([*self._without(replaced).lines, line])):
                break
        else:
            return
        if effect := self._effect(self.skill, grown):
            if not effect.shows(_TO_ADD):
                yield self._change("declined", line, effect)
                return
            self.skill, self._worth[line] = grown, effect.mean + (self._worth.get(replaced, 0) if replaced else 0)
            yield self._change("edited" if replaced else "added", line, effect, replaced)

    def _without(self, line: Line | None) -> Skill:
        return self.skill.with_lines([other for other in self.skill.lines if other != line])

    def _effect(self, before: Skill, after: Skill) -> _Effect | None:
        for skill in (before, after):
            if skill.text not in self._losses:
                self._losses[skill.text] = self._measure(skill)
        return _Effect.of(self._losses[before.text], self._losses[after.text])

    def _change(self, action: Action, line: Line, effect: _Effect, replaced: Line | None = None) -> SkillChange:
        return SkillChange(
            signature=self.skill.signature.id,
            action=action,
            line=written(line),
            replaced=written(replaced) if replaced else None,
            effect=effect.mean,
            error=effect.error,
            slices=effect.slices,
        )


def revise_in_turn(steps: Sequence[Iterator[SkillChange]], has_time: Callable[[], bool]) -> list[SkillChange]:
    """A step of each revision in turn, so that no signature uses up the others' time."""
    changes, waiting = [], list(steps)
    while waiting and has_time():
        if change := next(current := waiting.pop(0), None):
            changes.append(change)
            waiting.append(current)
    return changes
