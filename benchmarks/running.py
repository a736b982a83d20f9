"""Run the real command, and measure its time and the memory of everything that it starts."""

import json
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import psutil


@dataclass(frozen=True)
class Measured:
    result: Any
    seconds: float
    peak_mb: float
    """Proportional set size over all its processes, so that a shared page counts once."""


def run_mera(*arguments: object, every_seconds: float = 2) -> Measured:
    started, peak = time.monotonic(), 0
    with tempfile.TemporaryFile() as output:
        process = psutil.Popen([sys.executable, "-m", "mera", "--json", *map(str, arguments)], stdout=output)
        while process.poll() is None:
            with suppress(psutil.Error):
                memory = (p.memory_full_info() for p in [process, *process.children(recursive=True)])
                peak = max(peak, sum(getattr(m, "pss", m.rss) for m in memory))
            with suppress(psutil.TimeoutExpired, subprocess.TimeoutExpired):
                process.wait(every_seconds)
        seconds = time.monotonic() - started
        if process.returncode:
            sys.exit(process.returncode)
        output.seek(0)
        return Measured(json.load(output), seconds, peak / 1e6)


def cycle_figures(cycle: Measured) -> dict[str, Any]:
    report = cycle.result["report"]
    scores = {key: value for key, value in report.items() if isinstance(value, float)}
    return {
        "verdict": report["verdict"],
        "reason": report["reason"],
        "minutes": cycle.seconds / 60,
        "peak_mb": cycle.peak_mb,
        "slices": report["slices"],
        **scores,
        "gate_slices": report["gate"]["slices"],
        "training": report["training"],
    }
