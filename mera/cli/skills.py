"""Commands that show what the student is told."""

import textwrap
from typing import TYPE_CHECKING

import click

from mera.cli.experiences import COMMANDS
from mera.cli.programs import library, library_changes, library_shown
from mera.cli.session import Session, command
from mera.core.values import Json, counted

if TYPE_CHECKING:
    from mera.report.schema import Report
    from mera.skills.book import SkillBook
    from mera.workload.folder import Workload


@command("skills show champion")
@click.argument("version", required=False)
def show(session: Session, version: str | None) -> None:
    """Show a version's skills and programs, and what was measured of each line. The default is the newest version."""
    from mera.release.artifacts import admitted_library

    with session.workload() as workload:
        number, book, report = _open(workload, version)
        found = admitted_library(workload, report)
    changes = report.skill_changes
    shown = [
        {"signature": id, "text": skill.text}
        | skill.model_dump(mode="json", exclude={"signature"})
        | {
            "changes": [
                {"cycle": cycle} | c.model_dump(exclude={"signature"}) for cycle, c in changes if c.signature == id
            ]
        }
        for id, skill in book.skills.items()
    ]
    programs, listings = library_shown(found)
    text = "\n\n".join([f"Version {number}", *map(_skill_text, shown), *listings])
    has_experiences = any(skill.experiences for skill in book.skills.values())
    step = f"skills list --version {number}" if has_experiences else f"report {number}"
    session.show({"version": number, "skills": shown} | programs, text, step)


@command("skills diff 1 2")
@click.argument("old")
@click.argument("new", required=False)
def diff(session: Session, old: str, new: str | None) -> None:
    """Show how the skills changed from one version to another. NEW is the newest by default."""
    from mera.release.artifacts import admitted_library
    from mera.skills.changes import skill_changes

    with session.workload() as workload:
        (old_number, old_book, before), (new_number, new_book, after) = _open(workload, old), _open(workload, new)
        programs, listings = library_changes(admitted_library(workload, before), admitted_library(workload, after))
    changed, texts = [], []
    for one in skill_changes(old_book, new_book):
        added, removed = ([text for mark, text in one.lines if mark == wanted] for wanted in "+-")
        changed.append({"signature": one.name, "change": one.change, "added": added, "removed": removed})
        lines = (f"{mark} {text}".replace("\n", f"\n{mark}   ") for mark, text in one.lines)
        texts.append("\n".join([f"{one.name}: {one.change}", *lines]))
    text = "\n\n".join(texts + listings) or f"Versions {old_number} and {new_number} have the same skills."
    value = {"old": old_number, "new": new_number, "skills": changed, "programs": programs}
    session.show(value, text, f"report {new_number}")


skills = click.Group(
    "skills", [show, diff, library, *COMMANDS.values()], help="Inspect the SkillBook, and manage its experiences."
)


def _open(workload: "Workload", version: str | None) -> "tuple[int, SkillBook, Report]":
    from mera.release.versions import open_version

    number, state, report = open_version(workload, version)
    return number, state.skillbook, report


def _skill_text(shown: Json) -> str:
    lines = [f"{shown['signature']}:", textwrap.indent(shown["text"], "  ")]
    if shown["experiences"]:
        lines += ["", f"  It also has {counted(len(shown['experiences']), 'experience')}."]
    if shown["changes"]:
        lines += ["", "  Measured, as the fall in the loss of a held-out answer:"]
    for change in shown["changes"]:
        effect = f"{change['effect']:+.2f} ± {change['error']:.2f}"
        line = textwrap.shorten(change["line"], 60, placeholder="…")
        lines.append(f"  cycle {change['cycle']}  {change['action']:<8}  {effect:>14}  {line}")
    return "\n".join(lines)
