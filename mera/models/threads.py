"""Keep torch's CPU threads quick to wake."""

import ctypes
import sys

_SOFT = 1


def dismiss_helpers() -> None:
    """End the OpenMP threads that help this one. They start again when it next needs them.

    Each thread that runs torch keeps helpers of its own. With more of them than cores, idle ones included, libgomp
    has them sleep between operations, which makes a decoding step a third slower.
    """
    if sys.platform == "linux" and (pause := getattr(ctypes.CDLL(None), "omp_pause_resource_all", None)):
        pause(_SOFT)
