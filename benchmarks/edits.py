"""A champion meets an edit of its prompt, on public logs.

The edits are synthetic. After the harmless one the recorded answers stand. After the other, one label that the
champion knows is renamed in them.
"""

import argparse
import gzip
import json
import os
import random
import shutil
import tempfile
from collections import Counter
from pathlib import Path

from benchmarks.running import run_mera
from mera.core.values import Json

_BEFORE = {"banking77": 2400, "clinc150": 10_000}
_STEP = 400
_UNSEEN = 0.2


def edited(record: Json, sentence: str, renamed: tuple[str, str] = ("", "")) -> str:
    record = json.loads(json.dumps(record))
    system, message = record["request"]["messages"][0], answer_in(record)
    system["content"] = f"{sentence} {system['content']}"
    message["content"] = renamed[1] if message["content"] == renamed[0] else message["content"]
    return json.dumps(record) + "\n"


def answer_in(record: Json) -> Json:
    message: Json = record["response"]["choices"][0]["message"]
    return message


def with_merged_labels(records: list[Json]) -> tuple[list[str], int]:
    """The harmful edit's lines, and how many answers it changed."""
    (first, count), (second, _) = Counter(answer_in(record)["content"] for record in records).most_common(2)
    return [edited(record, "Merge the two.", (first, second)) for record in records], count


def follow(folder: Path, lines: list[str]) -> Json:
    """Until the proof is settled or the log ends."""
    for start in range(0, len(lines), _STEP):
        (path := folder / f"after-{start}.jsonl").write_text("".join(lines[start : start + _STEP]))
        run_mera("-C", folder, "ingest", path)
        run_mera("-C", folder, "canary", "check")
        (edit,) = run_mera("-C", folder, "status").result["edits"]
        if edit["stage"] != "proving":
            break
    return {"stage": edit["stage"], "calls_sent": edit["calls"], "text": edit["text"], **edit["proof"]}


def measure(records: list[Json], before: int, scratch: Path) -> Json:
    old, new, folder = records[:before], records[before:], scratch / "champion"
    run_mera("init", folder)
    (path := folder / "before.jsonl").write_text("".join(json.dumps(record) + "\n" for record in old))
    report = run_mera("-C", folder, "cycle", "--quick", path).result["report"]
    run_mera("-C", folder, "promote", 1)
    harmless = [edited(record, "Be careful.") for record in new]
    harmful, count = with_merged_labels(new)
    figures = {"champion": {key: report[key] for key in ("served_share", "false_accept_rate")}}
    figures["harmless"] = follow(shutil.copytree(folder, scratch / "harmless"), harmless)
    figures["harmful"] = follow(after := shutil.copytree(folder, scratch / "harmful"), harmful)
    figures["harmful"]["changed_share"] = count / len(new)
    (path := after / "all.jsonl").write_text("".join(harmful))
    cycle = run_mera("-C", after, "cycle", "--quick", path).result["report"]
    run_mera("init", scratch / "anew")
    anew = run_mera("-C", scratch / "anew", "cycle", "--quick", path).result["report"]
    for name, one in (("next_cycle", cycle), ("cycle_without_old_calls", anew)):
        figures[name] = {key: one[key] for key in ("verdict", "served_share", "false_accept_rate", "slices")}
    return figures


def on_unseen_calls(records: list[Json], before: int, seed: int, folder: Path) -> Json:
    """A cycle after the harmful edit, on a shuffled log, scored on far more calls than its report split has."""
    unseen = round(_UNSEEN * len(records))
    drawn = random.Random(seed).sample(records, len(records))
    drawn = [one | {"timestamp": place["timestamp"]} for one, place in zip(drawn, records, strict=True)]
    old, (new, _) = drawn[: before - unseen], with_merged_labels(drawn[before - unseen :])
    run_mera("init", folder)
    (log := folder / "log.jsonl").write_text("".join([*(json.dumps(one) + "\n" for one in old), *new[:-unseen]]))
    (rest := folder / "rest.jsonl").write_text("".join(new[-unseen:]))
    report = run_mera("-C", folder, "cycle", "--quick", log).result["report"]
    scores = run_mera("-C", folder, "replay", 1, rest).result
    figures = {key: scores[key] for key in ("served_share", "false_accept_rate", "slices")}
    return figures | {"verdict": report["verdict"], "notes": report["notes"]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=Path("../shared/data"))
    parser.add_argument("--only", nargs="+", choices=_BEFORE, default=list(_BEFORE))
    parser.add_argument("--draws", type=int, help="Instead, score the cycle after the harmful edit on unseen calls.")
    os.environ.setdefault("MERA_PRICES__MODEL", "gpt-4o")  # People labelled clinc150, so it names no priced model.
    os.environ["MERA_SERVICES__IN_PROCESS"] = "true"  # Nothing here is timed.
    arguments, results = parser.parse_args(), {}
    for name in arguments.only:
        with gzip.open(arguments.data / "real" / f"{name}.jsonl.gz") as file:
            records, before = [json.loads(line) for line in file], _BEFORE[name]
        with tempfile.TemporaryDirectory() as scratch:
            if arguments.draws:
                seeds = range(arguments.draws)
                results[name] = {"draws": [on_unseen_calls(records, before, n, Path(scratch, str(n))) for n in seeds]}
            else:
                results[name] = measure(records, before, Path(scratch))
        print(json.dumps({name: results[name]}), flush=True)
    print(json.dumps(results))


if __name__ == "__main__":
    main()
