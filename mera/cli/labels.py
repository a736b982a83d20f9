"""Commands that bring true answers in, and say which calls are worth one."""

import csv
import shlex
import textwrap
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING

import click

from mera.cli.session import Session, command
from mera.cli.text import table_text
from mera.core.chat import text_of
from mera.core.errors import InputError, MeraError, brief
from mera.core.values import Json, counted, dumps

if TYPE_CHECKING:
    from mera.workload.folder import Workload

_FILE = click.Path(path_type=Path, dir_okay=False)
_LISTED, _FLAWS_LISTED, _REQUEST_CHARS = 20, 5, 8000
_NOT_WRITTEN = (".xlsx", ".xls", ".ods", ".tsv", ".parquet", ".gz", ".zst")


@command("labels import labels-todo.csv")
@click.argument("paths", metavar="FILE...", nargs=-1, required=True)
def import_(session: Session, paths: tuple[str, ...]) -> None:
    """Add true answers from JSONL or a table, with `answer`, and `call_id` or `tape_id`."""
    from mera.ingest.labels import import_labels
    from mera.ingest.sources import find_sources

    with session.workload() as workload:
        workload.snapshot("if needed")
        sources = find_sources(session.locate(paths), any_suffix=True)
        found = import_labels(workload.lake, sources, workload.settings.privacy)
        others = {"unchanged": found.unchanged, "blank": found.blank, "for no call in the lake": found.unmatched}
        others["unreadable"] = found.unreadable
        counts = ", ".join([counted(found.labels, "new label"), *(f"{n:,} {why}" for why, n in others.items() if n)])
        lines = [f"{counts}.", *(f"{problem}." for problem in found.problems)]
        if not (found.labels or found.unchanged):
            step = "Ingest the calls first, or fill in the `answer` column."
            raise InputError("\n".join([*lines, f"No label was imported. {step}"]))
        unusable = _unusable(workload)
        step = "judge" if _could_be_judged_again(workload) else "cycle --quick"  # Only a cycle spends a look.
    for why, some in unusable.items():
        lines.append(f"{counted(len(some), 'label')} will not count, since {why}:")
        lines.append(textwrap.indent(table_text(some[:_FLAWS_LISTED]), "  "))
        lines += [f"  and {len(some) - _FLAWS_LISTED:,} more"] * (len(some) > _FLAWS_LISTED)
    if unusable:
        lines.append("Write each as the teacher would, and import it again.")
        lines.append("If they leave out fields on purpose, put those in verify.ignore_fields and run a new cycle.")
    numbers = {why: len(some) for why, some in unusable.items()}
    session.show(asdict(found) | {"unusable": numbers}, "\n".join(lines), step)


def _could_be_judged_again(workload: "Workload") -> bool:
    """A version keeps the grades that it was made with."""
    from mera.release.versions import open_version

    with suppress(MeraError):
        if workload.has_registry and not workload.settings.episodes.environment:
            _, state, report = open_version(workload, None)
            return bool(report.gate.points) and state.verifiers.ignore_fields == workload.settings.verify.ignore_fields
    return False


def _unusable(workload: "Workload") -> dict[str, list[Json]]:
    """The labels that don't count, by the reason."""
    from mera.ingest.labels import as_answer

    calls = [one for some in workload.dataset(workload.snapshot()).splits.values() for one in some]
    flaws = workload.unpaid_verifiers().label_flaws(calls)
    rows: dict[str, list[Json]] = {}
    for one in calls:
        if one.label and one.id in flaws:
            row = {"call_id": one.id, "answer": as_answer(one.label), "teacher": as_answer(one.output)}
            rows.setdefault(flaws[one.id], []).append(row)
    return rows


def _rows(workload: "Workload") -> list[Json]:
    from mera.ingest.labels import as_answer
    from mera.lake.labels import labels_in

    return [vars(one) | {"answer": as_answer(one.answer)} for one in labels_in(workload.snapshot("if needed"))]


@command("labels list")
def list_(session: Session) -> None:
    """Show the labels that stand."""
    with session.workload() as workload:
        rows = _rows(workload)
        if not rows:
            step = "labels todo" if workload.has_registry else "labels import FILE"
        else:
            step = "judge" if workload.has_registry and not workload.settings.episodes.environment else "cycle --quick"
    shown = [{key: row[key] for key in ("call_id", "split", "answer", "source")} for row in rows[:_LISTED]]
    splits = ", ".join(f"{n:,} in {split}" for split, n in Counter(row["split"] for row in rows).most_common())
    rest = " --json lists them all." * (len(rows) > _LISTED)
    text = f"{table_text(shown)}\n\n{counted(len(rows), 'label')}: {splits}.{rest}"
    session.show(rows, text if rows else "There are no labels.", step)


@command("labels export labels.csv")
@click.argument("file", default="labels.jsonl", type=_FILE)
def export(session: Session, file: Path) -> None:
    """Write the labels that stand, as JSONL, or as a table if FILE ends in .csv."""
    _require_new(file)
    with session.workload() as workload:
        rows = _rows(workload)
    _write(file, ("call_id", "tape_id", "answer"), rows)
    session.show({"path": str(file), "labels": len(rows)}, f"Wrote {counted(len(rows), 'label')} to {file}.")


@command("labels withdraw --source labels-todo.csv")
@click.argument("ids", metavar="[ID]...", nargs=-1)
@click.option("--source", "sources", metavar="FILE", multiple=True, help="All that came from this file. Repeatable.")
def withdraw(session: Session, ids: tuple[str, ...], sources: tuple[str, ...]) -> None:
    """Take back the labels of these calls or conversations."""
    from mera.lake.labels import withdraw as withdraw_labels

    if not (ids or sources):
        raise InputError("Name a call or a conversation by its id, or a file of labels with --source.")
    with session.workload() as workload:
        count = withdraw_labels(workload.lake, ids, sources)
    check = session.command("judge VERSION")
    text = f"Withdrew {counted(count, 'label')}. Verdicts stand. `{check}` shows if one still holds."
    session.show({"withdrawn": count}, text)


@command("labels todo --version 1")
@click.argument("file", default="labels-todo.csv", type=_FILE)
@click.option("--version", metavar="VERSION", help="By number or alias. The default is the newest.")
@click.option("--for-judge", is_flag=True, help="Instead, hosted models' free text to mark `pass` or `fail`.")
def todo(session: Session, file: Path, version: str | None, for_judge: bool) -> None:
    """Write the calls where a version and the teacher disagree as a table, with an empty `answer` column."""
    from mera.cycle.disagreements import disagreements
    from mera.ingest.labels import as_answer
    from mera.release.versions import open_registry

    _require_new(file)
    if for_judge:
        _todo_for_judge(session, file)
        return
    with session.workload() as workload:
        found = (registry := open_registry(workload)).version(version)
        calls = disagreements(workload, registry, found)
    rows: list[Json] = [
        {
            "call_id": one.slice.id,
            "tape_id": one.slice.tape_id,
            "split": one.split,
            "request": "\n".join(
                f"{message['role']}: {text_of(message) or dumps(message.get('tool_calls'))}"
                for message in one.slice.request.conversation
            )[-_REQUEST_CHARS:],
            "teacher": as_answer(one.slice.output),
            "state": as_answer(one.answer),
            "answer": "",
        }
        for one in calls
    ]
    _write(file, ("call_id", "tape_id", "split", "request", "teacher", "state", "answer"), rows)
    deciding = sum(one.split == "gate" for one in calls)
    text = (
        f"Wrote {counted(len(rows), 'call')} to {file}. The first {deciding:,} can change version {found.number}'s "
        "verdict, and the rest only its report.\nFill in `answer` from the top, as far as you like.\n"
        f"Next: {session.command(f'labels import {shlex.quote(str(file))}')}"
    )
    value = {"path": str(file), "version": found.number, "calls": len(rows), "gate_calls": deciding}
    session.show(value, text if rows else f"Version {found.number} has no unlabelled call on which it disagrees.")


def _todo_for_judge(session: Session, file: Path) -> None:
    from mera.cycle.hosted import answers_to_judge

    with session.workload() as workload:
        pairs = answers_to_judge(workload)
    rows = [
        {
            "label": "",
            "reply": reply.content,
            "key": (call.label or call.output).content,
            "request": dumps(call.request.messages),
        }
        for call, reply in pairs
    ]
    _write(file, ("label", "reply", "key", "request"), rows)
    setting = f"judge_examples = {dumps(str(file.resolve()))}"
    text = (
        f"Wrote {counted(len(rows), 'answer')} to {file}. In `label`, put pass where `reply` is as good as `key`, and "
        f"fail where it is not.\nThen add this under [verify] in mera.toml: {setting}"
    )
    session.show({"path": str(file), "calls": len(rows)}, text, "cycle --quick")


def _require_new(file: Path) -> None:
    if file.suffix.lower() in _NOT_WRITTEN:
        raise InputError(f"{file} names a kind of file that mera doesn't write. End the name in .csv or .jsonl.")
    if file.exists() and file.stat().st_size:
        raise InputError(f"{file} exists, and may hold answers that the lake lacks. Name another file, or delete it.")


def _write(file: Path, columns: Sequence[str], rows: Iterable[Json]) -> None:
    from mera.core.stored import atomic
    from mera.ingest.labels import as_cell

    is_table = file.suffix.lower() == ".csv"
    try:  # Without the byte-order mark, Excel misreads UTF-8.
        with atomic(file) as draft, draft.open("w", encoding="utf-8-sig" if is_table else "utf-8", newline="") as out:
            if is_table:
                csv.writer(out).writerows([columns, *([as_cell(row[name]) for name in columns] for row in rows)])
            else:
                out.writelines(dumps({name: row[name] for name in columns}) + "\n" for row in rows)
    except OSError as error:
        raise MeraError(f"{file} can't be written: {brief(error)}. Name another file.") from error


labels = click.Group(
    "labels",
    {"import": import_, "list": list_, "export": export, "withdraw": withdraw, "todo": todo},
    help="Grade the teacher and the state against true answers.",
)
