"""The gate's test of a library. Programs change which calls are made, so only whole episodes can judge them."""

import math
from collections.abc import Sequence
from dataclasses import replace

from mera.core.stored import Record
from mera.gate.decide import GateSettings, Ruling
from mera.gate.episodes import Arena, EpisodeScores, Played
from mera.models.teacher import TeacherError
from mera.runtime.cascade import Answerer
from mera.skills.programs.library import Library


class Slept(Record, frozen=True):
    """What the sleep stage gives the gate."""

    libraries: tuple[Library, ...] = ()
    """The champion's, where it has one, and the edited one, where that differs."""
    dollars: float = 0
    """What the inducer took, in model calls and in compute."""
    notes: tuple[str, ...] = ()


class LibraryTest(Record, frozen=True):
    library: str
    scores: EpisodeScores
    cost_ratio: float | None
    """For each completed task, against the cheaper of the teacher and the state without the library."""
    verdict: Ruling
    reason: str


class ProgramEvidence(Record, frozen=True):
    verdict: Ruling
    reason: str
    library: str | None = None
    """The version that the state holds."""
    tests: tuple[LibraryTest, ...] = ()
    fresh: EpisodeScores | None = None
    """On seeds that chose nothing."""
    inducer_dollars: float = 0
    break_even_episodes: int | None = None
    notes: tuple[str, ...] = ()


def judge_programs(
    slept: Slept, state: Answerer | None, arena: Arena, look: object, alpha: float, gate: GateSettings
) -> tuple[Library | None, ProgramEvidence]:
    """`state` answers before the teacher, as it will once deployed. `look` names the seeds."""
    evidence = ProgramEvidence(verdict="rejected", reason="", inducer_dollars=slept.dollars, notes=slept.notes)

    def refusal(verdict: Ruling, reason: str) -> tuple[None, ProgramEvidence]:
        return None, evidence.model_copy(update={"verdict": verdict, "reason": reason})

    if not slept.libraries:
        return refusal("rejected", "The inducer wrote no program.")
    count = arena.settings.count
    seeds = arena.seeds(["programs", look], count + arena.settings.report_count)
    try:
        teachers = arena.play(None, seeds[:count], "Playing the teacher's episodes for the programs")
        # What the student and the experiences save must not be credited to the library.
        plain = arena.play(state, seeds[:count], "Playing episodes without the programs") if state else teachers
        if not any(played.success for played in teachers):
            return refusal("insufficient_evidence", "The teacher completed no episode. Check the environment.")
        baseline, tests = min(_cost(teachers), _cost(plain)), []
        for library in slept.libraries:  # Any may be kept, so they share the look's level.
            own = _using(arena, library).play(state, seeds[:count], "Playing episodes with the programs")
            scores = EpisodeScores.of(own, teachers, alpha / len(slept.libraries))
            tests.append(_test(library, scores, _cost(own), baseline, arena, gate))
    except TeacherError as error:
        return refusal("insufficient_evidence", f"The episodes could not be finished. {error}")

    evidence = evidence.model_copy(update={"tests": tuple(tests)})
    if not (passed := [pair for pair in zip(tests, slept.libraries, strict=True) if pair[0].verdict == "admitted"]):
        return refusal(tests[-1].verdict, tests[-1].reason)
    best, library = min(passed, key=lambda pair: pair[0].cost_ratio or 0)
    saving = baseline - (best.scores.cost_per_completed_task or 0)
    return library, evidence.model_copy(
        update={
            "verdict": "admitted",
            "reason": best.reason,
            "library": library.version,
            "fresh": _fresh(library, state, arena, seeds[count:], gate),
            "break_even_episodes": math.ceil(slept.dollars / (saving * best.scores.success)),
        }
    )


def _using(arena: Arena, library: Library) -> Arena:
    return replace(arena, scenario=replace(arena.scenario, agent=replace(arena.scenario.agent, library=library)))


def _cost(played: Sequence[Played]) -> float:
    """For each completed task, so that to give up early saves nothing."""
    completed = sum(one.success for one in played)
    return sum(one.dollars for one in played) / completed if completed else math.inf


def _test(
    library: Library, scores: EpisodeScores, cost: float, baseline: float, arena: Arena, gate: GateSettings
) -> LibraryTest:
    settings, ratio = arena.settings, cost / baseline if baseline and cost < math.inf else None
    rates = f"With the library {scores.success:.1%} of episodes succeed, and the teacher's {scores.teacher_success:.1%}"
    costs = f"a completed task costs {'no less than' if ratio is None else f'{ratio:.2f} of'} what it does without"
    verdict: Ruling
    if scores.success_drop > settings.max_success_drop:
        verdict, reason = "rejected", f"{rates}. That is outside the {settings.margin_text}."
    elif not gate.is_saving(cost, baseline):
        verdict, reason = "rejected", f"With the library {costs}, which misses gate.min_saving."
    elif scores.drop_limit > settings.max_success_drop:
        proof = f"{scores.episodes:,} episodes can't prove the {settings.margin_text}. Raise episodes.count."
        verdict, reason = "insufficient_evidence", f"{rates}, but {proof}"
    else:
        limit = f"task success is at most {scores.drop_limit * 100:.2f} points below the teacher's"
        verdict, reason = "admitted", f"On {scores.episodes:,} episodes with the library, {limit}, and {costs}."
    return LibraryTest(library=library.version, scores=scores, cost_ratio=ratio, verdict=verdict, reason=reason)


def _fresh(
    library: Library, state: Answerer | None, arena: Arena, seeds: Sequence[int], gate: GateSettings
) -> EpisodeScores | None:
    if not seeds:
        return None
    try:
        teachers = arena.play(None, seeds, "Playing the teacher's episodes for the programs' report")
        own = _using(arena, library).play(state, seeds, "Playing episodes for the programs' report")
    except TeacherError:  # They choose nothing, so the verdict stands without them.
        return None
    return EpisodeScores.of(own, teachers, gate.budget)
