"""The `[train]`, `[tune]` and `[grpo]` sections, and what GRPO reports."""

from typing import Annotated

from pydantic import Field

from mera.core.curves import Curve
from mera.core.stored import Record
from mera.tiers.decoder.adapter import Probe

RUNGS = 3
"""How many times a trial is scored, and so may be stopped."""


class TrainSettings(Record, frozen=True):
    max_minutes: float = Field(30, gt=0, description="For each cycle. The learning rate is down to zero by then.")
    epochs: int = Field(3, ge=1, description="Passes over the examples, if time allows.")
    batch_size: int = Field(8, ge=1, description="Examples per step. A conversation's calls are kept together.")
    learning_rate: float = Field(3e-4, gt=0, description="At its peak, for LoRA's A matrices. B's is ten times it.")
    rank: int = Field(16, ge=1, description="Of the LoRA adapter, which covers every linear layer but the last.")
    max_slices: int = Field(50_000, ge=1, description="The most recent calls in the train split to use.")
    feedback: tuple[str, ...] = Field(
        (), description="Names of feedback whose score, under release.bad_score, marks an answer as wrong."
    )
    low_precision: bool = Field(True, description="Train with bf16 products, on a CPU that has instructions for them.")
    checkpoint_seconds: float = Field(60, ge=0, description="Between the checkpoints that a killed cycle resumes from.")
    seed: int = Field(0, ge=0, description="For the adapter's start and the order of examples.")


class TuneSettings(Record, frozen=True):
    trials: int = Field(1, ge=1, le=1000, description="Over 1, the first cycle searches. The first trial is [train].")
    time_share: float = Field(0.3, gt=0, le=0.9, description="The most of train.max_minutes that the search takes.")
    ranks: tuple[Annotated[int, Field(ge=1)], ...] = Field((8, 16, 32), min_length=1, description="To choose from.")
    batch_sizes: tuple[Annotated[int, Field(ge=1)], ...] = Field((4, 8, 16), min_length=1, description="Likewise.")
    rate_factor: float = Field(4, ge=1, description="Learning rates lie within this factor of train.learning_rate.")
    slices: int = Field(48, ge=1, description="Of the calibrate split, on which trials are scored.")


class GrpoSettings(Record, frozen=True):
    max_minutes: float = Field(0, ge=0, description="For GRPO after SFT, which uses all of it. 0 turns GRPO off.")
    samples: int = Field(8, ge=2, description="Answers sampled for each prompt. They are its group.")
    prompts_per_step: int = Field(8, ge=1, description="Groups sampled for each step, before any is dropped.")
    temperature: float = Field(1.0, gt=0, description="Of the samples, and of the probabilities in the loss.")
    top_p: float = Field(0.95, gt=0, le=1, description="Samples use the likeliest tokens that add up to this.")
    learning_rate: float = Field(5e-5, gt=0, description="At its peak, for LoRA's A matrices. B's is ten times it.")
    updates_per_step: int = Field(1, ge=1, description="Passes over a step's samples. The clip acts from the second.")
    clip_low: float = Field(0.2, gt=0, lt=1, description="The share by which a step may make a token less likely.")
    clip_high: float = Field(0.28, gt=0, description="The share by which a step may make a token more likely.")
    drop_equal_groups: bool = Field(True, description="Leave out a group whose samples all earn the same reward.")
    token_level_loss: bool = Field(True, description="Weigh every token alike. Otherwise, every sample.")
    kl: float = Field(0, ge=0, description="Weight of the divergence from the starting adapter. 0 saves a pass.")
    seed: int = Field(0, ge=0, description="For the order of prompts and the samples.")


class GrpoResult(Record, frozen=True):
    """How far GRPO has got."""

    done: float = 0
    steps: int = 0
    updates: int = 0
    """With none, the adapter is the one that GRPO started from."""
    groups: int = 0
    groups_dropped: int = 0
    first_reward: float | None = None
    """The mean over the first steps' samples, dropped ones included. None before any step."""
    last_reward: float | None = None
    """The same over the latest steps."""
    curve: Curve = ()
    """The mean reward by step."""
    seconds: float = 0
    probe: Probe | None = None
    """Set once GRPO has ended."""
