"""Training on the CPU: against TRL's SFTTrainer, and against the machine's matrix-multiply rate."""

import random
import subprocess
import sys
import time
from collections.abc import Sequence
from dataclasses import replace
from itertools import islice, pairwise
from pathlib import Path
from statistics import fmean

import torch
from transformers import AutoConfig

from benchmarks.speed_flops import matmul_rates, useful_flops
from benchmarks.speed_sides import isolated, tune_allocator
from benchmarks.speed_trainers import Steps, our_steps, require_same_loss, trl_step
from mera.core.values import Json
from mera.models.weights import is_native
from mera.tiers.decoder.train.lora import Learner
from mera.tiers.decoder.train.packing import shuffled_steps
from mera.tiers.decoder.train.settings import TrainSettings
from mera.tiers.decoder.train.sft import accumulate_gradients, train_adapter
from mera.tiers.decoder.train.tokenized import Example

Choice = tuple[int, bool]
"""TRL's micro-batch, and whether it is padding-free."""
# One logged prompt already fills the matrix products, and each more in a micro-batch costs gigabytes.
_CHOICES: tuple[Choice, ...] = ((1, False), (2, False), (2, True))
_OUR_STEPS, _STEPS_IN_TURN = 3, 25
_RATE = "examples_per_second"
_probed: dict[torch.dtype, dict[Choice, float]] = {}


def default_runs(base: Path, examples: Sequence[Example], count: int, adapters: Path) -> Json:
    """The same steps in each precision that this CPU has. Each adapter is left in a folder of that name."""
    chosen = [example for step in islice(shuffled_steps(examples, 1, random.Random(0)), count) for example in step]
    config, runs = AutoConfig.from_pretrained(base), dict[str, Json]()
    before, _ = isolated(matmul_rates)
    for name in precisions():
        settings = TrainSettings(epochs=1, low_precision=name != "float32")
        (steps, elapsed, loss), peak_mb = isolated(_train, base, chosen[:count], settings, adapters / name)
        seen = [example for step in steps for example in step]
        runs[name] = {
            _RATE: len(seen) / elapsed,
            "useful_gflops": sum(useful_flops(step, config, settings.rank) for step in steps) / elapsed / 1e9,
            "examples": len(seen),
            "loss": loss,
            **_lengths(seen),
            "peak_mb": peak_mb,
        }
    after, _ = isolated(matmul_rates)
    rates, plain = {library: max(before[library], after[library]) / 1e9 for library in before}, runs["float32"]
    return {
        "train_efficiency": plain["useful_gflops"] / max(rates.values()),
        "default_training": runs,
        "matmul_gflops": rates,
    }


def low_precision(base: Path, examples: Sequence[Example]) -> Json:
    if not is_native(torch.bfloat16):
        return {}
    (plain, low), _ = isolated(_in_turn, base, examples)
    return {"train_low_precision": plain / low, "seconds_in_turn": {"float32": plain, "bfloat16": low}}


def _in_turn(base: Path, examples: Sequence[Example]) -> list[float]:
    """Each precision takes each step in turn, since a shared machine's speed drifts by more than they differ."""
    settings, seconds = TrainSettings(), [0.0, 0.0]
    learners = [Learner(base, settings.rank, settings.seed, low_precision=low) for low in (False, True)]
    steps = shuffled_steps(examples, settings.batch_size, random.Random(0))
    for number, step in enumerate(islice(steps, 1 + _STEPS_IN_TURN)):
        for index, learner in enumerate(learners):
            started = time.perf_counter()
            accumulate_gradients(learner, step, {})
            learner.step(settings.learning_rate)
            seconds[index] += (time.perf_counter() - started) * (number > 0)
    return seconds


def precisions() -> list[str]:
    """Those that this CPU trains in. The default comes last."""
    return ["float32", *["bfloat16"] * is_native(torch.bfloat16)]


def beside_a_busy_process(base: Path, examples: Sequence[Example], seconds: float, adapter: Path) -> Json:
    settings = TrainSettings(max_minutes=seconds / 60, epochs=1)

    def rate() -> float:
        (steps, elapsed, _), _ = isolated(_train, base, examples, settings, adapter)
        return sum(map(len, steps)) / elapsed

    alone = rate()
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as rival:
        try:
            busy = rate()
        finally:
            rival.kill()
    return {"train_busy": busy / alone, "examples_per_second": {"alone": alone, "busy": busy}}


def compare(base: Path, batch: Sequence[Example], default: Json) -> Json:
    """`default` holds the default runs' figures. Both sides are in the precision that mera trains in on this CPU."""
    sides = _compare_in(base, batch, precision := precisions()[-1])
    return {
        "train_same_tokens": sides["mera"][_RATE] / sides["trl"][_RATE],
        "train_default": default[precision][_RATE] / sides["trl"][_RATE],
        "logged_training": _lengths(batch) | sides | {"precision": precision},
    }


def _compare_in(base: Path, batch: Sequence[Example], precision: str) -> Json:
    """TRL is probed once, on the first log."""
    dtype = getattr(torch, precision)
    ours, our_mb = isolated(our_steps, base, batch, _OUR_STEPS, dtype)
    print(f"  In {precision}, mera takes {ours.seconds:.2f} s a step. Timing TRL.", flush=True)
    if dtype not in _probed:
        _probed[dtype], _ = isolated(_probe_trl, base, batch, dtype)
    micro_batch, padding_free = max(probed := _probed[dtype], key=probed.__getitem__)
    theirs, their_mb = isolated(_warm_trl_step, base, batch, (micro_batch, padding_free), dtype)
    require_same_loss(ours, theirs, dtype)
    return {
        "mera": {_RATE: len(batch) / ours.seconds, "loss": ours.loss, "peak_mb": our_mb},
        "trl": {
            _RATE: len(batch) / theirs.seconds,
            "loss": theirs.loss,
            "peak_mb": their_mb,
            "micro_batch": micro_batch,
            "padding_free": padding_free,
            "probed_tokens_per_second": {f"{n}{' padding-free' * free}": r for (n, free), r in probed.items()},
        },
    }


def _train(
    base: Path, examples: Sequence[Example], settings: TrainSettings, adapter: Path
) -> tuple[list[list[Example]], float, float]:
    """The steps after the first, their time, and the last loss."""
    marks: list[tuple[float, int]] = []
    done = train_adapter(
        base, examples, settings, adapter, lambda now: marks.append((time.perf_counter(), now.examples))
    )
    # In one epoch, `knew` lists each example once, in the order of the steps.
    by_id = {example.slice_id: example for example in examples}
    met = [by_id[id] for id in done.knew]
    if len(met) != done.examples:
        raise RuntimeError(f"Training met {done.examples} examples and names {len(met)}, so its work can't be counted.")
    if len(marks) < 2:
        raise RuntimeError("Training took only its warm-up step. Raise --busy-seconds or --train-examples.")
    return [met[start:end] for (_, start), (_, end) in pairwise(marks)], marks[-1][0] - marks[0][0], done.loss


def _probe_trl(base: Path, batch: Sequence[Example], dtype: torch.dtype) -> dict[Choice, float]:
    """Tokens per second, on two examples of middling length."""
    _warm_up_trl(base, batch[0], dtype)
    pair = sorted(batch, key=lambda example: len(example.inputs))[len(batch) // 2 - 1 :][:2]
    tokens = sum(len(example.inputs) for example in pair)
    return {choice: tokens / trl_step(base, pair, *choice, dtype).seconds for choice in _CHOICES}


def _warm_trl_step(base: Path, batch: Sequence[Example], choice: Choice, dtype: torch.dtype) -> Steps:
    _warm_up_trl(base, batch[0], dtype)
    return trl_step(base, batch, *choice, dtype)


def _warm_up_trl(base: Path, example: Example, dtype: torch.dtype) -> None:
    tune_allocator()
    trl_step(base, [replace(example, prompt=example.prompt[-32:])], 1, False, dtype)


def _lengths(examples: Sequence[Example]) -> Json:
    return {
        "prompt_tokens": fmean(len(example.prompt) for example in examples),
        "answer_tokens": fmean(len(example.answer) for example in examples),
    }
