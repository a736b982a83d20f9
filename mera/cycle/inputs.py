"""What a cycle will work on, fixed at its start. Whatever can be found wrong before training is found here."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property
from importlib.metadata import version
from typing import TYPE_CHECKING, TypeVar

from mera.core import progress
from mera.core.cores import CORES
from mera.core.errors import InputError
from mera.core.slices import Slice
from mera.core.stored import Document, Record
from mera.core.values import Json, counted, digest, file_digest
from mera.core.verdict import Verdict
from mera.cycle.arena import arena_for
from mera.cycle.checkpoint import CycleCheckpoint, discard_unfinished
from mera.cycle.predecessors import with_predecessors
from mera.cycle.trigger import mark_used, new_slices
from mera.gate.alpha_spending import Look, plan_look
from mera.gate.episodes import require_episodes
from mera.gate.replay import Grading
from mera.gate.sample_size import require_named_models, require_splits, shortfall
from mera.lake.dataset import Dataset
from mera.lake.manifest import Manifest, Snapshot
from mera.models.pinning import BaseModelRef, Limits, pin_student
from mera.skills.edits import EDITS_FILE, read_edits
from mera.storage.store import DamagedError
from mera.teacher.budget import Budget, Spend
from mera.tiers.hosted.kind import HostedKind
from mera.tiers.hosted.sources import ReplaySource
from mera.tiers.kinds import pin_kinds
from mera.tiers.protocol import HOSTED
from mera.verify.verifiers import Verifiers
from mera.workload.folder import Workload
from mera.workload.hosted import replay_source, require_hosted_prices
from mera.workload.prices import pricing_for, require_prices, speeds_of
from mera.workload.teachers import teacher_for

if TYPE_CHECKING:
    from mera.models.tokens import ChatTokenizer

R = TypeVar("R", bound=Record)
_UNDECIDING = {"ingest", "lake", "privacy", "teacher", "release", "schedule", "gateway", "ui", "remote", "services"}
"""Sections that shape no stage's result. Any other, a new tier's included, is part of the resume key."""
_DECIDING_TEACHER = {"base_url", "ask_model", "local_model", "max_dollars", "repair_turns", "consistency_slices"}


class _Spent(Document, frozen=True):
    dollars: float = 0


class TooLittleTrafficError(InputError):
    """More traffic would cure it, so a scheduled cycle skips where one run by hand fails."""


@contextmanager
def needing_traffic() -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise TooLittleTrafficError(str(error)) from None


class Plan:
    """The unfinished cycle's plan if all that decides it is unchanged, else a new one. `underway` commits to it.

    A schedule gives `min_new_slices`. Its cycle is skipped unless it could admit a state: each look raises the bar.
    """

    def __init__(self, workload: Workload, min_new_slices: int | None = None) -> None:
        self.workload = workload
        self.teacher = teacher_for(workload)
        if workload.settings.skills.distil and not self.teacher:
            raise InputError(
                "skills.distil needs a teacher that a cycle may ask. Set teacher.base_url and teacher.max_dollars, or "
                "teacher.local_model."
            )
        settings = workload.settings
        self.verifiers = Verifiers.pin(settings.verify, workload.root, self.teacher, rules=settings.safety.rules)
        self.imported = workload.imported.read()
        self.loader = workload.loader().using(HOSTED, HostedKind(lambda _: self.hosted))
        self.exclusions, self.kinds = self.loader.exclusions, pin_kinds(workload.tiers)
        if HOSTED in self.kinds:
            settings.hosted.endpoint(settings.teacher)
            require_hosted_prices(settings)
        self._charged = 0.0
        found = CycleCheckpoint.find(workload)
        kept = found if found and found.key == self._key(found.manifest) else None
        self.resumed = kept is not None
        self.snapshot = workload.lake.at(kept.manifest) if kept else self._new_snapshot(min_new_slices)
        self.data: Dataset = self.verifiers.with_usable_labels(with_predecessors(workload.dataset(self.snapshot)))
        begun = workload.ledger.recall(kept.id, self.data.splits["gate"]) if kept else None
        self.look: Look = begun or self._new_look(is_scheduled=min_new_slices is not None)
        self.cycle = kept or CycleCheckpoint.draft(workload, self._key(self.snapshot.manifest), self.snapshot.manifest)
        self.pricing, self.speeds = pricing_for(workload, self.snapshot), speeds_of(workload)
        require_prices(settings, self.pricing, self.data, self.look)
        self.arena = arena_for(settings, self.teacher, self.pricing, self.pricing.recorded)
        if self.arena:
            require_episodes(settings.episodes, self.look.level.alpha(settings.gate.budget))
        else:  # Episodes name no model either, and an agent that plays them may never call the gateway.
            require_named_models(self.look, workload.unnamed_models)
        self.edits = read_edits(workload.root, self.data.signatures)

    @cached_property
    def train(self) -> list[tuple[Slice, Verdict]]:
        """Each slice with the verdict on its recorded answer."""
        return self.verifiers.verify_recorded(self.data.splits["train"])

    @cached_property
    def calibrate(self) -> list[tuple[Slice, Verdict]]:
        return self.verifiers.verify_recorded(self.data.splits["calibrate"])

    @cached_property
    def grading(self) -> Grading:
        threads = max(CORES, self.workload.settings.teacher.max_calls) if self.verifiers.slow else 1
        return Grading(self.verifiers.grade(self.teacher), threads)

    @cached_property
    def hosted(self) -> ReplaySource:
        """Its cap holds for the whole cycle, however often that is killed and resumed."""
        workload, path = self.workload, self.cycle.folder / "hosted-spend.json"
        cap = workload.settings.hosted.max_dollars
        try:
            spent = (workload.store.load(_Spent, path) or _Spent()).dollars
        except DamagedError:
            spent = cap
        budget = Budget(cap, "hosted.max_dollars", spent, lambda sum: workload.store.save(_Spent(dollars=sum), path))
        return replay_source(workload.settings, workload.local, self.snapshot, budget)

    @property
    def hosted_spend(self) -> Spend | None:
        """Since the cycle last started or resumed."""
        return self.hosted.budget.spend if HOSTED in self.kinds else None

    @cached_property
    def tokenizer(self) -> "ChatTokenizer":
        from mera.models.tokens import ChatTokenizer  # Slow to import, and a plan may fail before it needs one.

        return ChatTokenizer(self.base.folder())

    @cached_property
    def embedder(self) -> tuple[BaseModelRef | None, str]:
        """With a note for the report, where one was wanted and the router has to do without."""
        from mera.routing.embedder import pin_embedder

        settings = self.workload.settings
        try:  # A gateway with a remote student may have no torch to run one.
            return None if settings.remote.url else pin_embedder(settings.routing, self.workload.root), ""
        except InputError as error:
            return None, str(error)

    @property
    def limits(self) -> Limits:
        return self.workload.settings.student.limits(self.tokenizer.context_tokens)

    def once(self, stage: str, kind: type[R], run: Callable[[], R]) -> R:
        """The stage's kept result, or else that of running it. What it costs goes into the break-even."""

        def charged() -> R:
            started, result = time.monotonic(), run()
            self.cycle.charge(time.monotonic() - started, 0)
            self.spent()
            if self.teacher:
                self.teacher.close()  # A local one holds memory that training needs. It opens again when asked.
            return result

        return self.cycle.once(stage, kind, charged)

    def spent(self) -> tuple[float, float]:
        """The finished stages' seconds, and the dollars that providers were paid until now."""
        spends = (self.teacher.spend if self.teacher else None, self.hosted_spend)
        paid = sum(spend.dollars + spend.cached_dollars for spend in spends if spend)
        self.cycle.charge(0, paid - self._charged)
        self._charged = paid
        return self.cycle.spent

    @cached_property
    def base(self) -> BaseModelRef:
        progress.report("Fetching the student", 0, self.workload.settings.student.model)
        return pin_student(self.workload.settings.student, self.workload.root)

    @contextmanager
    def underway(self) -> Iterator[None]:
        """What the stages have done is kept until the block ends well. Hold the cycle's lock."""
        if self.resumed:
            kept = ", ".join(self.cycle.stages) or "none"
            progress.report("Resuming", 1, f"snapshot {self.data.snapshot}; finished stages: {kept}")
        else:
            discard_unfinished(self.workload)
            self.workload.lake.pin(self.snapshot)
            self.cycle.save()
        try:
            self.workload.store.refresh(self.cycle.folder)
            yield
        except (InputError, DamagedError):
            discard_unfinished(self.workload)  # On this snapshot it would only fail again.
            raise
        finally:
            if self.teacher:
                self.teacher.close()
        mark_used(self.workload, self.snapshot)
        discard_unfinished(self.workload)

    def _key(self, manifest: Manifest) -> str:
        left_out: Json = dict.fromkeys(_UNDECIDING, True) | {"gate": {"arm_slices"}}
        settings = self.workload.settings.model_dump(mode="json", exclude=left_out)
        records = [self.verifiers, *self.kinds.values(), self.base if self.workload.trains_a_decoder else None]
        pinned = [record.model_dump(mode="json") for record in records if record]
        teacher = self.teacher and self.teacher.settings.model_dump(mode="json", include=_DECIDING_TEACHER)
        edits = file_digest(path) if (path := self.workload.root / EDITS_FILE).exists() else None
        theirs = [self.imported.model_dump(mode="json"), self.exclusions.model_dump(mode="json")]
        return digest([version("mera-ops"), manifest.id, settings, pinned, teacher, edits, theirs])

    def _new_snapshot(self, min_new_slices: int | None) -> Snapshot:
        snapshot = self.workload.snapshot()
        if min_new_slices and (new := new_slices(self.workload, snapshot)) < min_new_slices:
            raise TooLittleTrafficError(
                f"The teacher has answered {counted(new, 'call')} that no finished cycle had, and "
                f"schedule.min_new_slices is {min_new_slices:,}. Wait for more calls, or lower that setting."
            )
        return snapshot

    def _new_look(self, *, is_scheduled: bool) -> Look:
        look, settings = next_look(self.workload, self.data), self.workload.settings.gate
        with needing_traffic():
            require_splits(self.data, look, settings)
            if (short := shortfall(self.data, look, settings)) and is_scheduled:
                raise InputError(f"{short} `mera cycle` gives a verdict on what there is.")
        return look


def next_look(workload: Workload, data: Dataset) -> Look:
    gate = workload.settings.gate
    return plan_look(data.splits["gate"], workload.ledger.spent(), gate.budget, gate.max_quality_drop)
