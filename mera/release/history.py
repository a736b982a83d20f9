"""The log of every change to what is served. It is only ever appended to."""

import getpass
import os
import socket
from collections.abc import Iterable
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from typing import Literal

from pydantic import ValidationError

from mera.core.stored import Document
from mera.core.values import Json
from mera.storage.store import DamagedError, Store

Action = Literal["promote", "canary", "step", "rollback", "withdraw", "refuse"]
AUTOMATIC = "mera"
IN_MLFLOW = "someone in MLflow"
"""Who made a change there. MLflow does not say."""


class Event(Document, frozen=True):
    revision: int
    time: datetime
    who: str
    action: Action
    version: int | None
    text: str
    """What changed."""
    reason: str
    evidence: Json = {}  # noqa: RUF012


def whoever_runs_this() -> str:
    with suppress(KeyError, OSError):
        return f"{os.environ.get('SUDO_USER') or getpass.getuser()}@{socket.gethostname()}"
    return socket.gethostname()


def path_in(store: Store) -> Path:
    return store.root / "history.jsonl"


def add(store: Store, event: Event | None) -> None:
    """To the log and its replica, unless it is there already."""
    for path in (path_in(store), store.replica(path_in(store))):
        if event and event not in events_in(store, path):
            store.append(path, event.model_dump_json().encode())


def read(store: Store) -> list[Event]:
    """Whatever the log or its replica still holds, oldest first."""
    events: list[Event] = []
    for path in (path_in(store), store.replica(path_in(store))):
        with suppress(DamagedError):
            events += events_in(store, path)
    return sorted({(event.revision, event.time): event for event in events}.values(), key=lambda event: event.revision)


def events_in(store: Store, path: Path) -> list[Event]:
    events = []
    for line in (store.read(path) or b"").splitlines():
        with suppress(ValidationError):  # Half a line. After a crash its event was written again, whole.
            events.append(Event.model_validate_json(line))
    return events


def gaps(events: Iterable[Event], latest: int) -> list[int]:
    """The revisions up to `latest` that have no event."""
    return sorted({*range(1, latest + 1)} - {event.revision for event in events})
