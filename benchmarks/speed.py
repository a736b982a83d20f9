"""Training, replay and serving against TRL, transformers and llama.cpp, side by side on two logs.

It takes about half an hour on two cores, and needs the machine to itself. The comparison on CUDA has not been run.
"""

import argparse
import json
import shutil
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path

from mera.core.cores import size_thread_pools
from mera.core.telemetry import turn_off_telemetry
from mera.core.values import Json
from mera.models.pinning import CPU_STUDENT, StudentSettings, pin_student

KEYS = (
    "train_busy",
    "train_same_tokens",
    "train_default",
    "train_low_precision",
    "train_efficiency",
    "replay_same_tokens",
    "serve_vs_llama_cpp",
    "serve_vs_llama_cpp_8_bits",
)
GROUPS = ("efficiency", "precision", "quality", "train", "busy", "replay", "serve")
LOGS = ("snips", "multi_turn")

Part = tuple[str, Callable[[], Json]]


def parts(log: str, base: Path, folder: Path, options: argparse.Namespace, figures: Json) -> Iterator[Part]:
    """In running order. A part may read the `figures` of those before it."""
    from benchmarks import speed_gpu, speed_quality, speed_replay, speed_serve, speed_traffic, speed_train

    traffic = speed_traffic.load(options.data / speed_traffic.SNIPS if log == "snips" else None, base)
    adapters, only = folder / log, set(options.only or GROUPS)
    adapter = adapters / speed_train.precisions()[-1]
    if options.gpu:
        yield "gpu", lambda: speed_gpu.compare(base, traffic.logged_batch)
        return
    if "busy" in only:
        busy = adapters / "busy"
        yield "busy", lambda: speed_train.beside_a_busy_process(base, traffic.examples, options.busy_seconds, busy)
    if "precision" in only:
        yield "precision", lambda: speed_train.low_precision(base, traffic.examples)
    if only & {"efficiency", "train"} or (only & {"quality", "replay", "serve"} and not adapter.exists()):
        yield "efficiency", lambda: speed_train.default_runs(base, traffic.examples, options.train_examples, adapters)
    if "quality" in only:
        yield "quality", lambda: speed_quality.compare(base, adapters, traffic.unseen)
    if "train" in only:
        yield "train", lambda: speed_train.compare(base, traffic.logged_batch, figures["default_training"])
    if "replay" in only:
        yield "replay", lambda: speed_replay.on_logged_prompts(base, adapter, traffic.held_out)
        yield "replay_default", lambda: speed_replay.on_default_prompts(base, adapter, traffic.held_out)
    if "serve" in only:
        yield "serve", lambda: speed_serve.compare(base, adapter, traffic.held_out)


def measure(log: str, base: Path, folder: Path, options: argparse.Namespace) -> Json:
    """A part that fails gives no figure, and the others still run."""
    figures: Json = {}
    for name, part in parts(log, base, folder, options, figures):
        started = time.monotonic()
        try:
            found = part()
        except Exception as error:
            traceback.print_exc()
            found = {"failed": figures.get("failed", {}) | {name: repr(error)}}
        print(f"{log} {name} ({time.monotonic() - started:.0f} s): {json.dumps(found)}", flush=True)
        figures |= found
    return figures


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=Path("../shared/data"))
    parser.add_argument("--student", default=CPU_STUDENT)
    parser.add_argument("--log", choices=LOGS)
    parser.add_argument("--only", choices=GROUPS, action="append", help="May be repeated. train includes efficiency.")
    parser.add_argument("--train-examples", type=int, default=400, help="Of each default run.")
    parser.add_argument("--busy-seconds", type=float, default=30, help="Of training alone, and beside a busy process.")
    parser.add_argument("--keep", type=Path, help="A folder for the adapters. Replay and serve reuse those in it.")
    parser.add_argument("--gpu", action="store_true", help="Only compare training, on CUDA at 1.5B parameters.")
    return parser.parse_args()


def main() -> None:
    options, started = parse_options(), time.monotonic()
    turn_off_telemetry()
    size_thread_pools()
    import torch

    from benchmarks.speed_traffic import SNIPS

    logs = [options.log] if options.log else LOGS
    if "snips" in logs and not (log := options.data / SNIPS).exists():
        sys.exit(f"{log} is missing. docs/reference/benchmarks.md says how to make it; name its folder with --data.")
    if options.gpu and not torch.cuda.is_available():
        sys.exit("--gpu needs a CUDA device, and torch finds none.")
    if not options.gpu and torch.cuda.is_available():
        sys.exit("The peers are set up for the CPU. Pass --gpu, or hide the card with CUDA_VISIBLE_DEVICES=''.")
    if not options.gpu and "serve" in (options.only or GROUPS) and not shutil.which("llama-server"):
        print("llama-server is not on PATH, so serve_vs_llama_cpp will be skipped.", flush=True)

    base = pin_student(StudentSettings(model=options.student), Path()).folder()
    with tempfile.TemporaryDirectory() as scratch:
        found = {log: measure(log, base, options.keep or Path(scratch), options) for log in logs}
    snips, multi_turn = (dict.fromkeys(KEYS) | found.get(log, {}) for log in LOGS)
    run = {"student": options.student, "threads": torch.get_num_threads(), "minutes": (time.monotonic() - started) / 60}
    print(json.dumps(snips | {"multi_turn": multi_turn} | run))
    sys.exit(any("failed" in figures for figures in found.values()))


if __name__ == "__main__":
    main()
