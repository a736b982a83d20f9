"""The `[train]` and `[tune]` sections. They sit apart from the trainer so that reading settings imports no torch."""

from typing import Annotated

from pydantic import Field

from mera.core.stored import Record

RUNGS = 3
"""How many times a trial is scored, and so may be stopped."""


class TrainSettings(Record, frozen=True):
    max_minutes: float = Field(30, gt=0, description="For each cycle. The learning rate is down to zero by then.")
    epochs: int = Field(3, ge=1, description="Passes over the examples, if time allows.")
    batch_size: int = Field(8, ge=1, description="Examples per step. A tape's calls are kept together.")
    learning_rate: float = Field(3e-4, gt=0, description="At its peak, for LoRA's A matrices. B's is ten times it.")
    rank: int = Field(16, ge=1, description="Of the LoRA adapter, which covers every linear layer but the last.")
    max_slices: int = Field(50_000, ge=1, description="The most recent slices of the train split to use.")
    feedback: tuple[str, ...] = Field(
        (), description="Names of feedback whose score, under release.bad_score, marks an answer as wrong."
    )
    checkpoint_seconds: float = Field(60, ge=0, description="Between the checkpoints that a killed cycle resumes from.")
    seed: int = Field(0, ge=0, description="For the adapter's start and the order of examples.")


class TuneSettings(Record, frozen=True):
    trials: int = Field(1, ge=1, le=1000, description="Over 1, the first cycle searches. The first trial is [train].")
    time_share: float = Field(0.3, gt=0, le=0.9, description="The most of train.max_minutes that the search takes.")
    ranks: tuple[Annotated[int, Field(ge=1)], ...] = Field((8, 16, 32), min_length=1, description="To choose from.")
    batch_sizes: tuple[Annotated[int, Field(ge=1)], ...] = Field((4, 8, 16), min_length=1, description="Likewise.")
    rate_factor: float = Field(4, ge=1, description="Learning rates lie within this factor of train.learning_rate.")
    slices: int = Field(48, ge=1, description="Of the calibrate split, on which trials are scored.")
