"""Optimizer steps on one batch, by mera and by its peers."""

import math
import tempfile
import time
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from statistics import median
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer, PrinterCallback, TrainerCallback

from mera.core.values import Json
from mera.tiers.decoder.train.checkpoint import Training
from mera.tiers.decoder.train.settings import TrainSettings
from mera.tiers.decoder.train.sft import train_adapter
from mera.tiers.decoder.train.tokenized import Example

RANK = 16
_NO_LOSS = -100


@dataclass(frozen=True)
class Steps:
    seconds: float
    """The median, without the first step if there are others."""
    loss: float
    """Per answer token, at the first step."""


def our_steps(base: Path, batch: Sequence[Example], count: int, dtype: torch.dtype) -> Steps:
    settings = TrainSettings(epochs=count, batch_size=len(batch), rank=RANK, low_precision=dtype != torch.float32)
    reports: list[tuple[float, Training]] = []
    with tempfile.TemporaryDirectory() as output:
        train_adapter(base, batch, settings, Path(output), lambda now: reports.append((time.perf_counter(), now)))
    if [now.examples for _, now in reports] != [len(batch) * (step + 1) for step in range(count)]:
        raise RuntimeError(f"train_adapter did not take {count} steps of {len(batch)} examples.")
    return Steps(median(end - start for (start, _), (end, _) in pairwise(reports)), reports[0][1].loss)


def trl_step(base: Path, batch: Sequence[Example], micro_batch: int, padding_free: bool, dtype: torch.dtype) -> Steps:
    from datasets import Dataset
    from trl import SFTConfig, SFTTrainer

    with tempfile.TemporaryDirectory() as output:
        settings = SFTConfig(
            **_arguments(output, len(batch), micro_batch, 1),
            use_cpu=True,
            bf16=dtype == torch.bfloat16,
            loss_type="nll",
            max_length=None,
            padding_free=padding_free,
            dataset_kwargs={"skip_prepare_dataset": True},
        )
        trainer = SFTTrainer(
            _adapted(base, dtype),
            settings,
            train_dataset=Dataset.from_list(_rows(batch)),
            processing_class=AutoTokenizer.from_pretrained(base),
        )
        return _timed(trainer)


def trainer_steps(base: Path, batch: Sequence[Example], micro_batch: int, count: int, dtype: torch.dtype) -> Steps:
    from transformers import DataCollatorForSeq2Seq, Trainer, TrainingArguments

    tokenizer = AutoTokenizer.from_pretrained(base, padding_side="right")
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    with tempfile.TemporaryDirectory() as output:
        arguments = _arguments(output, len(batch), micro_batch, count)
        settings = TrainingArguments(**arguments, bf16=dtype == torch.bfloat16)
        collator = DataCollatorForSeq2Seq(tokenizer)
        return _timed(Trainer(_adapted(base, dtype), settings, data_collator=collator, train_dataset=_rows(batch)))


def require_same_loss(ours: Steps, theirs: Steps, dtype: torch.dtype) -> None:
    if not math.isclose(ours.loss, theirs.loss, rel_tol=1e-3 if dtype == torch.float32 else 2e-2):
        raise RuntimeError(f"The losses differ, so the two did not do the same work: ours {ours}, theirs {theirs}.")


class _Clock(TrainerCallback):
    """From a step's first forward pass to the end of its update. Collating is left out."""

    def __init__(self) -> None:
        self.seconds: list[float] = []

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self._started = time.perf_counter()

    def on_step_end(self, *_: Any, **__: Any) -> None:
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        self.seconds.append(time.perf_counter() - self._started)


def _timed(trainer: Any) -> Steps:
    trainer.remove_callback(PrinterCallback)
    trainer.add_callback(clock := _Clock())
    trainer.train()
    return Steps(median(clock.seconds[1:] or clock.seconds), float(trainer.state.log_history[0]["loss"]))


def _arguments(output: str, batch: int, micro_batch: int, steps: int) -> Json:
    return {
        "output_dir": output,
        "max_steps": steps,
        "per_device_train_batch_size": micro_batch,
        "gradient_accumulation_steps": batch // micro_batch,
        "train_sampling_strategy": "sequential",
        "activation_checkpointing": False,
        "optim": "adamw_torch_fused",
        "dataloader_pin_memory": torch.cuda.is_available(),
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
    }


def _adapted(base: Path, dtype: torch.dtype) -> Any:
    network = AutoModelForCausalLM.from_pretrained(base, dtype=dtype, attn_implementation="sdpa")
    network.config.use_cache = False
    lora = LoraConfig(r=RANK, lora_alpha=2 * RANK, target_modules="all-linear", task_type="CAUSAL_LM")
    return get_peft_model(network, lora)


def _rows(batch: Sequence[Example]) -> list[Json]:
    """By length, so that a micro-batch has the least padding."""
    rows = ({"input_ids": e.prompt + e.answer, "labels": [_NO_LOSS] * len(e.prompt) + e.answer} for e in batch)
    return sorted(rows, key=lambda row: len(row["input_ids"]))
