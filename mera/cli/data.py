"""Commands that set a workload up, and fill, read and empty its lake."""

import shlex
from collections import Counter
from dataclasses import asdict
from pathlib import Path

import click

from mera.cli.session import Session, command
from mera.cli.text import forgetting_text, inspection_text, table_text
from mera.core.errors import InputError


@command("init my-agent")
@click.argument("folder", metavar="[DIR]", default=".", type=click.Path(path_type=Path))
def init(session: Session, folder: Path) -> None:
    """Write a short mera.toml that works unedited."""
    from mera.workload.folder import SETTINGS_FILE

    session.folder /= folder
    path = session._create().folder / SETTINGS_FILE
    session.show({"path": str(path)}, f"Wrote {path}.", "ingest YOUR_TRACES")


@command("ingest traces/")
@click.argument("paths", metavar="PATH...", nargs=-1, required=True)
@click.option("--format", metavar="NAME", help="Read every file as this format, rather than recognise it.")
@click.option("--column", "columns", metavar="FIELD=NAME", multiple=True, help="Map a table's column. Repeatable.")
def ingest(session: Session, paths: tuple[str, ...], format: str | None, columns: tuple[str, ...]) -> None:
    """Add recorded calls to the workload, from files, folders, globs, s3:// or mlflow://EXPERIMENT."""
    mapped = {field: name for field, _, name in (column.partition("=") for column in columns)}
    result = session.ingest(*paths, format=format, columns=mapped)
    if result.slices or result.duplicates or result.feedback:
        session.show(asdict(result), result.text(session.command), "inspect")
    else:
        advice = "No call was stored. docs/reference/formats.md says what a log must hold."
        session.show(asdict(result), f"{result.text(session.command)}\n{advice}", "ingest YOUR_TRACES")


@command("-C my-agent inspect")
def inspect(session: Session) -> None:
    """Show what each prompt costs, the most that could be saved, and the next step, before any training."""
    found = session.inspect()
    session.show(asdict(found), inspection_text(found), found.command)


@command('sql "SELECT model, count(*) FROM slices GROUP BY model"')
@click.argument("query")
def sql(session: Session, query: str) -> None:
    """Run read-only SQL on slices (the calls), steps, signatures, feedback, labels, audits and quarantine."""
    from mera.lake.queries import query as run_query

    with session.workload() as workload:
        rows = run_query(workload.snapshot("if needed"), query)
    session.show(rows, "" if session.json else table_text(rows))


@command("export train.jsonl")
@click.argument("file", type=click.Path(path_type=Path, dir_okay=False))
@click.option("--split", type=click.Choice(["train", "calibrate", "gate", "report", "all"]), default="train")
@click.option("--signature", "signatures", metavar="ID", multiple=True, help="Only this signature. Repeatable.")
def export(session: Session, file: Path, split: str, signatures: tuple[str, ...]) -> None:
    """Write the teacher's complete answers as fine-tuning JSONL. The default split is train."""
    from mera.core.stored import atomic
    from mera.core.values import dumps
    from mera.lake.export import examples
    from mera.lake.splits import HELD_OUT
    from mera.verify.safety import Rules

    written = 0
    left_out: Counter[str] = Counter()
    with session.workload() as workload, atomic(file) as temporary, temporary.open("w", encoding="utf-8") as out:
        splits, rules = ("train", *HELD_OUT) if split == "all" else (split,), Rules(workload.settings.safety.rules)
        for example in examples(workload.snapshot(), splits, signatures, rules):
            if isinstance(example, str):
                left_out[example] += 1
            else:
                out.write(dumps(example) + "\n")
                written += 1
        if not written:
            raise InputError(f"No complete answer matches --split {split}. `mera inspect` shows what the lake holds.")
    lines = [f"Wrote {written:,} examples to {file}.", *(f"Left out {n:,}: {why}." for why, n in left_out.items())]
    if split == "train":
        lines.append("The held-out splits were kept back, so that they can still judge a model. --split all adds them.")
    session.show({"path": str(file), "examples": written, "left_out": left_out}, "\n".join(lines))


@command("forget --until 2025-01-01 --dry-run")
@click.argument("tapes", metavar="[TAPE]...", nargs=-1)
@click.option(
    "--tape", "more", metavar="TAPE", multiple=True, help="A conversation: its tape_id, or your own id for it."
)
@click.option("--since", metavar="TIME", help="Calls at or after this time (UTC unless it has a zone).")
@click.option("--until", metavar="TIME", help="Calls before this time.")
@click.option("--quarantine", is_flag=True, help="Everything in quarantine.")
@click.option("--dry-run", is_flag=True, help="Only say what would go.")
def forget(
    session: Session,
    tapes: tuple[str, ...],
    more: tuple[str, ...],
    since: str | None,
    until: str | None,
    quarantine: bool,
    dry_run: bool,
) -> None:
    """Remove conversations or a time range for good, and list the versions that were trained on them."""
    from mera.ingest.times import time_range
    from mera.lake.forget import Selection
    from mera.maintenance.forgetting import forget_in

    selection = Selection(tapes + more, time_range(since, until), quarantine)
    if selection == Selection():
        raise InputError("Name a conversation, a time range with --since and --until, or --quarantine.")
    with session.workload() as workload:
        result = forget_in(workload, selection, dry_run=dry_run)
    if not (result.slices or result.quarantined or result.feedback):
        then = "tape list"
    elif dry_run:
        times = [word for pair in (("--since", since), ("--until", until)) if pair[1] for word in map(str, pair)]
        named = [f"--tape={name}" if name.startswith("-") else name for name in selection.tapes]
        then = shlex.join(["forget", *named, *times, *["--quarantine"] * quarantine])
    else:
        then = "cycle" if result.states else "inspect"
    session.show(asdict(result), forgetting_text(result), then)
