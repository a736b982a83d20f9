"""One cycle on the SNIPS log, as a user would run it: 40 minutes of training, and otherwise the defaults."""

import argparse
import json
import os
import sys
import tempfile
from pathlib import Path

from benchmarks.running import cycle_figures, run_mera


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=Path("../shared/data"))
    parser.add_argument("--keep", type=Path, help="A new folder in which to keep the workload.")
    arguments = parser.parse_args()
    log = arguments.data / "snips" / "traces.jsonl.gz"
    if not log.exists():
        sys.exit(f"{log} is missing. docs/benchmarks.md says how to make it; name its folder with --data.")
    os.environ["MERA_TRAIN__MAX_MINUTES"] = "40"
    with tempfile.TemporaryDirectory() as scratch:
        folder = arguments.keep or Path(scratch) / "snips"
        run_mera("init", folder)
        ingest = run_mera("-C", folder, "ingest", log.resolve())
        cycle = run_mera("-C", folder, "cycle")
    print(json.dumps(cycle_figures(cycle) | {"ingest_seconds": ingest.seconds}))


if __name__ == "__main__":
    main()
