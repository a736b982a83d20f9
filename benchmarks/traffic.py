"""`mera ingest` and `mera cycle --quick` with default settings, on public logs, and two peers on one of them."""

import argparse
import gzip
import json
import os
import random
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import closing
from functools import partial
from http.client import HTTPConnection
from itertools import product
from pathlib import Path

import numpy as np

from benchmarks.running import free_port, memory_mb, run_mera, serving
from benchmarks.traffic_hosted import hosted_cycle
from mera.core.values import Json, file_digest
from mera.gate.replay import Grading
from mera.lake.splits import split_of
from mera.lake.tapes import named_tape
from mera.tiers.encoder.passages import PassageReader
from mera.tiers.encoder.pretrained import FROZEN
from mera.tiers.encoder.vectors import TextEncoder, open_tokenizer
from mera.workload.folder import Workload
from mera.workload.runs import recent_runs

LOGS = {name: f"real/{name}.jsonl.gz" for name in ("banking77", "clinc150", "sgd", "workbench")}
LOGS |= {"snips": "snips/traces.jsonl.gz", "tau_airline": "real/tau-airline.jsonl.gz"}
LOGS |= dict.fromkeys(("banking77_1000", "banking77_labelled", "banking77_shuffled"), LOGS["banking77"])
LOGS |= dict.fromkeys(("gsm8k", "gsm8k_5_points", "gsm8k_labelled"), "real/gsm8k.jsonl.gz")
LOGS |= {"clinc150_x10": LOGS["clinc150"]}
_TIMED = ("banking77", "clinc150", "sgd", "snips")
PEERS = ("jevstiller==0.5.3", "tracer-llm==0.3.3")
_TIMED_REQUESTS = 300
_LEARNING = ("Embedding", "Fitting a linear head", "Training the tagger", "Fine-tuning")
"""The stages that are no overhead. Imports, the export, the answers' shapes, the router and replay all are."""
_OPENINGS = ("", "hey ", "okay ", "so ", "well ", "hi ", "now ", "um ", "right ", "listen ")
_GROWING = ("minutes", "cycle_seconds", "overhead_seconds", "peak_mb")


def cycle_on(log: Path, folder: Path, cache: Path | None = None) -> Json:
    run_mera("init", folder)
    if cache:
        shutil.copytree(cache, Workload.open(folder).replays)
    ingest = run_mera("-C", folder, "ingest", log)
    cycle = run_mera("-C", folder, "cycle", "--quick", every_seconds=0.5)
    (run,) = recent_runs(Workload.open(folder))
    learning = sum((stage.updated - stage.started).total_seconds() for stage in run.stages if stage.name in _LEARNING)
    return figures_of(cycle.result["report"]) | {
        "minutes": (ingest.seconds + cycle.seconds) / 60,
        "cycle_seconds": cycle.seconds,
        "overhead_seconds": cycle.seconds - learning,
        "peak_mb": cycle.peak_mb,
    }


def figures_of(report: Json) -> Json:
    return {
        "verdict": report["verdict"],
        "proven_margin": report["proven_margin"],
        "more_conversations": report["more_conversations"],
        "served_share": report["served_share"],
        "drop": report["teacher_quality"] - report["quality"],
        "cost_ratio": report["cost_ratio"],
        "calls": report["slices"],
        "tiers": {name: tier["share"] for name, tier in report["tiers"].items()},
        "content_hash": report["content_hash"],
    }


def first_thousand(log: Path, folder: Path) -> Json:
    """Its report split has only 100 calls, so the figures are on the rest of the log, which it never ingested."""
    with gzip.open(log) as file:
        lines = file.readlines()
    folder.mkdir(parents=True)
    (first := folder / "first.jsonl").write_bytes(b"".join(lines[:1000]))
    (rest := folder / "rest.jsonl").write_bytes(b"".join(lines[1000:]))
    figures, unseen = cycle_on(first, folder), run_mera("-C", folder, "replay", 1, rest).result
    on_report = {"on_report_split": {key: figures[key] for key in ("served_share", "drop", "calls")}}
    return (
        figures
        | on_report
        | {key: unseen[key] for key in ("served_share", "drop", "cost_ratio")}
        | {"calls": unseen["slices"]}
    )


def with_labels(log: Path, folder: Path) -> Json:
    """Only the calls that `mera labels todo` names in the gate split get a label before the verdict."""
    figures, truth = cycle_on(log, folder), log.with_name("banking77.labels.jsonl.gz")
    with gzip.open(truth) as file:
        answers = {named_tape(row["tape_id"]): row["answer"] for row in map(json.loads, file)}
    asked = run_mera("-C", folder, "labels", "todo", todo := folder / "todo.jsonl")
    rows = [row for row in map(json.loads, todo.read_bytes().splitlines()) if row["split"] == "gate"]
    todo.write_text("".join(json.dumps(row | {"answer": answers[row["tape_id"]]}) + "\n" for row in rows))
    steps = [asked, run_mera("-C", folder, "labels", "import", todo), judged := run_mera("-C", folder, "judge", 1)]
    run_mera("-C", folder, "labels", "import", truth)  # Only now, to measure that version's accuracy.
    with gzip.open(log) as file:
        held_out = (line for line in file if split_of(named_tape(json.loads(line)["conversation_id"])) == "report")
        (unseen := folder / "report.jsonl").write_bytes(b"".join(held_out))
    scores = run_mera("-C", folder, "replay", judged.result["version"], unseen).result
    measured = {key: scores[key] for key in ("served_share", "drop", "cost_ratio", "accuracy", "teacher_accuracy")}
    minutes = figures["minutes"] + sum(step.seconds for step in steps) / 60
    return figures_of(judged.result["report"]) | measured | {"labels_needed": len(rows), "minutes": minutes}


def shuffled(log: Path, folder: Path) -> Json:
    """Each request gets another's answer, so there is nothing to learn."""
    with gzip.open(log) as file:
        records = [json.loads(line) for line in file]
    answers = random.Random(0).sample([record["response"] for record in records], len(records))
    folder.mkdir(parents=True)
    lines = (json.dumps(record | {"response": answer}) + "\n" for record, answer in zip(records, answers, strict=True))
    (path := folder / "log.jsonl").write_text("".join(lines))
    return cycle_on(path, folder)


def ten_times(log: Path, folder: Path) -> Json:
    """Synthetic. Each copy opens its requests with another word, so no text, id or time repeats."""
    with gzip.open(log) as file:
        lines = file.readlines()
    folder.mkdir(parents=True)
    seen = set[str]()
    with gzip.open(path := folder / "log.jsonl.gz", "wt", compresslevel=1) as file:
        for number, (opening, line) in enumerate(product(_OPENINGS, lines)):
            message = (record := json.loads(line))["request"]["messages"][-1]
            message["content"] = opening + message["content"]
            while message["content"] in seen:
                message["content"] += " thanks"
            seen.add(message["content"])
            record["timestamp"] += number // len(lines)
            record["response"]["id"] += f"-{number}"
            file.write(json.dumps(record) + "\n")
    return cycle_on(path, folder)


def with_hosted_models(log: Path, folder: Path, margin: float = 0.02, labelled: bool = False) -> Json:
    report, seconds = hosted_cycle(log, folder, margin, labelled=labelled)
    gate = (
        {key: report["gate"]["decision"]["chosen"][key] for key in ("cost_ratio", "drop")}
        if report["served_share"]
        else {}
    )
    more = {key: report[key] for key in ("accuracy", "teacher_accuracy")} | {"on_gate_split": gate}
    return figures_of(report) | more | {"minutes": seconds / 60, "dollars_spent": report["hosted_spend"]["dollars"]}


_WAYS: dict[str, Callable[[Path, Path], Json]] = {
    "banking77_1000": first_thousand,
    "banking77_labelled": with_labels,
    "banking77_shuffled": shuffled,
    "clinc150_x10": ten_times,
    "gsm8k": with_hosted_models,
    "gsm8k_5_points": partial(with_hosted_models, margin=0.05),
    "gsm8k_labelled": partial(with_hosted_models, labelled=True),
}


def tool_calls(workload: Workload, content_hash: str) -> Json:
    """Of the report split's calls that the teacher answered with a tool call."""
    slices = [one for one in workload.dataset(workload.snapshot()).splits["report"] if one.output.tool_calls]
    if not slices:
        return {}
    loader = workload.loader()
    with loader.opened(loader.read(workload.states / content_hash)) as cascade:
        outcomes = Grading(cascade.state.verifiers.grade()).replay(cascade, slices, "")
    return {
        "tool_call_share": statistics.mean(outcome.served for outcome in outcomes),
        "tool_calls_served_right": statistics.mean(outcome.served and outcome.right for outcome in outcomes),
    }


def through_the_gateway(workload: Workload) -> Json:
    """One worker on one core. Each request is new to it, so no vector is remembered."""
    run_mera("-C", workload.root, "promote", 1)
    slices = workload.dataset(workload.snapshot()).splits["report"][:_TIMED_REQUESTS]
    upstream, port, core = free_port(), free_port(), max(os.sched_getaffinity(0))
    settings = {"MERA_TEACHER__BASE_URL": f"http://127.0.0.1:{upstream}/v1", "MERA_GATEWAY__HOLDOUT": "0"}
    command = ["taskset", "-c", core, sys.executable, "-m", "mera", "-C", workload.root, "serve", "--port", port]

    def timed(connection: HTTPConnection, body: Json) -> tuple[float, str | None]:
        sent, started = json.dumps(body), time.perf_counter()
        connection.request("POST", "/v1/chat/completions", sent, {"Content-Type": "application/json"})
        (response := connection.getresponse()).read()
        return (time.perf_counter() - started) * 1000, response.headers["x-mera-tier"]

    with (
        serving([sys.executable, "-m", "benchmarks.load", upstream], upstream),
        serving([*command, "--workers", 1], port, "/healthz", settings) as gateway,
        closing(HTTPConnection("127.0.0.1", port)) as connection,
    ):
        time.sleep(5)  # Its supervisor is still importing MLflow, on the same core.
        # A call for a model that the gate never saw takes the same way through the gateway, less the tiers.
        pairs = [
            (timed(connection, s.as_sent.body), timed(connection, s.as_sent.body | {"model": "x"})) for s in slices
        ]
        worker = max(gateway.children(recursive=True), key=lambda process: process.cpu_times().user)
        memory = {"gateway_mb": memory_mb(gateway), "worker_rss_mb": worker.memory_info().rss / 1e6}
    served = [(own, plain) for (own, tier), (plain, _) in pairs if tier == "encoder"]
    own, plain = (statistics.median(column) for column in zip(*served, strict=True))
    return {"served_median_ms": own, "passed_through_median_ms": plain} | memory


def beside_peers(log: Path, first: Workload, figures: Json, scratch: Path, venv: Path, draws: int) -> Json:
    """Other conversation ids give other splits. Each peer gets mera's vectors, and all but the report split."""
    if not (venv / "installed").exists():
        subprocess.run([sys.executable, "-m", "venv", venv], check=True)
        subprocess.run([venv / "bin/pip", "install", "--quiet", *PEERS], check=True, stdout=sys.stderr)
        (venv / "installed").touch()
    with gzip.open(log) as file:
        records = [json.loads(line) for line in file]
    own, files = [figures], [_vectors(first, scratch / "0.npz")]
    os.environ["MERA_SERVICES__IN_PROCESS"] = "true"  # These are not timed.
    for draw in range(1, draws):
        renamed = (one | {"conversation_id": f"{draw} {one['conversation_id']}"} for one in records)
        (path := scratch / f"{draw}.jsonl").write_text("".join(json.dumps(one) + "\n" for one in renamed))
        own.append(cycle_on(path, scratch / str(draw), first.replays))
        files.append(_vectors(Workload.open(scratch / str(draw)), scratch / f"{draw}.npz"))
    script = [venv / "bin/python", "-P", Path(__file__).with_name("traffic_peers.py"), *files]
    theirs = json.loads(subprocess.run(script, check=True, stdout=subprocess.PIPE).stdout.splitlines()[-1])
    ours = {key: statistics.mean(one[key] for one in own) for key in ("served_share", "drop")}
    return {"draws": draws, "mera": ours | {"each": [one["served_share"] for one in own]}, **theirs}


def _vectors(workload: Workload, path: Path) -> Path:
    (folder,) = workload.replays.glob("encoder-*")
    tokenizer, arrays = open_tokenizer(folder), {}
    encoder = TextEncoder(folder / FROZEN, tokenizer, file_digest(folder / "frozen.weights"), workload.replays)
    for split, slices in workload.dataset(workload.snapshot()).splits.items():
        texts = [PassageReader(tokenizer).read(slice.request, ())[-1].tokens for slice in slices]
        vectors = encoder.encode(texts, by_token=False)
        rows = np.array([vectors[text][0] for text in texts], np.float32)
        arrays[f"{split}_vectors"] = rows / np.linalg.norm(rows, axis=1, keepdims=True)
        arrays[f"{split}_labels"] = np.array([slice.output.content for slice in slices])
    np.savez(path, **arrays)
    return path


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=Path("../shared/data"))
    parser.add_argument("--log", action="append", choices=LOGS, help="Only this one. It may be repeated.")
    parser.add_argument("--cycles-only", action="store_true", help="Leave out the gateway and the peers.")
    parser.add_argument("--draws", type=int, default=3, help="Of the splits, beside the peers. 0 leaves them out.")
    parser.add_argument("--venv", type=Path, default=Path("build/traffic-peers"), help="Where the peers are installed.")
    parser.add_argument("--keep", type=Path, help="A new folder in which to keep the workloads.")
    options, results = parser.parse_args(), {}
    logs = {name: (options.data / LOGS[name]).resolve() for name in options.log or LOGS}
    if missing := [str(log) for log in logs.values() if not log.exists()]:
        sys.exit(
            f"{missing[0]} is missing. docs/reference/benchmarks.md says where it is from; name its folder with --data."
        )
    with tempfile.TemporaryDirectory() as scratch:
        root = (options.keep or Path(scratch)).resolve()
        for name, log in logs.items():
            os.environ.pop("MERA_PRICES__MODEL", None)
            if name in ("clinc150", "clinc150_x10", "sgd", "snips"):  # People wrote their answers, which have no price.
                os.environ["MERA_PRICES__MODEL"] = "gpt-4o"
            results[name] = figures = _WAYS.get(name, cycle_on)(log, root / name)
            workload = Workload.open(root / name)
            content_hash = figures.pop("content_hash")
            figures |= tool_calls(workload, content_hash) if name not in _WAYS else {}
            if figures["verdict"] == "admitted" and name in _TIMED and not options.cycles_only:
                with tempfile.TemporaryDirectory() as copy:  # The gateway's calls must not join the log.
                    figures |= through_the_gateway(Workload.open(shutil.copytree(root / name, Path(copy, name))))
            print(name, json.dumps(figures), file=sys.stderr, flush=True)
        if options.draws and not options.cycles_only and (log := logs.get("banking77")):
            os.environ.pop("MERA_PRICES__MODEL", None)
            first, venv = Workload.open(root / "banking77"), options.venv.resolve()
            results["peers"] = beside_peers(log, first, results["banking77"], Path(scratch), venv, options.draws)
    if "banking77" in results:
        results["overhead_seconds"] = results["banking77"]["overhead_seconds"]
    if "clinc150" in results and "clinc150_x10" in results:
        results["growth"] = {key: results["clinc150_x10"][key] / results["clinc150"][key] for key in _GROWING}
    print(json.dumps(results))


if __name__ == "__main__":
    main()
