"""The `[schedule]` section."""

from pydantic import Field

from mera.core.stored import Record


class ScheduleSettings(Record, frozen=True):
    sources: tuple[str, ...] = Field((), description="What each scheduled cycle ingests. Relative to the workload.")
    min_new_slices: int = Field(
        500, ge=0, description="A scheduled cycle is skipped with fewer new answers from the teacher than this."
    )
    canary_minutes: float = Field(
        5, ge=0.1, description="Between runs of the canary's flow. Gateways also run its step."
    )
