"""The stages of one round: the SkillBook, SFT, GRPO and the router."""

from mera.core import progress
from mera.core.curves import thinned
from mera.core.stored import Record
from mera.core.values import Json
from mera.cycle.executor import Executor
from mera.cycle.rounds import Rounds, TrainedAdapter
from mera.cycle.skillbook import SkillBookRevision, revise_skillbook
from mera.cycle.training_data import lessons_for, practice_for
from mera.cycle.training_jobs import grpo_job, sft_job
from mera.gate.calibration import Calibration, calibrate
from mera.gate.cycles import TrainingFacts, TrialFacts
from mera.models.weights import serving_backend
from mera.tiers.decoder.tier import decoder_spec, retrained
from mera.tiers.decoder.train.checkpoint import Checkpoint, Training
from mera.tiers.decoder.train.settings import GrpoResult, TrainSettings
from mera.tiers.protocol import DECODER

_TRAINING, _REINFORCING = "Training the adapter", "Reinforcing the adapter"


class Search(Record, frozen=True):
    """The training settings that a search chose."""

    settings: TrainSettings
    trials: tuple[TrialFacts, ...] = ()
    seconds: float = 0


def update_skillbook(rounds: Rounds) -> SkillBookRevision:
    return rounds.once("SkillBook", SkillBookRevision, lambda: revise_skillbook(rounds))


def train_adapter(rounds: Rounds, executor: Executor, skills: SkillBookRevision, search: Search) -> TrainedAdapter:
    rounds.trials = search.trials
    return rounds.once("adapter", TrainedAdapter, lambda: _train(rounds, executor, skills, _settings(rounds, search)))


def _settings(rounds: Rounds, search: Search) -> TrainSettings:
    settings, before = search.settings, rounds.number - 1
    # A search that overran, as by starting Ray, must not leave training with no time at all.
    searched = 0 if before else min(search.seconds / 60, settings.max_minutes * rounds.settings.tune.time_share)
    changes = {
        "max_minutes": settings.max_minutes - searched,
        "learning_rate": settings.learning_rate * rounds.settings.cycles.rate_decay**before,
        "seed": settings.seed + before,
    }
    return settings.model_copy(update=changes)


def _train(rounds: Rounds, executor: Executor, skills: SkillBookRevision, settings: TrainSettings) -> TrainedAdapter:
    plan, lessons, adapter = rounds.plan, lessons_for(rounds, skills.book), rounds.named("adapter")
    resume = rounds.folder(f"{rounds.named('checkpoint')}.safetensors")
    if before := Checkpoint(resume).position():
        plan.cycle.charge(before.seconds, 0)
    data: Json = {"base": plan.base, "examples": lessons.examples, "resume": executor.place(resume)}
    data |= {"start": rounds.start and executor.place(rounds.start)}
    metrics = executor.train(_TRAINING, sft_job, settings.model_dump(), data, rounds.folder(adapter))
    done = Training.model_validate_json(metrics["result"])
    is_cut = done.examples < len(lessons.examples)
    progress.report(_TRAINING, 1, done.summary + f"; time ran out before all {len(lessons.examples):,}" * is_cut)
    backend = serving_backend(rounds.settings.student.low_precision)
    spec = decoder_spec(plan.base, plan.limits, backend, metrics["adapter_files"], done.probe)
    facts = TrainingFacts(
        student=plan.base.name,
        backend=done.backend,
        worker=metrics.get("worker", ""),
        packed=done.packed,
        examples=len(lessons.examples),
        examples_seen=done.examples,
        left_out=lessons.left_out,
        seconds=done.seconds,
        loss=done.loss,
        mix=lessons.mix,
        curve=thinned(done.curve),
    )
    knew = {id: right for id, right in rounds.knew.items() if id not in done.knew} | done.knew
    return TrainedAdapter(
        spec=spec,
        served=lessons.served,
        adapter=adapter,
        book=skills.book,
        skill_changes=skills.changes,
        facts=facts,
        knew=knew,
    )


class _Reinforcement(Record, frozen=True):
    trained: TrainedAdapter | None = None


def reinforce_adapter(rounds: Rounds, executor: Executor, trained: TrainedAdapter) -> TrainedAdapter | None:
    """None where there was nothing to learn from."""
    return rounds.once("GRPO", _Reinforcement, lambda: _reinforce(rounds, executor, trained)).trained


def _reinforce(rounds: Rounds, executor: Executor, trained: TrainedAdapter) -> _Reinforcement:
    workload, adapter = rounds.plan.workload, rounds.named("reinforced")
    state, slices, prompts = practice_for(rounds, trained)
    if not slices:
        progress.report(_REINFORCING, 1, "No call is both hard and gradable.")
        return _Reinforcement()
    settings = rounds.settings.grpo.model_dump() | {"seed": rounds.settings.grpo.seed + rounds.number - 1}
    data: Json = {"state": state, "slices": slices, "prompts": prompts}
    data |= {"start": executor.place(rounds.folder(trained.adapter)), "plugins": workload.root}
    metrics = executor.train(_REINFORCING, grpo_job, settings, data, rounds.folder(adapter), samples=True)
    done = GrpoResult.model_validate_json(metrics["result"])
    progress.report(_REINFORCING, 1, f"{done.groups:,} prompts, of which {done.groups_dropped:,} gave nothing to learn")
    if not done.updates:
        return _Reinforcement()
    spec = retrained(trained.spec, metrics["adapter_files"], done.probe)
    changes = {"spec": spec, "adapter": adapter, "grpo": done.model_copy(update={"probe": None})}
    return _Reinforcement(trained=trained.model_copy(update=changes))


def fit_router(rounds: Rounds, executor: Executor, trained: TrainedAdapter) -> Calibration:
    name = "router after GRPO" if trained.grpo else "router"
    return rounds.once(name, Calibration, lambda: _fit(rounds, executor, trained))


def _fit(rounds: Rounds, executor: Executor, trained: TrainedAdapter) -> Calibration:
    plan, candidate, gate = rounds.plan, rounds.state_with(trained), rounds.settings.gate
    with executor.decoders() as backend:
        loader, slices = plan.loader.using(DECODER, backend), plan.data.splits["calibrate"]
        return calibrate(
            candidate, DECODER, loader, slices, gate, rounds.pricing, plan.grading, plan.embedder[0], plan.speeds
        )
