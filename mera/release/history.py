"""The log of every change to what is served. It is only ever appended to."""

import getpass
import os
import socket
from contextlib import suppress
from datetime import datetime
from typing import Literal

from pydantic import ValidationError

from mera.core.stored import Document
from mera.core.values import Json
from mera.storage.store import Store

_FILE = "history.jsonl"
Action = Literal["promote", "canary", "step", "rollback", "withdraw", "refuse"]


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


def add(store: Store, event: Event | None) -> None:
    """Unless it is there already."""
    if event and event not in read(store):
        store.append(store.root / _FILE, event.model_dump_json().encode())


def read(store: Store) -> list[Event]:
    events = []
    # Two machines may each have added the same line.
    for line in dict.fromkeys((store.read(store.root / _FILE) or b"").splitlines()):
        with suppress(ValidationError):  # Half a line. Its event was written again, whole.
            events.append(Event.model_validate_json(line))
    return events
