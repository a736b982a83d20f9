"""The decoder's rounds in one run: what each carries to the next, when they stop, and which one is kept."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from mera.core import progress
from mera.core.stored import Record
from mera.cycle.draft import Draft
from mera.cycle.leftovers import Leftovers
from mera.gate.calibration import Calibration
from mera.gate.cycles import (
    CycleFacts,
    TrainingFacts,
    TrialFacts,
    accuracy_of,
    cost_within,
    forgotten_share,
    has_gained,
    merit,
)
from mera.gate.pricing import Pricing
from mera.runtime.state import StateFiles
from mera.skills.book import SkillBook
from mera.skills.revising import SkillChange
from mera.tiers.decoder.train.settings import GrpoResult
from mera.tiers.protocol import DECODER, TierSpec

R = TypeVar("R", bound=Record)


class TrainedAdapter(Record, frozen=True):
    spec: TierSpec
    served: SkillBook
    adapter: str
    """Its folder's name, in the unfinished cycle's."""
    book: SkillBook
    """With the signatures that only warmed up the adapter, which the state lacks."""
    skill_changes: tuple[SkillChange, ...]
    facts: TrainingFacts
    knew: dict[str, bool]
    grpo: GrpoResult | None = None


@dataclass(frozen=True)
class Candidate:
    trained: TrainedAdapter
    calibration: Calibration
    facts: CycleFacts


class Rounds:
    def __init__(self, draft: Draft, leftovers: Leftovers | None) -> None:
        self.draft, self.plan, self.settings = draft, draft.plan, draft.plan.workload.settings
        self.taught, self.mined, self.train = draft.taught, draft.mined, draft.train
        self.lessons = leftovers.among(self.train, self.settings.skills.min_examples) if leftovers else []
        """The calls that the decoder is trained on."""
        self.trials: tuple[TrialFacts, ...] = ()
        self.number = 0
        self.last: Candidate | None = None
        """The better candidate of the cycle before this one."""
        self._candidates: list[Candidate] = []

    @property
    def facts(self) -> list[CycleFacts]:
        return [candidate.facts for candidate in self._candidates]

    @property
    def best(self) -> Candidate | None:
        return max(self._candidates, key=lambda one: (bool(one.calibration.outcomes), merit(one.facts)), default=None)

    @property
    def pricing(self) -> Pricing:
        """At the first speed that was measured, so that timing noise can't choose between the run's candidates."""
        speeds = (one.calibration.speed for one in self._candidates)
        return self.plan.pricing.of((), {DECODER: next(filter(None, speeds), None)})

    @property
    def start(self) -> Path | None:
        return self.folder(self.last.trained.adapter) if self.last else None

    @property
    def knew(self) -> dict[str, bool]:
        return self.last.trained.knew if self.last else {}

    @property
    def is_sound(self) -> bool:
        """Whether the latest adapter could be loaded, and so can be trained further."""
        return not self._candidates or bool(self._candidates[-1].calibration.outcomes)

    def next_cycle(self) -> bool:
        settings = self.settings.cycles
        if self.number >= settings.count or not self.is_sound:
            return False
        if self.number:
            if not has_gained(self.facts, settings.min_gain):
                progress.report("Stopping", 1, f"Cycle {self.number} gained nothing on the calibrate split.")
                return False
            latest = (candidate for candidate in self._candidates if candidate.facts.cycle == self.number)
            self.last = max(latest, key=lambda candidate: merit(candidate.facts))
        self.number += 1
        return True

    def add(self, trained: TrainedAdapter, calibration: Calibration) -> None:
        before, outcomes = self._candidates[-1] if trained.grpo else self.last, calibration.outcomes
        prices = self.plan.pricing.of((), {DECODER: calibration.speed})
        facts = CycleFacts(
            cycle=self.number,
            after="grpo" if trained.grpo else "sft",
            accuracy=accuracy_of(outcomes),
            cost=cost_within(outcomes, self.settings.gate.max_quality_drop, prices),
            forgotten=forgotten_share(before.calibration.outcomes, outcomes) if before else None,
            training=trained.facts,
            grpo=trained.grpo,
            skill_changes=() if trained.grpo else trained.skill_changes,
            routers=calibration.routing.comparison,
        )
        self._candidates.append(Candidate(trained, calibration, facts))
        if best := self.best:
            self.draft.add(best.trained.spec, self.folder(best.trained.adapter), best.calibration, best.trained.served)
        if self.settings.cycles.count > 1 or self.settings.grpo.max_minutes:
            figures = f"{facts.accuracy:.1%} right and cost {facts.cost:.3f} on the calibrate split"
            progress.report(f"Cycle {self.number}, after {facts.after.upper()}", 1, figures)

    def named(self, name: str) -> str:
        """For this cycle's own stage or file."""
        return name if self.number == 1 else f"{name} {self.number}"

    def once(self, stage: str, kind: type[R], run: Callable[[], R]) -> R:
        return self.plan.once(self.named(stage), kind, run)

    def folder(self, adapter: str) -> Path:
        return self.plan.cycle.folder / adapter

    def state_with(self, trained: TrainedAdapter) -> StateFiles:
        return self.draft.with_tier(trained.spec, self.folder(trained.adapter), trained.served)
