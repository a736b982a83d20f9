"""A version's programs, as commands show them and hand them over."""

import shlex
import textwrap
from pathlib import Path
from typing import TYPE_CHECKING

import click

from mera.cli.session import Session, command
from mera.cli.text import WIDTH
from mera.core.values import Json, counted

if TYPE_CHECKING:
    from mera.episodes.library import Library
    from mera.report.artifacts import ProgramEvidence


@command("skills library library.json")
@click.argument("file", type=click.Path(path_type=Path, dir_okay=False))
@click.option("--version", metavar="VERSION", default="champion", help="The library's own. The default is champion.")
def library(session: Session, file: Path, version: str) -> None:
    """Write a version of the program library to a file, for your agent's Library.load."""
    from mera.release.artifacts import open_library
    from mera.release.controller import Releases

    with session.workload() as workload:
        named, folder = Releases(workload, artifact="programs").hand_over(version)
        found, report = open_library(folder), workload.report(named.report_id)
    (bound := found.under(workload.settings.safety.rules)).save(file)
    behind = "its cycle's cascade serving" if report.verdict == "admitted" else "the teacher answering every call"
    text = f"Wrote the library {bound.version} to {file}. The gate judged it with {behind}."
    text += "\nA rollback reaches the file only in an agent that follows a LiveLibrary. See docs/concepts/programs.md."
    note = None
    if added := [f'"{rule.name}"' for rule in bound.rules if rule not in found.rules]:
        note = f"The file also has safety rules that are newer than the gate's verdict: {', '.join(added)}."
        text += f"\n{textwrap.fill(note, WIDTH)}"
    value = {"version": named.number, "library": bound.version, "path": str(file), "note": note}
    session.show(value, text, shlex.join(["tape", "record", "--library", str(file)]))


def library_shown(found: "Library | None") -> tuple[Json, list[str]]:
    if found is None:
        return {"library": None, "programs": []}, []
    rows = [{"name": p.name, "public": p.is_public, "author": p.author, "source": p.source} for p in found.programs]
    texts = [textwrap.indent(f"# {program.author}\n{program.source}", "  ") for program in found.programs]
    return {"library": found.version, "programs": rows}, [f"Library {found.version}:", *texts]


def library_changes(old: "Library | None", new: "Library | None") -> tuple[list[Json], list[str]]:
    from mera.episodes.differences import program_changes

    changes, texts = [], []
    for one in program_changes(old, new):
        was, now = ("\n".join(text for mark, text in one.lines if mark != other) for other in "+-")
        changes.append({"name": one.name, "change": one.change, "old": was, "new": now})
        texts.append("\n".join([f"program {one.name}: {one.change}", *map(" ".join, one.lines)]))
    return changes, texts


def programs_text(evidence: "ProgramEvidence") -> str:
    lines = [textwrap.fill(f"Programs: {evidence.verdict.replace('_', ' ')}. {evidence.reason}", WIDTH)]
    if fresh := evidence.fresh:
        lines.append(
            f"  On {fresh.episodes:,} fresh episodes, {fresh.success:.1%} succeed in {fresh.calls_per_episode:.1f} "
            f"calls each. The teacher's: {fresh.teacher_success:.1%} in {fresh.teacher_calls_per_episode:.1f}."
        )
    if (needed := evidence.break_even_episodes) is not None:
        repaid = counted(needed, "episode")
        lines.append(f"  The inducer cost ${evidence.inducer_dollars:,.2f}, which is paid for after {repaid}.")
    notes = (textwrap.fill(note, WIDTH, initial_indent="  - ", subsequent_indent="    ") for note in evidence.notes)
    return "\n".join([*lines, *notes])
