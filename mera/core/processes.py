"""What mera's processes ask of the system."""

import atexit
import ctypes
import gc
import multiprocessing
import os
import signal
import sys
import threading

from mera.core.cores import CORES

TURNS = threading.BoundedSemaphore(CORES)
"""One verifier's process to a core, so that waiting for a core is not read as running out of time."""
_OBJECTS_BETWEEN_COLLECTIONS = 50_000


def collect_garbage_rarely() -> None:
    """At Python's own pace, walking what the big libraries have imported takes a fifth of a short command's time."""
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    atexit.register(gc.freeze)  # Python would walk it all several more times as it exits.


def end_with_parent() -> None:
    """Leave Ctrl-C to the parent, and never outlive it, even when it is killed."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)

    def wait() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os._exit(1)

    threading.Thread(target=wait, daemon=True).start()


def return_freed_memory() -> None:
    """glibc keeps what each finished model's thread has freed, which adds up to gigabytes over a few cycles."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)
