"""How a version earns its traffic, and how it is watched."""

from typing import Annotated, Literal

from pydantic import Field, field_validator

from mera.core.stored import Record


class ReleaseSettings(Record, frozen=True):
    mode: Literal["manual", "automatic"] = Field(
        "manual",
        description="Whether an admitted version starts its canary, and a proven one becomes champion, unasked.",
    )
    steps: tuple[Annotated[float, Field(gt=0, le=1)], ...] = Field(
        (0.05, 0.25, 0.5, 1.0), min_length=1, description="The canary's shares of the tapes outside the holdout."
    )
    shadow_audits: int = Field(50, ge=0, description="Before the first step. 0 skips the shadow.")
    step_audits: int = Field(50, ge=1, description="New ones at each step, before the next.")
    step_minutes: float = Field(10, ge=0, description="The least time at each step.")
    canary_audit_share: float = Field(0.5, gt=0, le=1, description="Of a canary's answers, and of calls in shadow.")
    audit_share: float = Field(0.01, ge=0, le=1, description="Of the champion's answers.")
    max_audits_per_hour: float = Field(600, ge=0, description="For one gateway. Each asks the teacher twice.")
    slow_seconds: float = Field(10, gt=0, description="A canary that takes longer on over 5% of its tries fails.")
    bad_score: float = Field(0.5, description="Feedback with a score below this is bad.")
    cooldown_minutes: float = Field(10, ge=0, description="After a rollback, another must name its version.")
    webhook_url: str | None = Field(
        None, pattern=r"^https?://", description="Gets each change. Set it in the environment."
    )

    @field_validator("steps")
    @classmethod
    def _must_grow(cls, steps: tuple[float, ...]) -> tuple[float, ...]:
        if list(steps) != sorted(set(steps)):
            raise ValueError("each must be larger than the one before")
        return steps
