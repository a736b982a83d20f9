"""LoRA supervised fine-tuning against a clock."""

import math
import random
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from statistics import fmean

from mera.models.threads import giving_way
from mera.tiers.decoder.train.checkpoint import Checkpoint, Training
from mera.tiers.decoder.train.lora import Learner
from mera.tiers.decoder.train.packing import losses_by_slice, score_rows, shuffled_steps
from mera.tiers.decoder.train.settings import RUNGS, TrainSettings
from mera.tiers.decoder.train.tokenized import Example

_WARM_UP = 0.03
_SAVE_SECONDS = 2.0
_DIVERGED = 1e9


def train_adapter(
    base: Path,
    examples: Sequence[Example],
    settings: TrainSettings,
    output: Path,
    on_step: Callable[[Training], None] = lambda _: None,
    checkpoint: Checkpoint | None = None,
    start: Path | None = None,
    held_out: Sequence[Example] = (),
) -> Training:
    """Write a PEFT adapter to `output`. At least one step is taken, however little time there is.

    Training begins at the adapter in `start`, if any. It goes on from `checkpoint`, which must come from the same
    base, start, examples and settings. The loss on `held_out` is measured at each rung.
    """
    started = time.monotonic()
    learner = Learner(base, start or settings.rank, settings.seed, low_precision=settings.low_precision)
    rng = random.Random(settings.seed)
    steps = [step for _ in range(settings.epochs) for step in shuffled_steps(examples, settings.batch_size, rng)]

    blank = Training(
        done=0, steps=0, examples=0, loss=0, seconds=0, backend=learner.backend, packed=bool(learner.trees)
    )
    before = (checkpoint and checkpoint.restore(learner.weights, learner.optimizer)) or blank
    started -= before.seconds
    deadline = started + settings.max_minutes * 60 - _SAVE_SECONDS
    first_step = saved = time.monotonic()
    state, knew, longest = before.model_copy(update={"knew": {}}), dict(before.knew), 0.0
    for count, step in enumerate(giving_way(steps[before.steps :]), before.steps + 1):
        step_started = time.monotonic()
        # The schedule follows whichever runs out first, the examples or the time.
        warmth = min(1.0, max(state.done / _WARM_UP, count / 20))
        loss = learner.within_memory(partial(accumulate_gradients, learner, step, knew))
        took = learner.step(settings.learning_rate * warmth * (1 - state.done))

        now = time.monotonic()
        longest = max(longest, now - step_started)
        by_clock = before.done + (1 - before.done) * (now - first_step) / max(deadline - first_step, 1e-9)
        done, is_last = min(1.0, max(count / len(steps), by_clock)), now + longest > deadline or count == len(steps)
        rungs = state.held_out_losses
        if held_out and (due := (RUNGS if is_last else min(RUNGS - 1, int(done * RUNGS))) - len(rungs)):
            rungs += (_mean_loss(learner, held_out),) * due
        progress = {
            "done": done,
            "steps": count,
            "examples": state.examples + len(step),
            "loss": state.loss + (loss - state.loss) / min(count, 20) if took else state.loss,
            "seconds": now - started,
            "held_out_losses": rungs,
            "curve": (*state.curve, (count, loss)) if took and math.isfinite(loss) else state.curve,
        }
        on_step(state := state.model_copy(update=progress))
        if is_last:
            break
        if checkpoint and now - saved >= settings.checkpoint_seconds:
            checkpoint.save(learner.weights, learner.optimizer, state.model_copy(update={"knew": knew}))
            saved = now
    return state.model_copy(update={"knew": knew, "probe": learner.save(output)})


def accumulate_gradients(learner: Learner, step: Sequence[Example], knew: dict[str, bool]) -> float:
    tokens = sum(len(example.answer) for example in step)
    total = 0.0
    for row in score_rows(learner.model, step, learner.trees, learner.row_nodes):
        loss = row.losses.sum() / tokens
        loss.backward()
        total += loss.item()
        for example, exact in zip(row.examples, row.exact, strict=True):
            knew.pop(example.slice_id, None)
            knew[example.slice_id] = exact
    return total


def _mean_loss(learner: Learner, examples: Sequence[Example]) -> float:
    mean = fmean(losses_by_slice(learner.model, examples, learner.trees, learner.row_nodes).values())
    return mean if math.isfinite(mean) else _DIVERGED
