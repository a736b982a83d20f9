"""What a model that is loaded from MLflow must heed. It has no workload, so this travels beside its state."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from mera.core.stored import Document
from mera.core.values import digest
from mera.release.live import Live
from mera.runtime.exclusions import Exclusions
from mera.runtime.scope import Scope

if TYPE_CHECKING:
    from mera.release.registry import Registry

RESTRICTIONS_FILE = "model/restrictions.json"
"""Among a version's artifacts. A tag could not hold a hundred rules, and a downloaded model has no tags."""
MARK = "restrictions"
"""The registered model's tag, with a digest of those that every version has."""


class Restrictions(Document, frozen=True):
    run_id: str | None = None
    """Where a loaded model looks for newer ones."""
    exclusions: Exclusions = Exclusions()
    rolled_back: bool = False
    scopes: dict[str, Scope] | None = None
    """For a state that may answer and has none of its own."""


class Publisher:
    """Copies a workload's restrictions to every version of its registered model."""

    def __init__(self, registry: "Registry", exclusions: Exclusions, live: Live) -> None:
        self._registry, self._exclusions, self._live = registry, exclusions, live
        latest = registry.latest()
        states = [[one.content_hash for one in some] for some in (live.released, live.rolled_back)]
        self._mark = latest and digest([exclusions.model_dump(mode="json"), states, latest.number])

    @property
    def is_current(self) -> bool:
        return self._mark is None or self._registry.model_tag(MARK) == self._mark

    def publish(self, missing_scopes: Callable[[str], dict[str, Scope] | None]) -> None:
        """`missing_scopes` takes a state's content hash. Those in service come first, in case another fails."""
        released = {one.content_hash for one in self._live.released}
        for version in sorted(self._registry.versions(), key=lambda version: version.content_hash not in released):
            rolled_back = self._live.was_rolled_back(version.released)
            may_answer = version.content_hash in released or (version.may_serve and not rolled_back)
            restrictions = Restrictions(
                run_id=version.run_id,
                exclusions=self._exclusions,
                rolled_back=rolled_back,
                scopes=missing_scopes(version.content_hash) if may_answer else None,
            )
            self._registry.attach(version, RESTRICTIONS_FILE, restrictions.encoded().decode())
        self._registry.tag_model(MARK, str(self._mark))


def bar_unregistered(registry: "Registry", live: Live) -> None:
    """A loaded model reads its run's restrictions, even after its version was deleted or its model renamed."""
    for released in live.rolled_back:
        if released.is_known and not registry.has(released):
            for run_id in registry.runs_of(released):
                barred = Restrictions(run_id=run_id, rolled_back=True)
                registry.attach_to_run(run_id, RESTRICTIONS_FILE, barred.encoded().decode())
