"""The gate for a solo: it plays the team's seeds with nothing to fall back on."""

from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path

from mera.chain.solo import SoloEpisode, SoloPlayer, delegated_by, interface_of, play_solo, read_solo
from mera.core.errors import BrokenStateError, InputError
from mera.core.machines import Machine
from mera.core.stored import Record
from mera.cycle.inputs import Plan
from mera.episodes import Scenario, as_one
from mera.gate.bounds import Drop
from mera.gate.decide import GateSettings
from mera.gate.episodes import Arena, EpisodeResult, EpisodeScores, EpisodeVerdict, judge_episodes
from mera.gate.pricing import Pricing
from mera.gate.speed import Speed, SpeedRecords, Stopwatch
from mera.models.protocol import ServingModel
from mera.release.artifacts import version_folder, versions_folder
from mera.report.artifacts import ChainReport, Filtered, SoloDecision, SoloTraining, TeamEpisodes
from mera.runtime.state import open_state
from mera.teacher.client import TeacherError
from mera.tiers.protocol import DECODER

DRAFTS = "solo"
"""In the cycle's folder, where a solo waits for its gate."""


class DistilledSolo(Record, frozen=True):
    filters: Filtered
    solo: str | None = None
    """Its content hash. None where no trajectory was left to learn from."""
    training: SoloTraining | None = None


def arena_of(plan: Plan) -> Arena:
    if plan.arena is None:
        raise InputError("chain.enabled is true, but a solo is judged on whole episodes. Set episodes.environment.")
    return plan.arena


def gate_solo(plan: Plan, distilled: DistilledSolo | None) -> ChainReport | None:
    return plan.once("solo's gate", ChainReport, lambda: _report(plan, distilled)) if distilled else None


def _report(plan: Plan, distilled: DistilledSolo) -> ChainReport:
    workload, arena = plan.workload, arena_of(plan)
    if name := distilled.solo:
        workload.store.upload(plan.cycle.folder / DRAFTS / name, versions_folder(workload, "solo") / name)
        workload.lineage.record(name, plan.data, plan.look)
        decision = _judge(plan, version_folder(workload, "solo", name))
    else:
        reason = (
            "No conversation in the train split passed the filters. Record the team's episodes, or change [chain] "
            "in mera.toml."
        )
        decision = SoloDecision(verdict="insufficient_evidence", reason=reason)
    one = as_one(arena.scenario.agent)
    return ChainReport(
        **dict(decision),
        solo=name,
        delegated=delegated_by(arena.scenario.agent),
        interface=interface_of(one.instructions, one.tools),
        max_calls=arena.settings.max_calls,
        filters=distilled.filters,
        training=distilled.training,
    )


def _judge(plan: Plan, folder: Path) -> SoloDecision:
    arena, look, gate, stopwatch = arena_of(plan), plan.look, plan.workload.settings.gate, Stopwatch()
    plan.workload.ledger.record(
        look, gate.max_quality_drop, plan.cycle.id
    )  # The cascade's gate may have had no need to.

    def play(seeds: Sequence[int]) -> list[SoloEpisode]:
        stage, max_calls = "Playing the solo's episodes", arena.settings.max_calls
        return play_solo(read_solo(folder), plan.loader, arena.scenario, max_calls, seeds, stage, stopwatch)

    def speed() -> Speed | None:
        """Its turns are batched less than a replay's calls, so it has records of its own."""
        spec = open_state(folder).decoder
        measured = stopwatch.speed(Machine.here(spec.backend))
        return measured and SpeedRecords(plan.speeds.folder / "solo").settle(spec, measured)

    seeds = arena.seeds(["solo", look.level.number, [slice.id for slice in look.slices]], arena.settings.count)
    return judge_solo(play, arena, seeds, look.level.alpha(gate.budget), gate, speed)


def judge_solo(
    play: Callable[[Sequence[int]], Sequence[SoloEpisode]],
    arena: Arena,
    seeds: range,
    alpha: float,
    gate: GateSettings,
    speed: Callable[[], Speed | None] = lambda: None,
) -> SoloDecision:
    """`speed` is asked once the solo has played."""
    try:
        team = arena.play_teacher(seeds, "Playing the team's episodes", "the team")
        played = play(seeds)
    except BrokenStateError as error:
        return SoloDecision(verdict="rejected", reason=str(error))
    except TeacherError as error:
        unplayed = EpisodeVerdict.unplayed(error)
        return SoloDecision(verdict=unplayed.verdict, reason=unplayed.reason)
    prices, settings = arena.prices.of((), {DECODER: speed()}), arena.settings
    scores = EpisodeScores.of([_priced(episode, prices) for episode in played], team, alpha)
    teams_cost = scores.teacher_cost_per_completed_task
    found = judge_episodes(scores, settings, gate, cost_to_beat=teams_cost, teacher="the team")
    failed = tuple(episode.seed for episode in team if not episode.success)
    return SoloDecision(
        verdict=found.verdict,
        reason=found.reason,
        episodes=scores,
        stopped=dict(Counter(episode.stopped for episode in played if episode.stopped).most_common()),
        speed=prices.speeds.get(DECODER),
        team=TeamEpisodes(first_seed=seeds.start, failed_seeds=failed, max_success_drop=settings.max_success_drop),
    )


def _priced(episode: SoloEpisode, prices: Pricing) -> EpisodeResult:
    calls = max(1, len(episode.usage))  # A task that is too long to ask was put to it all the same.
    dollars = sum(prices.attempt(DECODER, usage) for usage in episode.usage)
    return EpisodeResult(episode.seed, episode.success, calls, Counter({DECODER: calls}), dollars)


def require_interface(report: ChainReport, scenario: Scenario) -> None:
    one = as_one(scenario.agent)
    if report.interface != interface_of(one.instructions, one.tools):
        raise InputError(
            "The solo was judged with other instructions or tools than this environment's. Give the one that it was "
            "judged in, or run `mera cycle` again."
        )


def replay_solo(report: ChainReport, player: SoloPlayer, model: ServingModel, alpha: float) -> tuple[float, float]:
    """The limit on its drop in task success over the gate's seeds, on this back end, and the most that is allowed."""
    if not (report.team and report.episodes):
        raise BrokenStateError(f"The solo has no gate's episodes to play again on {model.backend}. Run `mera cycle`.")
    require_interface(report, player.scenario)
    first, failed = report.team.first_seed, set(report.team.failed_seeds)
    played = player.play(model, range(first, first + report.episodes.episodes), "Playing the solo's episodes")
    drop = Drop.of((str(episode.seed), (episode.seed not in failed) - episode.success) for episode in played)
    # A version that was forced on may be as bad as it was when it was forced, and no worse.
    return drop.upper(alpha), max(report.team.max_success_drop, report.episodes.drop_limit)
