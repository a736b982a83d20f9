"""ONNX Runtime, set up for a process that shares its cores."""

from pathlib import Path
from typing import Any

from mera.core.cores import CORES
from mera.core.telemetry import turn_off_telemetry


def open_session(model: Path | bytes, threads: int = CORES) -> Any:
    turn_off_telemetry()  # Its default is on, and a pyfunc model runs in a process that mera did not start.
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 3
    options.enable_mem_pattern = False  # It keeps a plan for each shape of input.
    # A thread that spins between requests takes a core from the gateway's other workers.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
