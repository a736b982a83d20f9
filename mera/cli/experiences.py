"""Commands that list, disable and share experiences."""

import shlex
import textwrap
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import click

from mera.cli.session import Session, command
from mera.cli.text import WIDTH
from mera.core.errors import InputError, MeraError, brief
from mera.core.values import Json, counted

if TYPE_CHECKING:
    from mera.skills.experiences import Experience
    from mera.workload.folder import Workload

_SHOWN = 50
_reason = click.option("--reason", default="", help="Why, for the history.")
_version = click.option("--version", metavar="VERSION", help="A number or an alias. The default is the newest.")


@command("skills list --version champion")
@_version
def list_(session: Session, version: str | None) -> None:
    """List a version's experiences, with their support, success rate and source conversations."""
    _list(session, version, ())


@command("skills search refund")
@click.argument("words", metavar="WORD...", nargs=-1, required=True)
@_version
def search(session: Session, words: tuple[str, ...], version: str | None) -> None:
    """List the experiences that hold every word, in their text, id, signature or source conversations."""
    _list(session, version, words)


@command('skills disable ID --reason "The refund policy changed"')
@click.argument("ids", metavar="ID...", nargs=-1, required=True)
@_reason
def disable(session: Session, ids: tuple[str, ...], reason: str) -> None:
    """Stop using experiences. The gateway sends their calls to the teacher, and later cycles leave them out."""
    _switch(session, ids, reason, on=False)


@command("skills enable ID")
@click.argument("ids", metavar="ID...", nargs=-1, required=True)
@_reason
def enable(session: Session, ids: tuple[str, ...], reason: str) -> None:
    """Undo `disable`."""
    _switch(session, ids, reason, on=True)


@command("skills export experiences.json")
@click.argument("file", type=click.Path(dir_okay=False, path_type=Path))
@_version
def export(session: Session, file: Path, version: str | None) -> None:
    """Write a version's experiences to a new JSON file, without disabled ones or the ids of their conversations."""
    from mera.tiers.experiences.store import Shared

    if file.exists():
        raise InputError(f"{file} already exists. Name a new file.")
    with session.workload() as workload:
        (number, found), disabled = _experiences(workload, version), workload.disabled.read()
    shared = Shared.of({id: [e for e in some if e.id not in disabled] for id, some in found.items()})
    try:
        shared.save(file)
    except OSError as error:
        raise MeraError(f"{file} can't be written: {brief(error)}.") from error
    text = (
        f"Wrote {counted(shared.count, 'experience')} to {file}. "
        "Their wording quotes your traffic: read it before sharing.\n"
        f"Next: mera -C OTHER_WORKLOAD skills import {shlex.quote(str(file))}"
    )
    session.show({"version": number, "experiences": shared.count}, text)


@command("skills import experiences.json")
@click.argument("file")
def import_(session: Session, file: str) -> None:
    """Offer a file's experiences to the next cycle. None answers a call until the gate has admitted it."""
    from mera.tiers.experiences.store import Shared

    shared = Shared.read(Path(session.locate([file])[0]))
    with session.workload() as workload, workload.lock("experiences"):
        workload.imported.add(shared)
    text = f"Imported {counted(shared.count, 'experience')}. Those that your conversations bear out go to the gate."
    session.show({"experiences": shared.count}, text, "cycle")


COMMANDS = {"list": list_, "search": search, "disable": disable, "enable": enable, "export": export, "import": import_}
for _name, _command in COMMANDS.items():
    _command.name = _name


def _switch(session: Session, ids: Sequence[str], reason: str, *, on: bool) -> None:
    from mera.release.history import whoever_runs_this
    from mera.release.switches import switch

    with session.workload() as workload:
        done = switch(workload, ids, on=on, who=whoever_runs_this(), reason=reason)
    text = f"{'Enabled' if on else 'Disabled'} {', '.join(done.chosen)}."
    session.show({"disabled": done.disabled}, "\n".join([text, *done.warnings]), "skills list")


def _experiences(workload: "Workload", version: str | None) -> "tuple[int, dict[str, tuple[Experience, ...]]]":
    from mera.release.versions import open_version

    number, state, _ = open_version(workload, version)
    return number, {id: skill.experiences for id, skill in state.skillbook.skills.items()}


def _list(session: Session, version: str | None, words: Sequence[str]) -> None:
    with session.workload() as workload:
        (number, found), disabled = _experiences(workload, version), workload.disabled.read()
    rows = [
        {"id": e.id, "signature": id, "level": "low" if e.action else "high", "text": str(e)}
        | e.evidence.model_dump(mode="json")
        | {"disabled": e.id in disabled, "conditions": e.model_dump(mode="json")["conditions"]}
        for id, some in found.items()
        for e in some
    ]
    rows = [row for row in rows if all(word.casefold() in _searched(row) for word in words)]
    more = [f"{len(rows) - _SHOWN:,} more are left out; search, or use --json."] * (len(rows) > _SHOWN)
    heading = f"Version {number} has {counted(len(rows), 'matching experience' if words else 'experience')}."
    if rows:
        advice = f"To stop using one, run `{session.command('skills disable ID')}`."
    elif any(found.values()):
        advice = f"To see them all, run `{session.command(f'skills list --version {number}')}`."
    else:
        advice = "A cycle mines them from steps that many conversations repeat. See docs/concepts/experiences.md."
    text = "\n\n".join([heading, *map(_text, rows[:_SHOWN]), *more, advice])
    session.show({"version": number, "experiences": rows}, text)


def _searched(row: Json) -> str:
    return " ".join([row["id"], row["signature"], row["text"], *row["tapes"]]).casefold()


def _text(row: Json) -> str:
    marks = [f"{row['level']} level", *(mark for mark in ("imported", "disabled") if row[mark])]
    states = [f"{name} is {' or '.join(b['kinds'])}" for name, b in row["conditions"].items() if _is_state(b)]
    lines = [row["text"], *([f"if {'; '.join(states)}"] if states else []), f"from {', '.join(row['tapes'][:2])}"]
    held_out = f"{row['held_out_right']:,} of {row['held_out_right'] + row['held_out_wrong']:,} right held out"
    support = f"{row['support']:,} conversations, {row['success_rate']:.1%} success"
    head = f"{row['id']}  {support}, {held_out}, {', '.join(marks)}"
    return "\n".join(
        [head, *(textwrap.fill(line, WIDTH, initial_indent="  ", subsequent_indent="    ") for line in lines)]
    )


def _is_state(bounds: Json) -> bool:
    return bounds["types"] == ["str"] and bool(bounds["kinds"]) and "<" not in "".join(bounds["kinds"])
