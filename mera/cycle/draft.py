"""The state that a cycle builds: its SkillBook and scope first, and then one tier after another."""

import shutil
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from mera.core.curves import Curve, thinned
from mera.core.errors import InputError, MeraError, brief
from mera.core.slices import Slice
from mera.core.stored import Record
from mera.core.values import file_digest
from mera.core.verdict import Verdict
from mera.cycle.encoder import fit_encoder
from mera.cycle.executor import Executor
from mera.cycle.hosted import fit_hosted, unjudgeable
from mera.cycle.inputs import Plan, needing_traffic
from mera.gate.calibration import Calibration, calibrate
from mera.gate.pricing import Pricing
from mera.gate.sample_size import judged_skills
from mera.runtime.scope import fit_scopes
from mera.runtime.state import State, StateFiles
from mera.skills.book import SkillBook
from mera.skills.mining import draft_skills
from mera.storage.store import files_in
from mera.teacher.replay import TeacherAnswers
from mera.tiers.experiences.mining import MinedExperiences
from mera.tiers.kinds import backend_of
from mera.tiers.protocol import DECODER, ENCODER, HOSTED, CrossFitted, Declined, TierKind, TierSpec, TrainingData


class Draft:
    def __init__(self, plan: Plan, taught: TeacherAnswers, mined: MinedExperiences) -> None:
        self.plan, self.taught, self.mined = plan, taught, mined
        self.train = taught.applied_to(plan.train)
        self.files = StateFiles(plan.once("draft", State, self._bare_state), {})
        self.calibrations: dict[str, Calibration] = {}
        """By student."""
        self.left_out: dict[str, str] = {}
        """By tier, why the state lacks it."""
        self.notes: list[str] = []
        self.curves: dict[str, Curve] = {}

    @property
    def pricing(self) -> Pricing:
        return self.plan.pricing.of(self.files.state.tiers, {name: c.speed for name, c in self.calibrations.items()})

    def with_tier(self, spec: TierSpec, folder: Path, book: SkillBook | None = None) -> StateFiles:
        """What the state would be. The decoder brings a SkillBook of its own, which differs only in its text."""
        state, order = self.files.state.with_tier(spec), list(self.plan.kinds)
        tiers = tuple(sorted(state.tiers, key=lambda one: order.index(one.name)))
        state = state.model_copy(update={"tiers": tiers, "skillbook": book or state.skillbook})
        return StateFiles(state, {**self.files.folders, spec.name: folder})

    def add(self, spec: TierSpec, folder: Path, calibration: Calibration, book: SkillBook | None = None) -> None:
        self.files = self.with_tier(spec.model_copy(update={"router": calibration.routing.router}), folder, book)
        if spec.is_student:
            self.calibrations[spec.name] = calibration

    def _bare_state(self) -> State:
        plan, splits = self.plan, self.plan.data.splits
        drafts = draft_skills(self.train, plan.data, plan.workload.settings.skills, lambda text: 0)
        skills = {id: self.mined.added_to(draft.skill) for id, draft in drafts.items()}
        with needing_traffic():
            if not skills:
                raise InputError(_why_nothing_is_learned(self.train))
            book = judged_skills(SkillBook(skills=skills, redacted=plan.data.redacted), plan.look)
        only, unnamed = plan.exclusions.models, plan.workload.unnamed_models
        scopes = fit_scopes(book, splits["train"], splits["calibrate"], plan.look.slices, only, unnamed)
        return State(skillbook=book, scopes=scopes, verifiers=plan.verifiers)


class _Fitted(Record, frozen=True):
    spec: TierSpec | None = None
    calibration: Calibration = Calibration()
    reason: str = ""
    notes: tuple[str, ...] = ()
    curves: dict[str, Curve] = {}  # noqa: RUF012


def _why_nothing_is_learned(train: Sequence[tuple[Slice, Verdict]]) -> str:
    causes = {
        "pass": "too few answers for its signature",
        "fail": "recorded answer failed: ",
        "unjudged": "can't be graded: ",
    }
    counts = Counter(causes[verdict.outcome] + verdict.reason * (verdict.outcome != "pass") for _, verdict in train)
    reasons = "; ".join(f"{count:,} {reason}" for reason, count in counts.most_common(3))
    return (
        f"No call in the train split gives an answer to learn: {reasons}. Ingest more calls that end in a tool call, "
        "JSON or a label, or add a grade (docs/how-to/check-and-grade.md)."
    )


def draft_state(plan: Plan, taught: TeacherAnswers, mined: MinedExperiences) -> Draft:
    return Draft(plan, taught, mined)


def tiers_to_fit(plan: Plan) -> list[str]:
    """The decoder has rounds of its own."""
    return [name for name in plan.kinds if name != DECODER]


def fit_tier(draft: Draft, name: str, executor: Executor) -> None:
    folder = draft.plan.cycle.folder / "tiers" / name
    fitted = draft.plan.once(f"{name} tier", _Fitted, lambda: _fit(draft, name, folder, executor))
    draft.notes += fitted.notes
    draft.curves |= {f"{name}.{key}": curve for key, curve in fitted.curves.items()}
    if fitted.spec:
        draft.add(fitted.spec, folder, fitted.calibration)
    else:
        draft.left_out[name] = fitted.reason


def _learn(draft: Draft, name: str, folder: Path, executor: Executor) -> TierSpec | CrossFitted | Declined:
    plan, plugin, book = draft.plan, draft.plan.kinds[name], draft.files.state.skillbook
    if name == HOSTED:
        return fit_hosted(plan, book)
    train, held_out = ([p for p in pairs if p[0].signature in book.skills] for pairs in (draft.train, plan.calibrate))
    data = TrainingData(book, train, held_out, plan.workload.settings.gate.max_quality_drop, plan.verifiers.agreement)
    if name == ENCODER:
        return fit_encoder(plan.workload, executor, data, folder)
    kind = backend_of(TierSpec(name=name, plugin=plugin))
    assert isinstance(kind, TierKind)
    try:
        return kind.fit(data, folder)
    except Exception as error:
        if isinstance(error, MeraError) or not plugin:
            raise
        raise MeraError(f"{plugin.name} failed in `fit`: {type(error).__name__}: {brief(error)}.") from error


def _fit(draft: Draft, name: str, folder: Path, executor: Executor) -> _Fitted:
    plan, plugin, gate = draft.plan, draft.plan.kinds[name], draft.plan.workload.settings.gate
    shutil.rmtree(folder, ignore_errors=True)  # What an interrupted fit left.
    folder.mkdir(0o700, parents=True)
    fitted = _learn(draft, name, folder, executor)
    if isinstance(fitted, Declined):
        return _Fitted(reason=fitted.reason)
    fitted = fitted if isinstance(fitted, CrossFitted) else CrossFitted(fitted, {})
    files = {path.relative_to(folder).as_posix(): file_digest(path) for path in sorted(files_in(folder))}
    spec = fitted.spec.model_copy(update={"name": name, "files": files, "plugin": plugin})
    plan.workload.store.publish(folder)
    if not spec.is_student:
        return _Fitted(spec=spec)
    candidate, slices = draft.with_tier(spec, folder), plan.data.splits["calibrate"]
    calibration = calibrate(
        candidate, name, plan.loader, slices, gate, plan.pricing, plan.grading, None, plan.speeds, fitted.held_out
    )
    routed = draft.with_tier(spec.model_copy(update={"router": calibration.routing.router}), folder)
    if name == HOSTED and (reason := unjudgeable(plan, routed, calibration)):
        return _Fitted(reason=reason, notes=tuple(fitted.notes))
    curves = {key: thinned(curve) for key, curve in fitted.curves.items()}
    return _Fitted(spec=spec, calibration=calibration, notes=tuple(fitted.notes), curves=curves)
