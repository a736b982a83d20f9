"""What a tier is: how a cycle fits one, how a state stores it, and what the cascade asks of it."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

from pydantic import Field

from mera.core.chat import Reply, Request
from mera.core.curves import Curve
from mera.core.errors import BrokenStateError
from mera.core.machines import Machine
from mera.core.slices import Slice, Usage
from mera.core.stored import Record
from mera.core.values import Json, file_digest
from mera.core.verdict import Verdict
from mera.models.pinning import BaseModelRef
from mera.routing.router import Router
from mera.signatures.matching import Match
from mera.skills.book import SkillBook
from mera.verify.agreement import Agreement
from mera.verify.plugins import Plugin

EXPERIENCES, ENCODER, DECODER, HOSTED = "experiences", "encoder", "decoder", "hosted"
FAILED, TIMED_OUT = "student failed", "student timed out"
UNASKED = "could not be asked"
"""In a replay, where serving would have got an answer. Nobody knows how good, so the call counts as lost."""
TIER_NAME = r"^[a-z][a-z0-9_]{0,31}$"
"""It goes into a folder's name, a header and a metric's label."""


class TierSpec(Record, frozen=True):
    """A fitted tier, as a state stores it. Its kind sets the first four fields, and the cycle sets the rest."""

    name: str = Field(pattern=TIER_NAME)
    options: Json = {}  # noqa: RUF012
    """Whatever else its kind needs to open it."""
    base: BaseModelRef | None = None
    """The pretrained model that it needs beside its own files."""
    backend: str = ""
    """The device and precision that the gate judged."""
    files: dict[str, str] = {}  # noqa: RUF012
    """The SHA-256 of each, by its path in the tier's folder."""
    plugin: Plugin | None = None
    """Its kind, unless that is built in."""
    router: Router = Router()
    limits_novelty: bool = True
    """False where the tier itself accounts for all of the user's words."""

    @property
    def is_student(self) -> bool:
        """Experiences run no model, so they have no price, router or threshold, and their text is the teacher's own."""
        return self.name != EXPERIENCES

    @property
    def folder(self) -> Path:
        """Within its state's."""
        return Path("adapter") if self.name == DECODER else Path("tiers", self.name)

    def verify(self, folder: Path) -> None:
        for name, expected in self.files.items():
            if not (folder / name).is_file() or file_digest(folder / name) != expected:
                raise BrokenStateError(f"The {self.name} tier is corrupted: {name} is not the file that it wrote.")


@dataclass(frozen=True)
class Proposal:
    reply: Reply
    confidence: float = 0.0
    """Higher is surer. Only its order matters, since calibration sets the threshold."""
    usage: Usage | None = None
    """The tokens that it read and wrote, with one for the answer's end. Left out, they are estimated."""
    experience: str | None = None
    """The id of the one that gave the reply."""


@dataclass(frozen=True)
class Declined:
    reason: str
    """Up to any colon it is a metric's label, so that part must be one of a few."""
    usage: Usage | None = None
    """Where a model ran all the same."""


class Tier(ABC):
    """Any event loop may call it, many times at once. Work that blocks belongs on a thread."""

    backend: str = ""
    """Where it runs. If that is not what the gate judged, a gateway replays the gate's calls before it serves."""

    @abstractmethod
    async def propose(self, request: Request, match: Match) -> Proposal | Declined:
        """It applies no check and no threshold."""

    async def close(self) -> None:  # noqa: B027
        """Free whatever it holds."""


class ListPrices(Protocol):
    def teacher_if_known(self, usage: Usage, model: str | None = None) -> float | None:
        """The dollars for a call to a hosted model."""


class TierBackend(ABC):
    """Opens fitted tiers of one kind, and says what they cost."""

    copies: int = 1
    """How many machines share a tier's calls."""
    is_local: bool = True
    """Whether its seconds are ours to pay for, so that it is timed."""

    @abstractmethod
    async def open(self, spec: TierSpec, folder: Path, book: SkillBook) -> Tier:
        """The files in `folder` have been verified."""

    def cost(self, spec: TierSpec, usage: Usage, prices: ListPrices) -> float | None:
        """An attempt's dollars. None prices it as a local student, by its measured seconds."""
        return None

    def machine(self, spec: TierSpec) -> Machine:
        return Machine.here(spec.backend)


@dataclass(frozen=True)
class TrainingData:
    """All that a tier may learn from. No call of the gate's or the report's is in it."""

    book: SkillBook
    """It has the signatures that may be served."""
    train: Sequence[tuple[Slice, Verdict]]
    """Each with the verdict on its answer. Only one that passed is a target."""
    calibrate: Sequence[tuple[Slice, Verdict]] = ()
    """For choosing between methods. A kind that learns from these too must return `CrossFitted`."""
    margin: float = 0.02
    agreement: Agreement = field(default_factory=Agreement)
    """It knows which fields grading passes over."""


@dataclass(frozen=True)
class CrossFitted:
    """A tier, with answers that stand for its own wherever it has learned a call of the calibrate split."""

    spec: TierSpec
    held_out: Mapping[str, Proposal | Declined]
    """By call id, from a model that was fitted without that call's tape."""
    notes: Sequence[str] = ()
    """For the report."""
    curves: Mapping[str, Curve] = field(default_factory=dict)
    """Of its training, by name, for MLflow."""


class TierKind(TierBackend):
    name: str

    @abstractmethod
    def fit(self, data: TrainingData, folder: Path) -> TierSpec | CrossFitted | Declined:
        """Whatever it writes into `folder` becomes part of the state."""
