"""One cycle on the SNIPS log, with the decoder as its only student and 40 minutes of training."""

import argparse
import json
import os
import sys
import tempfile
from pathlib import Path

from benchmarks.running import cycle_figures, run_mera
from mera.core.values import Json


def run_on_snips(description: str | None, settings: dict[str, str], *options: object) -> tuple[Json, Json]:
    """The figures and the report of `mera cycle OPTIONS`."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--data", type=Path, default=Path("../shared/data"))
    parser.add_argument("--keep", type=Path, help="A new folder in which to keep the workload.")
    arguments = parser.parse_args()
    log = arguments.data / "snips" / "traces.jsonl.gz"
    if not log.exists():
        sys.exit(f"{log} is missing. docs/reference/benchmarks.md says how to make it; name its folder with --data.")
    os.environ.update(settings, MERA_CASCADE__TIERS="experiences,decoder")
    os.environ.setdefault("MERA_PRICES__MODEL", "gpt-4o")  # People wrote the labels, so the log's model has no price.
    with tempfile.TemporaryDirectory() as scratch:
        folder = arguments.keep or Path(scratch) / "snips"
        run_mera("init", folder)
        ingest = run_mera("-C", folder, "ingest", log.resolve())
        cycle = run_mera("-C", folder, "cycle", *options)
    return cycle_figures(cycle) | {"ingest_seconds": ingest.seconds}, cycle.result["report"]


def main() -> None:
    print(json.dumps(run_on_snips(__doc__, {"MERA_TRAIN__MAX_MINUTES": "40"})[0]))


if __name__ == "__main__":
    main()
