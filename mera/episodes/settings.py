"""The `[episodes]` section."""

from pydantic import Field

from mera.core.stored import Record


class EpisodeSettings(Record, frozen=True):
    environment: str | None = Field(None, description="A built-in one, such as `help-desk`, or `module:function`.")
    max_calls: int = Field(64, ge=1, description="For one episode. Past it, the episode has failed.")
    count: int = Field(400, ge=1, le=10**6, description="For each point that the gate tests, and for the teacher.")
    report_count: int = Field(300, ge=0, le=10**6, description="Fresh ones, for an admitted state's report.")
    max_success_drop: float = Field(0.02, gt=0, le=1, description="The margin on task success, against the teacher.")

    @property
    def margin_text(self) -> str:
        return f"{self.max_success_drop * 100:g}-point margin on task success"
