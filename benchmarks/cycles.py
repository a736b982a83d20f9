"""Up to four cycles on the SNIPS log, as a user would run them."""

import json

from benchmarks.snips import run_on_snips

# Without experiences, every gain is the learning loop's.
SETTINGS = {"MERA_TRAIN__MAX_MINUTES": "11", "MERA_ROUTING__MAX_SLICES": "700", "MERA_EXPERIENCES__ENABLED": "false"}


def main() -> None:
    figures, report = run_on_snips(__doc__, SETTINGS, "--cycles", 4)
    cycles = [
        {key: facts[key] for key in ("cycle", "accuracy", "cost", "forgotten", "chosen")}
        | {key: facts["training"][key] for key in ("examples_seen", "mix")}
        for facts in report["cycles"]
    ]
    for facts in cycles:
        print(json.dumps(facts))
    print(json.dumps(figures | {"cycles": cycles, "analysis": report["analysis"]}))


if __name__ == "__main__":
    main()
