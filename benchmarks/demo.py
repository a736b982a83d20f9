"""The demo's time, memory and result."""

import json
import tempfile
from pathlib import Path

from benchmarks.running import cycle_figures, run_mera


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        print(json.dumps(cycle_figures(run_mera("demo", Path(scratch) / "demo"))))


if __name__ == "__main__":
    main()
