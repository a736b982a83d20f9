"""Ingest against only parsing the same lines, in time and in memory.

The log is synthetic: the demo's help desk, with the ids, token counts and other fields that OpenAI's responses have.
"""

import argparse
import json
import random
import statistics
import string
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import orjson

from benchmarks.running import Measured, run_mera
from mera.demo.traffic import generate


def records(seed: int = 0) -> Iterator[dict[str, Any]]:
    rng = random.Random(seed)

    def random_id(prefix: str) -> str:
        return prefix + "".join(rng.choices(string.ascii_letters + string.digits, k=24))

    for record in generate(10**9, seed):
        messages, response = record["request"]["messages"], record["response"]
        for key in ("tape_id", "episode", "feedback"):  # A plain log, whose tapes have to be rebuilt.
            record.pop(key, None)
        if len(messages) == 2:
            ids: dict[int, str] = defaultdict(lambda: random_id("call_"))
        for place, message in enumerate([*messages, response["choices"][0]["message"]]):
            for call in message.get("tool_calls", ()):
                call["id"] = ids[place]
            if message["role"] == "tool":
                message["tool_call_id"] = ids[place - 1]
        sent, received = 300 + 40 * len(messages), rng.randint(10, 40)
        usage = {"prompt_tokens": sent, "completion_tokens": received, "total_tokens": sent + received}
        response |= {"id": random_id("chatcmpl-"), "created": record["timestamp"], "model": "synthetic-help-desk"}
        response["usage"] = usage | {"prompt_tokens_details": {"cached_tokens": 256}}
        yield record


def parse_seconds(path: Path) -> float:
    started = time.perf_counter()
    with path.open("rb", 2**16) as file:
        for line in file:
            orjson.loads(line)
    return time.perf_counter() - started


def ingest(path: Path, lines: int) -> Measured:
    """The whole command, its start included, into an empty workload."""
    with tempfile.TemporaryDirectory() as workload:
        run_mera("init", workload)
        done = run_mera("-C", workload, "ingest", path, every_seconds=0.5)  # Reading memory takes a core's time too.
    if (done.result["slices"], done.result["quarantined"]) != (lines, 0):
        raise SystemExit(f"Expected {lines} slices, but got {done.result}.")
    return done


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--lines", type=int, default=500_000)
    parser.add_argument("--runs", type=int, default=3)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        logs = {lines: Path(folder) / f"{lines}.jsonl" for lines in (options.lines, options.lines // 10)}
        for lines, path in logs.items():
            with path.open("wb") as file:
                file.writelines(orjson.dumps(record) + b"\n" for record in islice(records(), lines))
        large = logs[options.lines]
        runs = [(parse_seconds(large), *(ingest(path, n) for n, path in logs.items())) for _ in range(options.runs)]
        figures = {
            "parse_ratio": statistics.median(whole.seconds / parse for parse, whole, _ in runs),
            "peak_mb": max(whole.peak_mb for _, whole, _ in runs),
            "growth": statistics.median(whole.seconds / tenth.seconds for _, whole, tenth in runs),
            "lines": options.lines,
            "bytes_per_line": large.stat().st_size // options.lines,
            "parse_seconds": [round(parse, 2) for parse, _, _ in runs],
            "ingest_seconds": [round(whole.seconds, 2) for _, whole, _ in runs],
        }
    print(json.dumps(figures))


if __name__ == "__main__":
    main()
