"""One verifier's process to a core, so that waiting for a core is not read as running out of time."""

import os
import threading

CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
TURNS = threading.BoundedSemaphore(CORES)
