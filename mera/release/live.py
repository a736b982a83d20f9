"""The live record: what gateways serve. It is in the store, so neither serving nor a rollback waits on MLflow."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from filelock import FileLock

from mera.core.errors import MeraError
from mera.core.stored import Document, Record
from mera.core.values import Json
from mera.release import history
from mera.release.history import Action, Event
from mera.storage.store import DamagedError, Store


class Released(Record, frozen=True):
    version: int
    content_hash: str
    report_id: str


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

    @property
    def aliases(self) -> dict[str, int | None]:
        named = {"champion": self.champion, "canary": self.canary and self.canary.released, "previous": self.previous}
        return {
            alias: released.version if isinstance(released, Released) else None for alias, released in named.items()
        }

    @property
    def released(self) -> list[Released]:
        """Those that are served, or that one rollback would serve."""
        return [one for one in (self.champion, self.canary.released if self.canary else None, self.previous) if one]

    def was_rolled_back(self, released: Released) -> bool:
        """By content, so that a state can't return under a new number."""
        return any(gone.content_hash == released.content_hash for gone in self.rolled_back)


@dataclass(frozen=True)
class Change:
    action: Action
    version: int | None
    text: str
    fields: dict[str, Any]


class ConflictError(MeraError):
    """The record is no longer the one that the change was decided on."""


@dataclass(frozen=True)
class LiveRecord:
    store: Store

    @property
    def path(self) -> Path:
        return self.store.root / "live.json"

    @property
    def exists(self) -> bool:
        return self.store.read(self.path) is not None

    def read(self) -> Live:
        return self.store.load(Live, self.path) or Live()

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
        """`decide` runs again if another machine changes the record meanwhile."""
        with FileLock(self.store.root / "live.lock"):
            while True:
                seen = self.store.read(self.path)
                live = Live() if seen is None else Live.parse(seen, self.store.address(self.path))
                if (change := decide(live)) is None:
                    return live
                try:
                    history.add(self.store, live.event)
                except (OSError, DamagedError):
                    if change.action != "rollback":  # A line of history is the lesser loss.
                        raise
                live = _changed(live, change, who, reason, evidence or {})
                if self.store.swap(self.path, seen, live.encoded()):
                    with suppress(OSError, DamagedError):  # The change stands. The next one logs it.
                        history.add(self.store, live.event)
                    return live

    def history(self) -> list[Event]:
        latest, events = self.read().event, history.read(self.store)
        return [*events, latest] if latest and latest not in events else events


def _changed(live: Live, change: Change, who: str, reason: str, evidence: Json) -> Live:
    event = Event(
        revision=live.revision + 1,
        time=datetime.now(UTC),
        who=who,
        action=change.action,
        version=change.version,
        text=change.text,
        reason=reason,
        evidence=evidence,
    )
    latest = {"rollback": event} if change.action == "rollback" else {}
    return live.model_copy(update={**change.fields, **latest, "revision": event.revision, "event": event})
