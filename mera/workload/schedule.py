"""The `[schedule]` section, and the note that a running `mera schedule` leaves of its next cycle."""

from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from pathlib import Path

from pydantic import Field

from mera.core.stored import Document, Record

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

    @property
    def is_abandoned(self) -> bool:
        return datetime.now(UTC) - self.written > timedelta(seconds=4 * BEAT_SECONDS)


@dataclass(frozen=True)
class Timetable:
    """It stays when its writer ends, so that a schedule which has stopped is noticed."""

    path: Path

    def read(self) -> NextCycle | None:
        return NextCycle.load(self.path) if self.path.exists() else None

    def write(self, cron: str, timezone: str, starts: datetime) -> None:
        NextCycle(cron=cron, timezone=timezone, starts=starts, written=datetime.now(UTC)).save(self.path)
