"""The gateway, recording every call, beside LiteLLM's proxy. Each in turn stands before the same upstream."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from benchmarks.load import KEY, Result, help_desk_request, run_load
from benchmarks.running import free_port, memory_mb, run_mera, serving

LITELLM = "litellm[proxy]==1.108.22"
_CONNECTIONS = 64
# LiteLLM's page on production asks for one worker a core, errors-only JSON logs, production mode and a master key.
# It has no database here, and so records nothing.
_LITELLM_CONFIG = """
model_list:
  - model_name: teacher
    litellm_params: {{model: openai/teacher, api_base: "http://127.0.0.1:{port}/v1", api_key: none}}
litellm_settings: {{request_timeout: 600, set_verbose: false, json_logs: true, telemetry: false}}
router_settings: {{routing_strategy: simple-shuffle}}
general_settings: {{master_key: {key}, disable_spend_logs: true, disable_error_logs: true}}
"""
_LITELLM_ENVIRONMENT = {"LITELLM_MODE": "PRODUCTION", "LITELLM_LOG": "ERROR", "LITELLM_LOCAL_MODEL_COST_MAP": "True"}


def measure(port: int, seconds: float) -> dict[str, Result]:
    plain, streamed = help_desk_request(stream=False), help_desk_request(stream=True)
    return {
        "warm-up": run_load(port, plain, _CONNECTIONS, seconds=seconds / 2),
        "streamed warm-up": run_load(port, streamed, _CONNECTIONS, seconds=seconds / 8),
        "load": run_load(port, plain, _CONNECTIONS, seconds=seconds),
        "streamed load": run_load(port, streamed, _CONNECTIONS, seconds=seconds / 2),
        "alone": run_load(port, plain, 1, seconds=seconds / 2),
        "streamed alone": run_load(port, streamed, 1, seconds=seconds / 4),
    }


def summary(runs: dict[str, Result], direct: dict[str, Result]) -> dict[str, float]:
    figures: dict[str, float] = {"failed": sum(run.failed for run in runs.values())}
    for kind, prefix in (("", ""), ("streamed ", "stream_")):
        alone, load = runs[f"{kind}alone"], runs[f"{kind}load"]
        figures[f"{prefix}requests_per_second"] = load.per_second
        figures[f"{prefix}loaded_p99_ms"] = load.milliseconds(0.99)
        for name, quantile in (("median", 0.5), ("p99", 0.99)):
            added = alone.milliseconds(quantile) - direct[f"{kind}alone"].milliseconds(quantile)
            figures[f"{prefix}added_{name}_ms"] = added
    return {key: round(value, 3) for key, value in figures.items()}


def litellm(folder: Path, venv: Path, upstream: int, options: Any) -> dict[str, Result]:
    if not (venv / "bin/litellm").exists():
        subprocess.run([sys.executable, "-m", "venv", venv], check=True)
        subprocess.run([venv / "bin/pip", "install", "--quiet", LITELLM], check=True, stdout=sys.stderr)
    (config := folder / "litellm.yaml").write_text(_LITELLM_CONFIG.format(port=upstream, key=KEY))
    port = free_port()
    command = [venv / "bin/litellm", "--config", config, "--host", "127.0.0.1", "--port", port]
    command += ["--num_workers", options.workers, "--telemetry", "False"]
    with serving(command, port, "/health/liveliness", _LITELLM_ENVIRONMENT, quiet=True):
        return measure(port, options.seconds)


def backlog(folder: Path) -> int:
    """The calls that are in the journal."""
    calls = 0
    for path in (folder / ".mera/journal").glob("*.jsonl"):
        with suppress(FileNotFoundError):  # It has just been moved into the lake.
            calls += path.read_bytes().count(b"\n")
    return calls


def gateway(folder: Path, upstream: int, options: Any) -> tuple[dict[str, Result], dict[str, Any]]:
    run_mera("init", folder)
    port, plain = free_port(), help_desk_request(stream=False)
    environment = {"MERA_TEACHER__BASE_URL": f"http://127.0.0.1:{upstream}/v1", "MERA_API_KEYS": KEY}
    command = [sys.executable, "-m", "mera", "-C", folder, "serve", "--port", port, "--workers", options.workers]
    with serving(command, port, "/healthz", environment) as process:
        runs, memory, waiting = measure(port, options.seconds), [], []
        began = time.perf_counter()
        for part in range(10):
            runs[f"soak {part}"] = run_load(port, plain, _CONNECTIONS, requests=options.requests // 10)
            waiting.append(backlog(folder))
            memory.append(round(memory_mb(process)))
    # What the gateway had yet to move into the lake is part of the work, so its stop is timed too.
    rate = options.requests / (time.perf_counter() - began)
    answered = sum(len(run.latencies) for run in runs.values())
    ((stored,),) = (
        row.values() for row in run_mera("-C", folder, "sql", "SELECT count(DISTINCT id) FROM slices").result
    )
    return runs, {
        "lost": answered - stored,
        "answered": answered,
        "memory_mb": memory,
        "memory_growth": round(max(memory[5:]) / max(memory[:5]), 3),
        "sustained_requests_per_second": round(rate),
        "journal_backlog": waiting[-1],
        "backlogs": waiting,
        "backlog_seconds": round(max(waiting) / rate, 1),
        "backlog_growth": round(max(waiting[5:]) / max(1, *waiting[:5]), 3),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=20, help="Of the main load on each proxy.")
    parser.add_argument("--requests", type=int, default=200_000, help="Of the gateway's long run.")
    parser.add_argument("--workers", type=int, default=len(os.sched_getaffinity(0)), help="For each proxy.")
    parser.add_argument("--litellm", type=Path, default=Path("build/litellm"), help="Its virtual environment.")
    options, upstream = parser.parse_args(), free_port()
    with (
        tempfile.TemporaryDirectory() as scratch,
        serving([sys.executable, "-m", "benchmarks.load", upstream], upstream),
    ):
        direct = measure(upstream, 4)
        theirs = summary(litellm(Path(scratch), options.litellm.absolute(), upstream, options), direct)
        runs, recording = gateway(Path(scratch) / "workload", upstream, options)
    ours = summary(runs, direct)
    ratios = {
        "throughput_ratio": "requests_per_second",
        "latency_ratio": "added_median_ms",
        "p99_ratio": "added_p99_ms",
        "stream_throughput_ratio": "stream_requests_per_second",
        "stream_latency_ratio": "stream_added_median_ms",
    }
    ours["requests_per_second"] = min(ours["requests_per_second"], recording["sustained_requests_per_second"])
    figures = {name: round(ours[key] / theirs[key], 3) for name, key in ratios.items()}
    print(json.dumps(figures | recording | {"mera": ours, "litellm": theirs}))


if __name__ == "__main__":
    main()
