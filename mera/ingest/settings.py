"""How files are read."""

from pydantic import Field

from mera.core.stored import Record
from mera.ingest.times import DateOrder


class IngestSettings(Record, frozen=True):
    format: str | None = Field(None, description="Read every file as this format. Unset: each is recognised.")
    columns: tuple[str, ...] = Field(
        (), description="A table's columns, as `prompt=Question`. See docs/reference/formats.md."
    )
    date_order: DateOrder | None = Field(
        None, description="For dates such as 01/02/2026, where a file doesn't show it."
    )
