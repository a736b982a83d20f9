"""Start `mera cycle` as a process that outlives this one, on the terms that a person agreed to."""

import subprocess
import sys
import threading
from importlib.util import find_spec
from urllib.parse import urlsplit

from mera.core.errors import InputError
from mera.core.stored import Record
from mera.core.values import digest, dumps
from mera.cycle.recording import HANDED_OVER
from mera.lake.journal import segments
from mera.release.patience import patient_environment
from mera.storage.store import BusyError
from mera.tiers.protocol import HOSTED
from mera.workload import runs
from mera.workload.folder import Workload
from mera.workload.runs import Run

_NEEDED = ("prefect", "ray", "sklearn", "torch")


class Payee(Record, frozen=True):
    models: tuple[str, ...]
    """For the teacher, none means each call's own."""
    host: str
    max_dollars: float


class Terms(Record, frozen=True):
    """What a cycle may do beyond this machine."""

    hosted: Payee | None
    teacher: Payee | None
    releases_itself: bool

    @classmethod
    def of(cls, workload: Workload) -> "Terms":
        def payee(models: tuple[str, ...], url: str | None, cap: float) -> Payee:
            return Payee(models=models, host=urlsplit(url or "").netloc.rpartition("@")[2], max_dollars=cap)

        hosted, teacher = workload.settings.hosted, workload.settings.teacher
        asked, is_paid = (teacher.ask_model,) if teacher.ask_model else (), teacher.enabled and not teacher.local_model
        tried = payee(hosted.models, hosted.base_url or teacher.base_url, hosted.max_dollars)
        return cls(
            hosted=tried if hosted.models and HOSTED in workload.settings.cascade.tiers else None,
            teacher=payee(asked, teacher.base_url, teacher.max_dollars) if is_paid else None,
            releases_itself=workload.settings.release.mode == "automatic",
        )

    @property
    def max_dollars(self) -> float:
        return sum(payee.max_dollars for payee in (self.hosted, self.teacher) if payee)

    @property
    def fingerprint(self) -> str:
        return digest(self.model_dump(mode="json"))[:16]


def missing_packages() -> list[str]:
    return [name for name in _NEEDED if not find_spec(name)]


def has_calls(workload: Workload) -> bool:
    return bool(workload.lake.head().paths("calls")) or any(True for _ in segments(workload.journal))


def require_startable(workload: Workload, *, quick: bool) -> None:
    """Whatever can be known at once to make a cycle fail."""
    if not workload.is_sound:
        raise InputError("No cycle can start until the settings can be read. Correct mera.toml.")
    if missing := missing_packages():
        raise InputError(f"A cycle needs {', '.join(missing)}, which this machine lacks. Install mera-ops[all].")
    if not has_calls(workload):
        raise InputError("There are no calls to learn from yet. Run `mera ingest PATH` first.")
    if HOSTED in workload.for_cycle(quick=quick).tiers:
        workload.settings.hosted.endpoint(workload.settings.teacher)


def start(workload: Workload, who: str, agreed: str, *, quick: bool) -> Run:
    """`agreed` is the fingerprint of the terms that were shown. Raises `BusyError` if a cycle is running anywhere."""
    require_startable(workload, quick=quick)
    if agreed != Terms.of(workload).fingerprint:
        raise InputError("What this cycle may spend or release has changed, so it was not started. Read it again.")
    # The process inherits the claim, so there is no moment before it has loaded at which another could start.
    with runs.claim(workload) as claimed:
        with workload.lock("cycle", wait=False):
            runs.put_name(claimed, run := Run.new(who, quick=quick))
            if runs.running(workload):  # It has just been started on another machine, and has yet to take the lock.
                raise BusyError("Another cycle is running on another machine. Wait for it to end.")
            runs.save(workload.store, run)
        with workload.log.open("ab") as log:
            process = subprocess.Popen(
                [sys.executable, "-P", "-m", "mera", "-C", workload.root, "cycle", *(["--quick"] if quick else [])],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=log,
                env=patient_environment() | _pinned(workload) | {HANDED_OVER: f"{claimed} {run.model_dump_json()}"},
                pass_fds=[claimed],
                start_new_session=True,
            )
    threading.Thread(target=process.wait, daemon=True).start()  # Or it would stay as a zombie.
    return run


def _pinned(workload: Workload) -> dict[str, str]:
    """The process reads the settings again, and an edit in the meantime must not widen what was agreed."""
    settings = workload.settings
    return {
        "MERA_HOSTED__MODELS": dumps(list(settings.hosted.models)),
        "MERA_HOSTED__MAX_DOLLARS": repr(settings.hosted.max_dollars),
        "MERA_TEACHER__MAX_DOLLARS": repr(settings.teacher.max_dollars),
        "MERA_RELEASE__MODE": settings.release.mode,
    }
