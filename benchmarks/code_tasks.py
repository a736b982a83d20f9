"""HumanEval and MBPP as requests, with the first assert shown and the others hidden."""

import ast
import gzip
import json
import sys
from dataclasses import dataclass
from pathlib import Path

from mera.core.values import Json, digest


@dataclass(frozen=True)
class Task:
    id: str
    prompt: str
    solution: str
    tests: list[str]
    setup: str = ""


def read_tasks(data: Path) -> tuple[list[Task], list[Task]]:
    """The paper's 546 training tasks and its 582 held-out ones, each in a fixed order that is as good as random."""
    paths = data / "humaneval" / "HumanEval.jsonl.gz", data / "mbpp" / "mbpp.jsonl"
    if missing := [path for path in paths if not path.exists()]:
        sys.exit(
            f"{missing[0]} is missing. docs/reference/benchmarks.md gives its source; name its folder with --data."
        )
    with gzip.open(paths[0], "rt", encoding="utf-8") as file:
        human = {int(row["task_id"].split("/")[1]): _humaneval(row) for row in map(json.loads, file)}
    with paths[1].open(encoding="utf-8") as file:
        mbpp = {row["task_id"]: _mbpp(row) for row in map(json.loads, file)}
    train = [*(task for n, task in human.items() if n % 2 == 0), *(mbpp[n] for n in range(511, 975))]
    held_out = [*(task for n, task in human.items() if n % 2), *(mbpp[n] for n in range(11, 511))]
    return sorted(train, key=lambda task: digest(task.id)), sorted(held_out, key=lambda task: digest(task.id))


def hidden_tests(tasks: list[Task]) -> list[Json]:
    """Two tasks of MBPP have the same prompt, and get the tests of both."""
    records: dict[str, Json] = {}
    for task in tasks:
        records.setdefault(task.prompt, {"prompt": task.prompt, "setup": task.setup, "tests": []})["tests"] += (
            task.tests
        )
    return list(records.values())


def _mbpp(row: Json) -> Task:
    first, *others = row["test_list"]
    # An assert that needs the set-up can't be run as a check. Indented, it is shown and not run.
    shown = f"  {first}" if row["test_setup_code"] else first
    solution = "\n".join(line.rstrip() for line in row["code"].splitlines()).strip()
    return Task(f"mbpp {row['task_id']}", f"{row['text']}\n{shown}", solution, others, row["test_setup_code"])


def _humaneval(row: Json) -> Task:
    name, program = row["entry_point"], ast.parse(row["test"])
    (check,) = (node for node in program.body if isinstance(node, ast.FunctionDef) and node.name == "check")
    asserts = [node for node in check.body if isinstance(node, ast.Assert) and "candidate" in _names(node)]
    # A few tasks test only in a loop, or have one assert. They get no check, so that they keep their grade.
    first = next((node for node in asserts[:-1] if _names(node) <= {"candidate", "abs", "tuple", "set"}), None)
    shown = ""
    if first:
        check.body.remove(first)
        shown = "\n" + ast.unparse(ast.Assert(first.test)).replace("candidate(", f"{name}(")
    prompt = f"Complete this function.\n```python\n{row['prompt'].strip()}\n```{shown}"
    solution = _without_docstrings(row["prompt"] + row["canonical_solution"])
    return Task(row["task_id"], prompt, solution, [f"{ast.unparse(program)}\ncheck({name})"])


def _names(node: ast.AST) -> set[str]:
    return {child.id for child in ast.walk(node) if isinstance(child, ast.Name)}


def _without_docstrings(source: str) -> str:
    tree = ast.parse(source)
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef) and ast.get_docstring(node) and node.body[1:]:
            del node.body[0]
    return ast.unparse(tree)
