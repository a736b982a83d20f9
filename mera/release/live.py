"""The live record: what gateways serve. It is in the store, so neither serving nor a rollback waits on MLflow."""

import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from itertools import takewhile
from pathlib import Path
from typing import Any

from filelock import FileLock

from mera.core.artifacts import Artifact
from mera.core.errors import MeraError
from mera.core.stored import Document, Record
from mera.core.values import Json
from mera.release import history
from mera.release.history import Action, Event
from mera.storage.store import DamagedError, Store, files_in


class Released(Record, frozen=True):
    version: int
    content_hash: str
    report_id: str

    @classmethod
    def by_number(cls, version: int) -> "Released":
        """For a version that must stay rolled back, when a damaged record has lost its state's name."""
        return cls(version=version, content_hash=f"version {version}", report_id="")

    @property
    def is_known(self) -> bool:
        return bool(self.report_id)

    def bars(self, other: "Released") -> bool:
        """By content, so that a state can't return under a new number."""
        return self.content_hash == other.content_hash if self.is_known else self.version == other.version


class Canary(Record, frozen=True):
    released: Released
    share: float
    """Of the tapes outside the holdout. At 0 it is in shadow."""
    started: datetime
    stepped: datetime


class Live(Document, frozen=True):
    revision: int = 0
    champion: Released | None = None
    champion_since: datetime | None = None
    previous: Released | None = None
    canary: Canary | None = None
    rolled_back: tuple[Released, ...] = ()
    former_champions: tuple[int, ...] = ()
    halted: bool = False
    """The kill switch was used, and no person has released anything since."""
    rollback: Event | None = None
    """The latest one, until something is released again."""
    event: Event | None = None
    """What made this revision. It is here so that a crash can't leave a change out of the log."""

    def named(self) -> dict[str, Released | None]:
        """What each alias stands for."""
        canary = self.canary.released if self.canary else None
        return {"champion": self.champion, "canary": canary, "previous": self.previous}

    @property
    def aliases(self) -> dict[str, int | None]:
        return {alias: one.version if one else None for alias, one in self.named().items()}

    @property
    def released(self) -> list[Released]:
        """Those that are served, or that one rollback would serve."""
        return list(filter(None, self.named().values()))

    def was_rolled_back(self, released: Released) -> bool:
        return any(gone.bars(released) for gone in self.rolled_back)

    def after(self, fields: dict[str, Any], event: Event) -> "Live":
        latest = {"rollback": event} if event.action == "rollback" else {}
        return self.model_copy(update={**fields, **latest, "revision": event.revision, "event": event})


@dataclass(frozen=True)
class Change:
    action: Action
    version: int | None
    text: str
    fields: dict[str, Any]


class ConflictError(MeraError):
    """The record is no longer the one that the change was decided on."""


class PendingRollback(Document, frozen=True):
    """One that the store has yet to take. This machine's gateways obey it already."""

    who: str
    reason: str
    time: datetime
    version: int | None = None
    """None is the kill switch."""

    def applied_to(self, live: Live, artifact: Artifact) -> Live:
        from mera.release.changes import rollback  # Which imports this module.

        change = rollback(live, to_teacher=self.version is None, version=self.version, artifact=artifact)
        return _changed(live, change, self.who, self.reason, {}, self.time) if change else live


@dataclass(frozen=True)
class LiveRecord:
    store: Store
    artifact: Artifact = "cascade"

    @classmethod
    def of(cls, store: Store, artifact: Artifact) -> "LiveRecord":
        """From the workload's store. The cascade's is at its top, where release 0.1.0 reads it."""
        return cls(store if artifact == "cascade" else store.within(f"releases/{artifact}"), artifact)

    @property
    def is_used(self) -> bool:
        """Whether a version or a change was ever stored for it."""
        stored = () if self.artifact == "cascade" else self.store.listing(self.store.root)
        return self.artifact == "cascade" or any(one.suffix != ".lock" and one.parent != self._queue for one in stored)

    @property
    def path(self) -> Path:
        return self.store.root / "live.json"

    @property
    def address(self) -> str:
        return self.store.address(self.path)

    @property
    def exists(self) -> bool:
        """Or did, before it was damaged."""
        try:
            return self.stored() is not None
        except DamagedError:
            return True

    @property
    def copy(self) -> "LiveRecord":
        """The one that this machine's gateways read. In a folder, it is the record itself."""
        return LiveRecord(Store(self.store.root), self.artifact)

    def stored(self) -> bytes | None:
        return self.store.read_replicated(self.path, history.path_in(self.store))

    def read(self) -> Live:
        """With this machine's pending rollbacks."""
        pending = self.pending()  # First, since one is removed only once the record has it.
        live = self._parsed(self.stored())
        for rollback in pending.values():
            live = rollback.applied_to(live, self.artifact)
        return live

    def queue(self, rollback: PendingRollback) -> None:
        """It needs no lock, no network and no other file."""
        path = self._queue / f"{time.time_ns()}-{rollback.version or 'all'}.json"
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            rollback.save(path)
        except OSError:  # A full disk may still take an empty file, and its name says enough.
            path.touch(0o600)

    def pending(self) -> dict[Path, PendingRollback]:
        found = {}
        for path in files_in(self._queue):
            with suppress(FileNotFoundError):
                written, version = path.stat().st_mtime, path.stem.partition("-")[2]
                try:
                    found[path] = PendingRollback.parse(path.read_bytes(), str(path))
                except MeraError:
                    found[path] = PendingRollback(
                        who="someone",
                        reason="The reason could not be stored.",
                        time=datetime.fromtimestamp(written, UTC),
                        version=int(version) if version.isdecimal() else None,
                    )
        return found

    def swap(self, seen: Live, change: Change, who: str, reason: str, evidence: Json | None = None) -> Live:
        """Compare and swap."""

        def if_unchanged(live: Live) -> Change:
            if live.revision != seen.revision:
                what = live.event.text if live.event else "It was reset."
                raise ConflictError(f"What is live changed meanwhile. {what} Look at `mera status`.")
            return change

        return self.update(if_unchanged, who, reason, evidence)

    def update(
        self, decide: Callable[[Live], Change | None], who: str, reason: str, evidence: Json | None = None
    ) -> Live:
        """Pending rollbacks go first. `decide` runs again if another machine changes the record meanwhile."""
        with FileLock(self.store.root / "live.lock"):
            while True:
                seen, live = self._settled(None)
                if (change := decide(live)) is None:
                    return live
                try:
                    history.add(self.store, live.event)
                except (OSError, DamagedError):
                    if change.action != "rollback":  # A line of history is the lesser loss.
                        raise
                live = _changed(live, change, who, reason, evidence or {}, datetime.now(UTC))
                if self.store.swap(self.path, seen, live.encoded()):
                    self._follow(live, [live.event])
                    return live

    def settle(self, salvaged: Live | None = None) -> Live:
        """Store the pending rollbacks. If the record is damaged, `salvaged` takes its place."""
        with FileLock(self.store.root / "live.lock"):
            return self._settled(salvaged)[1]

    def history(self) -> list[Event]:
        latest, events = self.read().event, history.read(self.store)
        return [*events, latest] if latest and latest not in events else events

    def changed_in_mlflow(self) -> list[Event]:
        """The latest changes, as far back as each followed one that a person made in MLflow."""
        return [*takewhile(lambda event: event.who == history.IN_MLFLOW, reversed(self.history()))][::-1]

    @property
    def _queue(self) -> Path:
        return self.store.root / "pending-rollbacks"

    def _parsed(self, data: bytes | None) -> Live:
        return Live() if data is None else self.store.parse(Live, data, self.path)

    def _settled(self, salvaged: Live | None) -> tuple[bytes | None, Live]:
        while True:
            pending = self.pending()
            try:
                steps = [self._parsed(seen := self.stored())]
            except DamagedError:
                if salvaged is None:
                    raise
                self.store.set_aside(self.path)
                seen = None
            if seen is None and salvaged:
                steps = [salvaged]
            for rollback in pending.values():
                steps.append(rollback.applied_to(steps[-1], self.artifact))
            if steps[0] is salvaged or steps[-1] != steps[0]:
                if not self.store.swap(self.path, seen, seen := steps[-1].encoded()):
                    continue
                self._follow(steps[-1], [step.event for step in steps])
            if pending and seen and self.store.is_remote:  # Or gateways here would go back to the old copy.
                self._renew_copy(seen)
            for path in pending:
                path.unlink(missing_ok=True)
            return seen, steps[-1]

    def _renew_copy(self, data: bytes) -> None:
        here = self.copy.store
        while not here.swap(self.path, here.read(self.path), data):
            continue

    def _follow(self, live: Live, events: list[Event | None]) -> None:
        """The change stands if these fail. The next one writes them."""
        with suppress(OSError):
            self.store.save(live, self.store.replica(self.path))
        with suppress(OSError, DamagedError):
            for event in events:
                history.add(self.store, event)


def _changed(live: Live, change: Change, who: str, reason: str, evidence: Json, when: datetime) -> Live:
    event = Event(
        revision=live.revision + 1,
        time=when,
        who=who,
        action=change.action,
        version=change.version,
        text=change.text,
        reason=reason,
        evidence=evidence,
    )
    return live.after(change.fields, event)
