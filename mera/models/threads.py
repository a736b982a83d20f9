"""Keep torch's CPU threads quick to wake, and no more than there are free cores."""

import ctypes
import math
import sys
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

import torch

T = TypeVar("T")
_SOFT = 1
_WINDOW_SECONDS, _RETRY_SECONDS = 1, 20
_CROWDED = 0.25
"""How many of this process's threads may wait for a core, on average."""


def dismiss_helpers() -> None:
    """End the OpenMP threads that help this one. They start again when it next needs them.

    Each thread that runs torch keeps helpers of its own. With more of them than cores, idle ones included, libgomp
    has them sleep between operations, which makes a decoding step a third slower.
    """
    if sys.platform == "linux" and (pause := getattr(ctypes.CDLL(None), "omp_pause_resource_all", None)):
        pause(_SOFT)


def giving_way(steps: Iterable[T]) -> Iterator[T]:
    """Between steps, drop the threads that other processes leave no core for, and now and then try them again.

    Every operation waits for its slowest thread, so one that shares a core holds back all the others.
    """
    most, since, waited, retry = torch.get_num_threads(), time.monotonic(), _seconds_waited(), 0.0
    try:
        for step in steps:
            yield step
            if (now := time.monotonic()) - since < _WINDOW_SECONDS:
                continue
            before, waited = waited, _seconds_waited()
            if (waiting := (waited - before) / (now - since)) > _CROWDED:
                torch.set_num_threads(max(1, torch.get_num_threads() - math.ceil(waiting)))
                retry = now + _RETRY_SECONDS
            elif now > retry:
                torch.set_num_threads(most)
            since = now
    finally:
        torch.set_num_threads(most)


def _seconds_waited() -> float:
    """By this process's threads, while ready to run. Only Linux tells."""
    nanoseconds = 0
    for path in Path("/proc/self/task").glob("*/schedstat"):
        with suppress(OSError):  # The thread has ended.
            nanoseconds += int(path.read_text().split()[1])
    return nanoseconds / 1e9
