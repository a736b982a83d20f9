"""The `[episodes]` section."""

from pydantic import Field

from mera.core.stored import Record


class EpisodeSettings(Record, frozen=True):
    environment: str | None = Field(None, description="`help-desk`, `babyai`, or your scenario as `module:function`.")
    max_calls: int = Field(64, ge=1, description="For one episode. Past it, the episode has failed.")
