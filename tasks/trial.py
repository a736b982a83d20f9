"""What runs on the Ray worker. It imports no Prefect, so a worker needs none."""

import math
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

import torch
from ray import tune

from mera.core.values import Json
from mera.models.adapters import hash_adapter
from mera.models.student import BaseModelRef
from mera.train.checkpoint import Checkpoint, Training
from mera.train.packing import Example
from mera.train.settings import TrainSettings
from mera.train.sft import train_adapter

_REPORT_SECONDS = 2


def run_trial(config: Json, base: BaseModelRef, examples: Sequence[Example], resume: Checkpoint) -> None:
    torch.set_num_threads(max(1, int(tune.get_context().get_trial_resources().head_cpus)))
    reported = -math.inf

    def on_step(now: Training) -> None:
        nonlocal reported
        if time.monotonic() - reported > _REPORT_SECONDS:
            reported = time.monotonic()
            tune.report({"loss": now.loss, "training": now.model_dump_json()})

    with tempfile.TemporaryDirectory() as folder:
        done = train_adapter(base.folder(), examples, TrainSettings(**config), Path(folder), on_step, resume)
        # Hashed where it was written, so that damage on the way back can't pass as the trained adapter.
        metrics = {
            "loss": done.loss,
            "training": done.model_dump_json(),
            "adapter_files": hash_adapter(Path(folder)),
        }
        tune.report(metrics, checkpoint=tune.Checkpoint.from_directory(folder))
