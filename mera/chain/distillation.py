"""A cycle's distillation of a team into a solo: SFT, then DAPO, and the choice between their adapters."""

from pathlib import Path
from statistics import fmean

from mera.chain.dapo import CHOICE_SEEDS, better_of, dapo_job
from mera.chain.examples import examples_from
from mera.chain.gate import DRAFTS, DistilledSolo, arena_of
from mera.chain.solo import delegated_by, play_solo
from mera.chain.trajectories import failed_calls, train_trajectories
from mera.core import progress
from mera.core.errors import BrokenStateError
from mera.core.values import Json
from mera.cycle.executor import Executor
from mera.cycle.inputs import Plan
from mera.cycle.training_jobs import sft_job
from mera.models.weights import backend_name
from mera.release.artifacts import require_binding
from mera.report.artifacts import SoloTraining
from mera.runtime.state import State, StateFiles, save_state
from mera.skills.book import SkillBook
from mera.tiers.decoder.tier import decoder_spec, retrained
from mera.tiers.decoder.train.checkpoint import Training
from mera.tiers.decoder.train.settings import GrpoResult
from mera.tiers.decoder.train.tokenized import Example
from mera.tiers.protocol import DECODER

_STAGE = "Distilling the team"


def distil_team(plan: Plan, executor: Executor) -> DistilledSolo:
    """It needs only the tapes and the environment, so one run's cycles share it."""
    return plan.once("solo", DistilledSolo, lambda: _distil(plan, executor))


def _distil(plan: Plan, executor: Executor) -> DistilledSolo:
    settings, team = plan.workload.settings.chain, arena_of(plan).scenario.agent
    require_binding(plan.verifiers.rules, delegated_by(team))
    progress.report(_STAGE, 0, "reading the conversations")
    found = train_trajectories(plan.snapshot, plan.data, team, settings, failed_calls(plan.train, plan.verifiers, team))
    examples, filters = examples_from(found, settings, plan.tokenizer, plan.limits)
    if not examples:
        progress.report(_STAGE, 1, "No trajectory passed the filters.")
        return DistilledSolo(filters=filters)
    adapters = {name: plan.cycle.folder / f"solo after {name}" for name in ("sft", "dapo")}
    state, training = _sft(plan, executor, examples, adapters["sft"])
    states = {"sft": state}
    if settings.dapo_minutes:
        reinforced, dapo = _dapo(plan, executor, state, adapters["sft"], adapters["dapo"])
        training = training.model_copy(update={"dapo": dapo})
        states |= {"dapo": reinforced} if dapo.updates else {}
    progress.report(_STAGE, 1, f"{filters.kept:,} of {filters.tapes:,} conversations, loss {training.loss:.3f}")
    if len(states) > 1:
        success = {name: _choice_success(plan, states[name], adapters[name]) for name in states}
        training = training.model_copy(update={"choice_success": success, "chosen": better_of(success)})
    folder = save_state(
        StateFiles(states[training.chosen], {DECODER: adapters[training.chosen]}), plan.cycle.folder / DRAFTS
    )
    plan.workload.store.publish(folder)
    return DistilledSolo(filters=filters, solo=folder.name, training=training)


def _sft(plan: Plan, executor: Executor, examples: list[Example], adapter: Path) -> tuple[State, SoloTraining]:
    settings, resume = plan.workload.settings, executor.place(plan.cycle.folder / "solo.safetensors")
    data = {"base": plan.base, "examples": examples, "resume": resume, "start": None}
    config = settings.train.model_dump() | {"max_minutes": settings.chain.sft_minutes}
    metrics = executor.train(_STAGE, sft_job, config, data, adapter)
    done = Training.model_validate_json(metrics["result"])
    spec = decoder_spec(plan.base, plan.limits, backend_name(), metrics["adapter_files"], done.probe)
    state = State(skillbook=SkillBook(skills={}), tiers=(spec,), scopes={}, verifiers=plan.verifiers)
    return state, SoloTraining(turns=len(examples), turns_seen=done.examples, seconds=done.seconds, loss=done.loss)


def _dapo(plan: Plan, executor: Executor, state: State, start: Path, adapter: Path) -> tuple[State, GrpoResult]:
    settings = plan.workload.settings
    data: Json = {"state": state, "episodes": settings.episodes, "plugins": plan.workload.root}
    data |= {"start": executor.place(start)}
    config = settings.grpo.model_dump() | {"max_minutes": settings.chain.dapo_minutes}
    metrics = executor.train(_STAGE, dapo_job, config, data, adapter)
    done = GrpoResult.model_validate_json(metrics["result"])
    return state.with_tier(retrained(state.decoder, metrics["adapter_files"], done.probe)), done.model_copy(
        update={"probe": None}
    )


def _choice_success(plan: Plan, state: State, adapter: Path) -> float:
    arena, seeds = arena_of(plan), CHOICE_SEEDS[: plan.workload.settings.chain.choice_count]
    files, stage = StateFiles(state, {DECODER: adapter}), f"Playing the {adapter.name}"
    try:
        played = play_solo(files, plan.loader, arena.scenario, arena.settings.max_calls, seeds, stage)
    except BrokenStateError:
        return 0  # If it is chosen all the same, the gate meets the same error, and refuses with it.
    return fmean(episode.success for episode in played)
