"""The `[train]` section. It sits apart from the trainer so that reading settings imports no torch."""

from pydantic import Field

from mera.core.stored import Record


class TrainSettings(Record, frozen=True):
    max_minutes: float = Field(30, gt=0, description="Training ends by then, its learning rate run down to zero.")
    epochs: int = Field(3, ge=1, description="Passes over the examples, if time allows.")
    batch_size: int = Field(8, ge=1, description="Examples per step. A tape's calls are kept together.")
    learning_rate: float = Field(3e-4, gt=0, description="At its peak, for LoRA's A matrices. B's is ten times it.")
    rank: int = Field(16, ge=1, description="Of the LoRA adapter, which covers every linear layer but the last.")
    max_slices: int = Field(50_000, ge=1, description="The most recent slices of the train split to use.")
    checkpoint_seconds: float = Field(60, ge=0, description="Between the checkpoints that a killed cycle resumes from.")
    seed: int = Field(0, ge=0, description="For the adapter's start and the order of examples.")
