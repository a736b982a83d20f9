"""The last stages: the gate, which sees the finished state and no other, then the report, MLflow and the release."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import replace

from mera.core import progress
from mera.core.artifacts import COMPANIONS
from mera.core.errors import BrokenStateError, brief
from mera.core.values import digest
from mera.cycle.draft import Draft
from mera.cycle.encoder import encoder_of
from mera.cycle.executor import Executor
from mera.cycle.inputs import Plan
from mera.cycle.report import GateResult, build_report
from mera.cycle.rounds import Rounds
from mera.cycle.teacher_consistency import second_answers
from mera.gate.calibration import operating_points
from mera.gate.candidate import PricedState, judge, priced, replay_state
from mera.gate.replay import Grading, unjudged
from mera.gate.sample_size import with_advice
from mera.release.artifacts import register_artifact
from mera.release.controller import Releases
from mera.release.live import LiveRecord, Released
from mera.release.registry import Registry, Version
from mera.release.versions import open_registry
from mera.report.artifacts import ChainReport, ProgramEvidence
from mera.report.schema import Report
from mera.routing.router import Threshold
from mera.runtime.attempts import OperatingPoint
from mera.runtime.loader import Loader
from mera.runtime.state import open_state, save_state
from mera.tiers.decoder.tier import DecoderBackend
from mera.tiers.protocol import DECODER, ENCODER, HOSTED
from mera.verify.plugins import local_modules
from mera.workload.folder import Workload


def replay_gate(draft: Draft, executor: Executor) -> GateResult:
    executor.finish_training()
    return draft.plan.once("gate", GateResult, lambda: _judge(draft, executor))


def _judge(draft: Draft, executor: Executor) -> GateResult:
    plan, workload, settings = draft.plan, draft.plan.workload, draft.plan.workload.settings.gate
    Releases(workload).sync(may_replay=False)  # So that an alias just moved in MLflow counts.
    live = LiveRecord(workload.store).read().champion
    candidate = PricedState(draft.files, draft.pricing)
    points = operating_points(draft.files.state, draft.calibrations, draft.pricing)
    _ask_about_champion(plan, live)
    if points:  # With none, the look is free.
        workload.ledger.record(plan.look, settings.max_quality_drop, plan.cycle.id)
    again = second_answers(plan.look.slices, plan.teacher, plan.verifiers.check(), plan.grading.grade)
    grading, report_slices = replace(plan.grading, second_answers=again.passed), plan.data.splits["report"]
    with replaying(draft, executor, live) as (loader, champion):
        judgement = judge(candidate, points, champion, loader, plan.look, report_slices, settings, grading, plan.arena)
    judgement = judgement.model_copy(
        update={"decision": with_advice(judgement.decision, plan.data, plan.look, settings)}
    )
    workload.store.publish(folder := save_state(replace(draft.files, state=judgement.state), workload.states))
    workload.lineage.record(folder.name, plan.data, plan.look)
    parent = live.version if live else None
    return GateResult(judgement=judgement, content_hash=folder.name, parent=parent, again=again)


def _ask_about_champion(plan: Plan, live: Released | None) -> None:
    """Raises if its hosted model can't be asked. That is found before the look, which would be wasted."""
    with suppress(BrokenStateError):
        files = plan.loader.read(plan.workload.state_folder(live.content_hash)) if live else None
        if files and files.state.point and (threshold := files.state.point.thresholds.get(HOSTED)):
            free = {spec.name: Threshold() for spec in files.state.tiers_on if not spec.is_student}
            alone = files.at(OperatingPoint(thresholds=free | {HOSTED: threshold}))
            replay_state(alone, plan.loader, Grading(unjudged), plan.look.slices, "Replaying the champion")


@contextmanager
def replaying(draft: Draft, executor: Executor, live: Released | None) -> Iterator[tuple[Loader, PricedState | None]]:
    """The loader that a gate opens the candidate and the champion with, and the champion at its prices."""
    plan, rival = draft.plan, None
    with suppress(BrokenStateError):  # It can't serve, so the teacher is what the candidate would replace.
        rival = plan.loader.read(plan.workload.state_folder(live.content_hash)) if live else None
    specs = (*draft.files.state.tiers, *(rival.state.tiers_on if rival else ()))
    has_decoder = any(spec.name == DECODER for spec in specs)
    with executor.decoders() if has_decoder else nullcontext(DecoderBackend()) as backend:
        uncached = plan.loader.using(DECODER, backend)
        champion = priced(rival, uncached, plan.pricing, plan.look.slices, plan.speeds) if rival else None
        cached = plan.loader.using(DECODER, replace(backend, cache=plan.workload.replays))
        yield cached.using(ENCODER, encoder_of(plan.workload)), champion


def write_report(
    rounds: Rounds, judged: GateResult, programs: ProgramEvidence | None, chain: ChainReport | None
) -> Report:
    report = rounds.plan.once("report", Report, lambda: build_report(rounds, judged))
    return report.model_copy(update={"programs": programs, "chain": chain})


def register_candidate(
    workload: Workload,
    report: Report,
    tags: Mapping[str, str],
    pages_of: Callable[[Registry, Version], Mapping[str, str]],
) -> int:
    """The cascade, and any library and solo, whatever their verdicts. `pages_of` gives web pages by file name."""
    progress.report("Registering in MLflow", 0)
    path = workload.report_path(digest(report.model_dump(mode="json")))
    report.save(path)
    workload.store.publish(path)
    state, params = workload.state_folder(report.content_hash), workload.settings.for_logging()
    registry = open_registry(workload)
    version = registry.register(
        state, local_modules(workload.root, open_state(state).plugins), report, path.stem, params, tags
    )
    Releases(workload).catch_up()  # The new version gets its restrictions.
    detail = f"version {version}"
    for artifact in COMPANIONS:
        if number := register_artifact(workload, artifact, report, path.stem):
            detail += f", {artifact} version {number}"
    try:
        found = registry.version(str(version))
        for name, page in pages_of(registry, found).items():
            registry.attach(found, name, page)
    except Exception as error:  # The version stands without it.
        detail += f", without its report.html: {brief(error)}"
    progress.report("Registering in MLflow", 1, detail)
    return version


def offer_candidate(workload: Workload, version: int) -> str:
    """Never cached, since it acts on the live record as it stands."""
    outcome = Releases(workload).offer(version)
    if workload.settings.release.mode == "automatic":
        progress.report("Releasing", 1, outcome)
    return outcome
