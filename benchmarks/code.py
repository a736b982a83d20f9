"""The MERA paper's protocol on its HumanEval and MBPP split, through the real `mera cycle`."""

import argparse
import json
import os
import sys
import tempfile
from itertools import count
from pathlib import Path

from benchmarks.code_tasks import Task, hidden_tests, read_tasks
from benchmarks.running import cycle_figures, run_mera
from mera.core.chat import Reply, Request
from mera.core.values import Json
from mera.ingest.identity import named_tape
from mera.lake.splits import LEAST_SHARE, MOST_SHARE, split_of
from mera.models.pinning import CPU_STUDENT
from mera.workload.folder import Workload
from mera.workload.teachers import teacher_for

SYSTEM = "Write the Python function that the user asks for. Reply with the code alone, in one block."
SETTINGS = """
[cascade]
tiers = ["experiences", "decoder"]
[student]
model = {student}
max_answer_tokens = {answer_tokens}
[verify]
python_tests = "tests.jsonl"
python_seconds = {seconds}
[skills]
max_tokens = {skill_tokens}
effect_slices = 12
[train]
max_minutes = {minutes}
epochs = 3
batch_size = {batch_size}
learning_rate = 1e-4
[grpo]
max_minutes = {grpo_minutes}
temperature = 0.8
kl = 0.001
[cycles]
rate_decay = 0.5
[gate]
max_quality_drop = {margin}
share = {gate_share}
arm_slices = 1000
"""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=Path("../shared/data"))
    parser.add_argument("--keep", type=Path, help="A folder in which to keep the workload.")
    parser.add_argument("--student", default=CPU_STUDENT)
    parser.add_argument("--teacher", help="A model at MERA_TEACHER__BASE_URL. Unset: the reference solutions.")
    parser.add_argument("--full", action="store_true", help="The paper's size: every task, and four cycles with GRPO.")
    parser.add_argument("--held-out", type=int, default=100, help="Without --full, how many tasks to score on.")
    parser.add_argument("--cycles", type=int)
    parser.add_argument("--minutes", type=float, help="Of SFT, in each cycle.")
    arguments = parser.parse_args()
    if arguments.teacher and not arguments.keep:
        parser.error("--teacher needs --keep, so that a second try finds the answers that were paid for.")
    if not arguments.teacher:  # People wrote the solutions, so the log's model has no price.
        os.environ.setdefault("MERA_PRICES__MODEL", "gpt-4o")
    full = arguments.full
    train, held_out = read_tasks(arguments.data)
    # The paper has no gate, and tunes its threshold on a fifth of the training tasks. Here they choose and gate.
    fifth = len(train) // 5 if full else 56
    splits = {
        "calibrate": train[: fifth // 2],
        "gate": train[fifth // 2 : fifth],
        "train": train[fifth:],
        "report": held_out if full else held_out[: arguments.held_out],
    }
    settings = SETTINGS.format(
        student=json.dumps(arguments.student),
        answer_tokens=512 if full else 192,
        seconds=10 if full else 3,
        skill_tokens=1000 if full else 200,
        minutes=arguments.minutes or (30 if full else 7),
        batch_size=16 if full else 8,
        grpo_minutes=30 if full else 0,
        margin=0.1 if full else 0.15,
        gate_share=LEAST_SHARE if full else MOST_SHARE,  # Above the least, the gate takes training tasks too.
    )
    with tempfile.TemporaryDirectory() as scratch:
        folder = arguments.keep or Path(scratch) / "code"
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "mera.toml").write_text(settings)
        _write_lines(folder / "tests.jsonl", hidden_tests([*train, *held_out]))
        _write_lines(folder / "log.jsonl", _log(folder, splits, arguments.teacher))
        cycle = run_mera("-C", folder, "cycle", "log.jsonl", "--cycles", arguments.cycles or (4 if full else 1))
    print(json.dumps(cycle_figures(cycle) | _figures(cycle.result["report"])))


def _log(folder: Path, splits: dict[str, list[Task]], model: str | None) -> list[Json]:
    teacher = None
    if model:
        os.environ["MERA_SKILLS__DISTIL"] = "true"
        if not (teacher := teacher_for(Workload.open(folder))):
            sys.exit("Set MERA_TEACHER__BASE_URL and MERA_TEACHER__MAX_DOLLARS, or MERA_TEACHER__LOCAL_MODEL.")
    records = []
    for split, tasks in splits.items():
        for task in tasks:
            messages = [{"role": "system", "content": SYSTEM}, {"role": "user", "content": task.prompt}]
            body = {"model": model or "reference", "messages": messages}
            answer = teacher.ask(Request(body)) if teacher else None
            reply = answer.reply if answer else Reply(f"```python\n{task.solution}\n```")
            finish = "length" if answer and answer.defect else "stop"
            response = {"choices": [{"message": reply.to_message(), "finish_reason": finish}]}
            records.append({"request": body, "response": response, "conversation_id": _tape_in(split, task)})
    return records


def _tape_in(split: str, task: Task) -> str:
    """A tape's id decides its split, and the paper fixes each task's."""
    return next(name for n in count() if split_of(named_tape(name := f"{task.id} {n}")) == split)


def _figures(report: Json) -> Json:
    analysis = report["analysis"]
    arms, cascade = analysis["arms"], analysis["baselines"]["verifier_cascade"]
    return {
        **{name: estimate["value"] for name, estimate in arms["accuracy"].items()},
        # The paper serves whatever passes the check, and so is what this figure is about.
        "false_accept_rate": cascade["false_accept_rate"]["value"],
        "gated_false_accept_rate": report["false_accept_rate"],
        "tasks": {split: facts["calls"] for split, facts in report["splits"].items()},
        "arms": arms,
        "verifier_cascade": cascade,
    }


def _write_lines(path: Path, records: list[Json]) -> None:
    path.write_text("".join(json.dumps(record) + "\n" for record in records), encoding="utf-8")


if __name__ == "__main__":
    main()
