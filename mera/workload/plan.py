"""What a cycle will work on, fixed at its start. Whatever can be found wrong before training is found here."""

from mera.core import progress
from mera.gate.evidence import require_evidence
from mera.gate.looks import Look, plan_look
from mera.models.student import BaseModelRef, pin_student
from mera.traces.dataset import Dataset
from mera.verify.verifiers import Verifiers
from mera.workload.folder import Workload


# Not a dataclass: Prefect would walk every slice in it, looking for futures, at each task.
class Plan:
    def __init__(self, workload: Workload) -> None:
        settings = workload.settings
        self.workload = workload
        self.verifiers = Verifiers.pin(settings.verify)
        self.snapshot = workload.snapshot()
        self.data: Dataset = workload.dataset(self.snapshot)
        earlier = workload.ledger.counts()
        require_evidence(self.data, earlier, settings.gate)
        self.look: Look = plan_look(self.data.splits["gate"], earlier, settings.gate.budget)
        progress.report("Fetching the student", 0, settings.student.model)
        self.base: BaseModelRef = pin_student(settings.student, workload.root)
        self.train = self.verifiers.verify_recorded(self.data.splits["train"])
