"""LoRA supervised fine-tuning against a clock."""

import random
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, get_peft_model

from mera.models.network import backend_name, load_base, read_probe, supports_trees
from mera.models.probe import Probe, probe_prompts
from mera.models.tokens import ChatTokenizer
from mera.train.checkpoint import Checkpoint, Training
from mera.train.packing import Example, packed_loss, plain_loss, rows_of, shuffled_steps
from mera.train.settings import TrainSettings

_ROW_NODES = {"cpu": 1024, "cuda": 4096}
# LoRA+: B starts at zero and has further to go than A, and the adapter learns sooner when B moves faster.
_SPEEDS = {"lora_A": 1, "lora_B": 10}
_WARM_UP = 0.03
_SAVE_SECONDS = 2.0


def train_adapter(
    base: Path,
    examples: Sequence[Example],
    settings: TrainSettings,
    output: Path,
    on_step: Callable[[Training], None] = lambda _: None,
    checkpoint: Checkpoint | None = None,
) -> Training:
    """Write a PEFT adapter to `output`. At least one step is taken, however little time there is.

    Training goes on from `checkpoint`, which must come from the same base, examples and settings.
    """
    started = time.monotonic()
    torch.manual_seed(settings.seed)
    network = load_base(base)
    packed = supports_trees(network)
    prompts = probe_prompts(ChatTokenizer(base))
    bare = read_probe(network, prompts)
    lora = LoraConfig(r=settings.rank, lora_alpha=2 * settings.rank, target_modules="all-linear")
    model: Any = get_peft_model(network, lora)  # Left in eval mode: dropout would make shared prefixes differ.
    weights = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
    groups = [
        {"params": [parameter for name, parameter in weights.items() if f".{matrix}." in name], "speed": speed}
        for matrix, speed in _SPEEDS.items()
    ]
    optimizer = torch.optim.AdamW(groups, betas=(0.9, 0.99), weight_decay=0.0, fused=True)
    rng = random.Random(settings.seed)
    steps = [step for _ in range(settings.epochs) for step in shuffled_steps(examples, settings.batch_size, rng)]

    before = checkpoint.restore(weights, optimizer) if checkpoint else None
    before = before or Training(done=0, steps=0, examples=0, loss=0, seconds=0, backend=backend_name(), packed=packed)
    started -= before.seconds
    deadline = started + settings.max_minutes * 60 - _SAVE_SECONDS
    first_step = saved = time.monotonic()
    done, recent_loss, seen, longest = before.done, before.loss, before.examples, 0.0
    for count, step in enumerate(steps[before.steps :], before.steps + 1):
        step_started = time.monotonic()
        # The schedule follows whichever runs out first, the examples or the time.
        warmth = min(1.0, max(done / _WARM_UP, count / 20))
        for group in optimizer.param_groups:
            group["lr"] = settings.learning_rate * group["speed"] * warmth * (1 - done)
        loss = _accumulate_gradients(model, step, packed)
        if torch.nn.utils.clip_grad_norm_(weights.values(), 1.0).isfinite():
            optimizer.step()
            recent_loss += (loss - recent_loss) / min(count, 20)
        optimizer.zero_grad()

        now = time.monotonic()
        seen, longest = seen + len(step), max(longest, now - step_started)
        by_clock = before.done + (1 - before.done) * (now - first_step) / max(deadline - first_step, 1e-9)
        done = min(1.0, max(count / len(steps), by_clock))
        state = Training(
            done=done,
            steps=count,
            examples=seen,
            loss=recent_loss,
            seconds=now - started,
            backend=backend_name(),
            packed=packed,
        )
        on_step(state)
        if now + longest > deadline or count == len(steps):
            break
        if checkpoint and now - saved >= settings.checkpoint_seconds:
            checkpoint.save(weights, optimizer, state)
            saved = now
    model.save_pretrained(output, save_embedding_layers=False)
    return state.model_copy(update={"probe": Probe(prompts=prompts, bare=bare, adapted=read_probe(model, prompts))})


def _accumulate_gradients(model: Any, step: Sequence[Example], packed: bool) -> float:
    device = model.device
    if packed:
        losses = (packed_loss(model, row) for row in rows_of(step, _ROW_NODES[device.type]))
    else:
        losses = (plain_loss(model, example) for example in step)
    tokens = sum(len(example.answer) for example in step)
    total = 0.0
    for loss in losses:
        (loss / tokens).backward()
        total += loss.item()
    return total / tokens
