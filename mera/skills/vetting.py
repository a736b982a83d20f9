"""Each signature's experiences and guards: mined from the train split, and vetted on the calibrate split."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from mera.core.slices import Slice
from mera.core.stored import Record
from mera.core.values import dumps
from mera.core.verdict import Verdict
from mera.skills.book import Skill
from mera.skills.experiences import Evidence, Experience, ExperienceSettings, Situation
from mera.skills.generalising import Generaliser, Move, is_public
from mera.skills.guards import ToolGuard, learn_guards
from mera.traces.dataset import Dataset

Verified = Sequence[tuple[Slice, Verdict]]
_LISTED_TAPES, _MOST_EXPERIENCES, _MIN_IMPORTED_TAPES = 5, 500, 2
_MARGIN_SHARE = 0.25
"""Experiences answer at every operating point, so what they get wrong is taken from the student's margin."""


class Mined(Record, frozen=True):
    experiences: dict[str, tuple[Experience, ...]] = {}  # noqa: RUF012
    guards: dict[str, dict[str, ToolGuard]] = {}  # noqa: RUF012
    """Both by signature."""
    imports_left_out: int = 0

    def added_to(self, skill: Skill) -> Skill:
        id = skill.signature.id
        return skill.model_copy(update={"experiences": self.experiences.get(id, ()), "guards": self.guards.get(id)})


@dataclass(frozen=True)
class _Tried:
    signature: str
    experience: Experience
    held_out_errors: float


def mine(
    train: Verified,
    calibrate: Verified,
    data: Dataset,
    settings: ExperienceSettings,
    margin: float,
    imported: Mapping[str, Sequence[Experience]] | None = None,
    disabled: Collection[str] = (),
) -> Mined:
    """`margin` is the gate's."""
    if not settings.enabled:
        return Mined()
    learned, held_out, imported = _moves(train, data.failed_tapes), _moves(calibrate, ()), imported or {}
    failed = _failed(train, data.failed_tapes)
    tried, guards = list[_Tried](), {}
    for id, moves in sorted(learned.items()):
        public = dumps([data.signatures[id].template.parts, moves[0].slice.request.body.get("tools")])
        own = Generaliser(settings, public).experiences([move for move in moves if move.succeeded])
        known = {experience.id for experience in own}
        theirs = [e for e in imported.get(id, ()) if e.id not in known and _is_impersonal(e, public)]
        for experience, is_imported in (*((e, False) for e in own), *((e, True) for e in theirs)):
            if experience.id not in disabled and (kept := _try(experience, is_imported, moves, held_out[id], settings)):
                tried.append(_Tried(id, *kept))
        sound = (slice for slice, _ in train if slice.signature == id and slice.tape_id not in failed)
        guards[id] = learn_guards(sound, settings.min_tapes)

    # One error says little about its own experience, but much about all those with as little support.
    allowance = _MARGIN_SHARE * margin * sum(slice.weight for slice, _ in calibrate)
    experiences: dict[str, list[Experience]] = defaultdict(list)
    for one in sorted(tried, key=lambda one: -one.experience.evidence.support):
        is_precise = _is_precise(one, held_out[one.signature], settings)
        if (allowance := allowance - (one.held_out_errors if is_precise else min(one.held_out_errors, 1))) < 0:
            break
        if is_precise and len(experiences[one.signature]) < _MOST_EXPERIENCES:
            experiences[one.signature].append(one.experience)
    offered = {(id, e.id) for id, some in imported.items() for e in some}
    return Mined(
        experiences={id: tuple(some) for id, some in experiences.items()},
        guards=guards,
        imports_left_out=len(offered - {(id, e.id) for id, some in experiences.items() for e in some}),
    )


def _failed(pairs: Verified, by_feedback: Collection[str]) -> set[str]:
    return {*by_feedback, *(slice.tape_id for slice, verdict in pairs if verdict.outcome == "fail")}


def _moves(pairs: Verified, failed_by_feedback: Collection[str]) -> dict[str, list[Move]]:
    """By signature. A tape's slices come together and in order."""
    failed, moves = _failed(pairs, failed_by_feedback), defaultdict[str, list[Move]](list)
    ahead: tuple[str, ...] = ()
    tape = None
    for slice, verdict in reversed(pairs):
        called = tuple(call.name for call in slice.output.tool_calls)
        ahead, tape = (called + ahead if called and slice.tape_id == tape else called)[:16], slice.tape_id
        if verdict.outcome != "fail" and (situation := Situation.of(slice.request)):
            moves[slice.signature].append(Move(slice, situation, tape not in failed, ahead))
    for some in moves.values():
        some.reverse()
    return moves


def _is_impersonal(experience: Experience, public: str) -> bool:
    action = experience.action
    return action is None or is_public([action.parts, [binding.constant for binding in action.bindings]], public)


def _try(
    experience: Experience,
    imported: bool,
    train: Sequence[Move],
    held_out: Sequence[Move],
    settings: ExperienceSettings,
) -> tuple[Experience, float] | None:
    """With this workload's evidence, and the weight of its held-out errors. None if the train split denies it."""
    results = [(move, right) for move in train if (right := move.bears_out(experience)) is not None]
    sound = [right for move, right in results if move.succeeded]
    tapes = list(dict.fromkeys(move.slice.tape_id for move, right in results if right and move.succeeded))
    if len(tapes) < (_MIN_IMPORTED_TAPES if imported else settings.min_tapes):
        return None
    if sum(sound) < settings.min_precision * len(sound):
        return None
    rate, listed = sum(sound) / len(results), tuple(tapes[:_LISTED_TAPES])
    evidence = Evidence(support=len(tapes), success_rate=rate, tapes=listed, imported=imported)
    # A wrong plan is no wrong answer: the student that follows it is calibrated and judged as ever.
    errors = sum(m.slice.weight for m in held_out if experience.action and m.bears_out(experience) is False)
    return experience.model_copy(update={"evidence": evidence}), errors


def _is_precise(one: _Tried, held_out: Sequence[Move], settings: ExperienceSettings) -> bool:
    results = [right for move in held_out if (right := move.bears_out(one.experience)) is not None]
    return results.count(False) <= (1 - settings.min_precision) * (len(results) + one.experience.evidence.support)
