"""Run the real command, and measure its time and the memory of everything that it starts."""

import json
import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from http.client import HTTPConnection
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
                peak = max(peak, memory_mb(process))
            with suppress(psutil.TimeoutExpired, subprocess.TimeoutExpired):
                process.wait(every_seconds)
        seconds = time.monotonic() - started
        if process.returncode:
            sys.exit(process.returncode)
        output.seek(0)
        return Measured(json.load(output), seconds, peak)


def memory_mb(process: psutil.Process) -> float:
    memory = (p.memory_full_info() for p in [process, *process.children(recursive=True)])
    return sum(getattr(m, "pss", m.rss) for m in memory) / 1e6


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@contextmanager
def serving(
    command: list[Any], port: int, health: str = "", environment: dict[str, str] | None = None, *, quiet: bool = False
) -> Iterator[psutil.Popen]:
    """A server on loopback, from when it is ready until it has stopped."""
    output = subprocess.DEVNULL if quiet else 2
    process = psutil.Popen([*map(str, command)], env=os.environ | (environment or {}), stdout=output, stderr=output)
    try:
        deadline = time.monotonic() + 600
        while not _is_ready(port, health):
            if process.poll() is not None or time.monotonic() > deadline:
                raise RuntimeError(f"{command} did not become ready.")
            time.sleep(0.1)
        yield process
    finally:
        if process.poll() is None:
            process.terminate()
            process.wait(120)


def _is_ready(port: int, health: str) -> bool:
    with suppress(OSError), closing(HTTPConnection("127.0.0.1", port, timeout=10)) as connection:
        connection.connect()
        return not health or connection.request("GET", health) or connection.getresponse().status == 200
    return False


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
