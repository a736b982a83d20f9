"""The log of every change to what is served. It is only ever appended to."""

import getpass
import os
import socket
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from typing import Literal

from pydantic import ValidationError

from mera.core.stored import Document
from mera.core.values import Json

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


def append(path: Path, event: Event) -> None:
    with path.open("a+b") as file:
        file.seek(max(0, file.tell() - 1))
        after_a_crash = file.read(1) not in (b"", b"\n")
        file.write(b"\n" * after_a_crash + event.model_dump_json().encode() + b"\n")
        file.flush()
        os.fsync(file.fileno())


def read(path: Path) -> list[Event]:
    events = []
    for line in path.read_bytes().splitlines() if path.exists() else ():
        with suppress(ValidationError):  # Half a line. Its event was written again, whole.
            events.append(Event.model_validate_json(line))
    return events
