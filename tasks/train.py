"""Stage 3: the adapter, trained as a Ray Tune trial."""

import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ray import tune

from mera.core import progress
from mera.core.errors import MeraError
from mera.core.stored import Record, atomic
from mera.core.values import Json
from mera.gate.candidate import Contender
from mera.gate.evidence import judged_skills
from mera.gate.report import TrainingFacts
from mera.models.adapters import hash_adapter
from mera.models.network import backend_name
from mera.models.tokens import ChatTokenizer
from mera.runtime.state import State
from mera.skills.book import SkillBook
from mera.tasks.cluster import live_nodes, ray_cluster, trial_resources
from mera.tasks.stage import stage
from mera.tasks.trial import run_trial
from mera.train.checkpoint import Checkpoint, Training
from mera.train.examples import select_examples
from mera.workload.plan import Plan, needing_traffic

_STAGE = "Training the adapter"


@dataclass(frozen=True)
class Trained:
    """A state that has no router or operating point yet."""

    state: State
    adapter: Path
    facts: TrainingFacts

    @property
    def contender(self) -> Contender:
        return Contender(self.state, lambda: self.state.load_model(self.adapter))


class _Result(Record, frozen=True):
    state: State
    facts: TrainingFacts


@stage()
def train_adapter(plan: Plan, book: SkillBook) -> Trained:
    result = plan.cycle.once("adapter", _Result, lambda: _train(plan, book))
    return Trained(result.state, plan.cycle.adapter, result.facts)


def _train(plan: Plan, book: SkillBook) -> _Result:
    workload, settings = plan.workload, plan.workload.settings
    tokenizer = ChatTokenizer(plan.base.folder())
    limits = settings.student.limits(tokenizer.context_tokens)
    selection = select_examples(plan.train, book, tokenizer, limits)
    with needing_traffic():
        selection.require_answers()
        served = judged_skills(book, plan.look)

    progress.report(_STAGE, 0, "starting Ray")
    scratch = workload.store / "training"
    shutil.rmtree(scratch, ignore_errors=True)  # The last cycle's adapter is in its state by now.
    with ray_cluster(settings.services.ray_address, scratch / "ray"):
        resources = trial_resources(live_nodes())
        resume = Checkpoint(plan.cycle.checkpoint)
        trial = tune.with_parameters(run_trial, base=plan.base, examples=selection.examples, resume=resume)
        result = tune.Tuner(
            tune.with_resources(trial, resources),
            param_space=settings.train.model_dump(),
            run_config=tune.RunConfig(name="tune", storage_path=str(scratch), verbose=0, callbacks=[_Progress()]),
        ).fit()[0]
    if result.error or not result.checkpoint or not result.metrics:
        cause = getattr(result.error, "cause", result.error)
        if isinstance(cause, MeraError):
            raise cause
        raise MeraError(f"Training did not finish: {cause or 'it was stopped'}. Ray's logs are in {scratch}.")

    done = Training.model_validate_json(result.metrics["training"])
    progress.report(_STAGE, 1, f"{done.examples:,} examples, loss {done.loss:.3f}")
    state = State(
        base=plan.base,
        adapter_files=result.metrics["adapter_files"],
        probe=done.probe,
        limits=limits,
        backend=backend_name(),
        skillbook=served,
        verifiers=plan.verifiers,
    )
    facts = TrainingFacts(
        student=plan.base.name,
        backend=done.backend,
        packed=done.packed,
        examples=len(selection.examples),
        examples_seen=done.examples,
        left_out=selection.left_out,
        seconds=done.seconds,
        loss=done.loss,
    )
    _keep(Path(result.checkpoint.path), plan.cycle.adapter)
    return _Result(state=state, facts=facts)


def _keep(adapter: Path, folder: Path) -> None:
    for name in hash_adapter(adapter):
        with atomic(folder / name) as temporary:
            shutil.copyfile(adapter / name, temporary)


class _Progress(tune.Callback):
    def on_trial_result(self, iteration: int, trials: Any, trial: Any, result: Json, **info: Any) -> None:
        now = Training.model_validate_json(result["training"])
        progress.report(_STAGE, min(now.done, 0.999), f"{now.examples:,} examples, loss {now.loss:.3f}")
