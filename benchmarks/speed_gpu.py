"""Training on CUDA against transformers' Trainer, with random weights. This has not been run on a GPU."""

import gc
import shutil
import subprocess
import tempfile
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import asdict
from functools import partial
from pathlib import Path
from statistics import fmean

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig

from benchmarks.speed_trainers import Steps, our_steps, require_same_loss, trainer_steps
from mera.core.values import Json
from mera.tiers.decoder.train.tokenized import Example

# Qwen2.5-1.5B's sizes.
_SHAPE = {
    "vocab_size": 151_936,
    "hidden_size": 1536,
    "intermediate_size": 8960,
    "num_hidden_layers": 28,
    "num_attention_heads": 12,
    "num_key_value_heads": 2,
    "tie_word_embeddings": True,
}
_MICRO_BATCHES, _STEPS = (2, 4, 8, 16), 20


def compare(student: Path, batch: Sequence[Example]) -> Json:
    """Only the `student`'s tokenizer is used."""
    with tempfile.TemporaryDirectory() as scratch:
        base = Path(scratch)
        AutoTokenizer.from_pretrained(student).save_pretrained(base)
        AutoModelForCausalLM.from_config(LlamaConfig(**_SHAPE), dtype=torch.bfloat16).save_pretrained(base)
        ours, our_figures = _watched(partial(our_steps, base, batch, _STEPS, torch.bfloat16))
        tried = {}
        for size in _MICRO_BATCHES:
            with suppress(torch.OutOfMemoryError):
                tried[size] = _watched(partial(trainer_steps, base, batch, size, _STEPS, torch.bfloat16))
    theirs, their_figures = tried[size := min(tried, key=lambda size: tried[size][0].seconds)]
    require_same_loss(ours, theirs, torch.bfloat16)
    figures = {"card": torch.cuda.get_device_name(), "mera": our_figures, "trainer": their_figures}
    return {"gpu_train_same_tokens": theirs.seconds / ours.seconds, "gpu": figures | {"trainer_micro_batch": size}}


def _watched(train: Callable[[], Steps]) -> tuple[Steps, Json]:
    """Utilisation is the mean of nvidia-smi's samples that are above zero, which leaves most of the loading out."""
    samples: list[int] = []
    ended = threading.Event()

    def sample() -> None:
        query = ["nvidia-smi", "--id=0", "--query-gpu=utilization.gpu", "--format=csv,noheader,nounits"]
        while shutil.which(query[0]) and not ended.wait(0.2):
            if (text := subprocess.run(query, capture_output=True, text=True, check=False).stdout.strip()).isdigit():
                samples.append(int(text))

    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    threading.Thread(target=sample, daemon=True).start()
    try:
        steps = train()
    finally:
        ended.set()
    busy = [percent / 100 for percent in samples if percent]
    used = {"utilisation": fmean(busy) if busy else None, "peak_mb": torch.cuda.max_memory_allocated() / 1e6}
    return steps, asdict(steps) | used
