"""The `[schedule]` section, and the note that a running `mera schedule` leaves of its next cycle."""

from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from pathlib import Path

from pydantic import Field

from mera.core.stored import Document, Record
from mera.storage.store import Store

BEAT_SECONDS = 30


class ScheduleSettings(Record, frozen=True):
    sources: tuple[str, ...] = Field((), description="What each scheduled cycle ingests. Relative to the workload.")
    min_new_slices: int = Field(
        500, ge=0, description="A scheduled cycle is skipped with fewer new answers from the teacher than this."
    )
    canary_minutes: float = Field(
        5, ge=0.1, description="Between runs of the canary's flow. Gateways also run its step."
    )


class NextCycle(Document, frozen=True):
    cron: str
    timezone: str
    starts: datetime
    written: datetime
    pool: str | None = None
    """With one, the canary's flow rewrites the note."""
    beat_seconds: float = BEAT_SECONDS

    @property
    def is_abandoned(self) -> bool:
        return datetime.now(UTC) - self.written > timedelta(seconds=4 * self.beat_seconds)


@dataclass(frozen=True)
class Timetable:
    """It stays when its writer ends, so that a schedule which has stopped is noticed."""

    store: Store

    @property
    def path(self) -> Path:
        return self.store.root / "schedule.json"

    def read(self) -> NextCycle | None:
        return self.store.load(NextCycle, self.path)

    def write(self, note: NextCycle) -> None:
        self.store.save(note, self.path)
