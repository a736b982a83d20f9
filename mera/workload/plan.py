"""What a cycle will work on, fixed at its start. Whatever can be found wrong before training is found here."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from importlib.metadata import version

from mera.core import progress
from mera.core.errors import InputError
from mera.core.values import digest
from mera.gate.evidence import require_evidence
from mera.gate.looks import Look, plan_look
from mera.models.student import BaseModelRef, pin_student
from mera.traces.dataset import Dataset
from mera.traces.lake import Manifest, Snapshot
from mera.verify.verifiers import Verifiers
from mera.workload.arrivals import mark_used, new_slices
from mera.workload.folder import Workload
from mera.workload.unfinished import Unfinished, discard_unfinished

_DECIDING = {"workload", "student", "skills", "train", "routing", "verify", "gate", "prices"}


class TooLittleTrafficError(InputError):
    """More traffic would cure it, so a scheduled cycle skips where one run by hand fails."""


@contextmanager
def needing_traffic() -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise TooLittleTrafficError(str(error)) from None


# Not a dataclass: Prefect would walk every slice in it, looking for futures, at each task.
class Plan:
    """The unfinished cycle's plan if all that decides it is unchanged, else a new one. `underway` commits to it."""

    def __init__(self, workload: Workload, min_new_slices: int = 0) -> None:
        self.workload = workload
        self.verifiers = Verifiers.pin(workload.settings.verify)
        found = Unfinished.find(workload)
        kept = found if found and found.key == self._key(found.manifest) else None
        self.resumed = kept is not None
        self.snapshot = Snapshot(workload.lake.root, kept.manifest) if kept else self._new_snapshot(min_new_slices)
        self.data: Dataset = workload.dataset(self.snapshot)
        begun = workload.ledger.recall(kept.id, self.data.splits["gate"]) if kept else None
        self.look: Look = begun or self._new_look()
        self.cycle = kept or Unfinished.draft(workload, self._key(self.snapshot.manifest), self.snapshot.manifest)
        self.train = self.verifiers.verify_recorded(self.data.splits["train"])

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
            yield
        except InputError:
            discard_unfinished(self.workload)  # On this snapshot it would only fail again.
            raise
        mark_used(self.workload, self.snapshot)
        discard_unfinished(self.workload)

    def _key(self, manifest: Manifest) -> str:
        settings = self.workload.settings.model_dump(mode="json", include=_DECIDING)
        pinned = [record.model_dump(mode="json") for record in (self.base, self.verifiers)]
        return digest([version("mera-ops"), manifest.id, settings, pinned])

    def _new_snapshot(self, min_new_slices: int) -> Snapshot:
        snapshot = self.workload.snapshot()
        if min_new_slices and (new := new_slices(self.workload, snapshot)) < min_new_slices:
            raise TooLittleTrafficError(
                f"The teacher has answered {new:,} slices that no finished cycle had, and schedule.min_new_slices "
                f"is {min_new_slices:,}."
            )
        return snapshot

    def _new_look(self) -> Look:
        earlier, settings = self.workload.ledger.counts(), self.workload.settings.gate
        with needing_traffic():
            require_evidence(self.data, earlier, settings)
        return plan_look(self.data.splits["gate"], earlier, settings.budget)
