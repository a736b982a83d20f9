"""The gate's second test: of the points that passed call by call, which also complete the teacher's tasks."""

from collections.abc import Callable, Sequence

from mera.core.errors import InputError
from mera.core.stored import Record
from mera.episodes.settings import EpisodeSettings
from mera.gate.bounds import Drop
from mera.gate.decide import Decision, GateSettings, PointTest, Ruling, admission
from mera.gate.episodes import Arena, EpisodeScores
from mera.models.teacher import TeacherError
from mera.routing.router import OperatingPoint
from mera.runtime.cascade import Answerer

_MOST_POINTS = 4
_LEAST_SHARE, _SHARE_NOISE = 0.75, 0.02
"""Of the share that the student, and the experiences, took in replay. Episodes that skip one prove nothing of it."""


class EpisodeTest(Record, frozen=True):
    point: OperatingPoint
    scores: EpisodeScores
    passed: bool


def require_episodes(settings: EpisodeSettings, alpha: float) -> None:
    """Raise if even a state that lost no episode could not be admitted."""
    needed = Drop(1).slices_needed(settings.max_success_drop, alpha)
    if needed is None or needed > settings.count:
        raise InputError(
            f"{settings.count:,} episodes can't prove a {settings.margin_text} even with no failures. Raise "
            f"{f'episodes.count to at least {needed:,}, or raise ' if needed else ''}episodes.max_success_drop."
        )


def confirm(
    decision: Decision,
    at: Callable[[OperatingPoint], Answerer],
    arena: Arena,
    seeds: Sequence[int],
    alpha: float,
    gate: GateSettings,
) -> tuple[Decision, tuple[EpisodeTest, ...]]:
    """An admission must pass both tests, so the two need no correction. The points go safest first here too."""
    settings, tests, held = arena.settings, list[EpisodeTest](), list[tuple[PointTest, EpisodeScores]]()

    def refusal(verdict: Ruling, reason: str) -> tuple[Decision, tuple[EpisodeTest, ...]]:
        changes = {"verdict": verdict, "reason": f"It passes call by call, but {reason}"}
        return decision.model_copy(update=changes), tuple(tests)

    ladder = _ladder(decision, gate)
    try:
        teachers = arena.play(None, seeds, "Playing the teacher's episodes")
        if failing := arena.too_few_completed(teachers):
            return refusal("insufficient_evidence", f"the teacher {failing}")
        for number, rung in enumerate(ladder, 1):
            own = arena.play(at(rung.point), seeds, f"Playing episodes at point {number} of {len(ladder)}")
            scores = EpisodeScores.of(own, teachers, alpha)
            passed = scores.drop_limit <= settings.max_success_drop and _was_exercised(scores, rung)
            tests.append(EpisodeTest(point=rung.point, scores=scores, passed=passed))
            if not passed:
                break
            held.append((rung, scores))
    except TeacherError as error:
        return refusal("insufficient_evidence", f"the episodes could not be finished. {error}")

    if held:
        best, scores = min(reversed(held), key=lambda pair: pair[0].cost_ratio)
        reason = (
            f"{admission(best, decision.baseline_cost_ratio, gate)} On {scores.episodes:,} whole episodes, task "
            f"success is at most {scores.drop_limit * 100:.2f} points below the teacher's."
        )
        return decision.model_copy(update={"chosen": best, "reason": reason}), tuple(tests)
    scores = tests[0].scores
    rates = f"it completes {scores.success:.1%} of whole episodes, and the teacher {scores.teacher_success:.1%}"
    if scores.success_drop > settings.max_success_drop:
        return refusal("rejected", f"{rates}. That is outside the {settings.margin_text}.")
    if not _was_exercised(scores, ladder[0]):
        replayed = ladder[0]
        return refusal(
            "insufficient_evidence",
            f"experiences and the student answered {scores.no_model_share:.0%} and {scores.student_share:.0%} of the "
            f"episodes' calls, against {replayed.no_model_share:.0%} and {replayed.student_share:.0%} in replay. Check "
            "that episodes.environment has the prompt, the tools and the tasks of your traffic.",
        )
    return refusal(
        "insufficient_evidence",
        f"{rates}, and {scores.episodes:,} episodes can't prove the {settings.margin_text}. Raise episodes.count.",
    )


def _was_exercised(scores: EpisodeScores, replayed: PointTest) -> bool:
    pairs = (scores.student_share, replayed.student_share), (scores.no_model_share, replayed.no_model_share)
    return all(played >= _LEAST_SHARE * expected - _SHARE_NOISE for played, expected in pairs)


def _ladder(decision: Decision, gate: GateSettings) -> list[PointTest]:
    """A few of the points that could be admitted, each cheaper than the one before. Episodes are dear."""
    cheaper: list[PointTest] = []
    for test in decision.tests:
        is_gain = not cheaper or test.cost_ratio < cheaper[-1].cost_ratio
        if test.passed and is_gain and gate.is_saving(test.cost_ratio, decision.baseline_cost_ratio):
            cheaper.append(test)
    places = sorted({round(step * (len(cheaper) - 1) / (_MOST_POINTS - 1)) for step in range(_MOST_POINTS)})
    return [cheaper[place] for place in places]
