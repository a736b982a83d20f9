"""Commands that show what the student is told."""

import difflib
import textwrap
from typing import TYPE_CHECKING

import click

from mera.cli.experiences import COMMANDS
from mera.cli.programs import library, library_changes, library_shown
from mera.cli.session import Session, command
from mera.core.values import Json

if TYPE_CHECKING:
    from mera.gate.report import Report
    from mera.skills.book import Skill, SkillBook
    from mera.workload.folder import Workload


@command
@click.argument("version", required=False)
def show(session: Session, version: str | None) -> None:
    """Show a version's skills and programs, and what was measured of each line. The default is the newest version."""
    with session.workload() as workload:
        number, book, report = _open(workload, version)
    chosen = next((facts.cycle for facts in report.cycles if facts.chosen), 0)
    changes = [(facts.cycle, c) for facts in report.cycles if facts.cycle <= chosen for c in facts.skill_changes]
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
    programs, listings = library_shown(book.library)
    text = "\n\n".join([f"Version {number}", *map(_skill_text, shown), *listings])
    session.show({"version": number, "skills": shown} | programs, text)


@command
@click.argument("old")
@click.argument("new", required=False)
def diff(session: Session, old: str, new: str | None) -> None:
    """Show how the skills changed from one version to another. NEW is the newest by default."""
    with session.workload() as workload:
        (old_number, old_book, _), (new_number, new_book, _) = _open(workload, old), _open(workload, new)
    before, after = old_book.skills, new_book.skills
    programs, listings = library_changes(old_book.library, new_book.library)
    changed, texts = [], []
    for id in sorted(before.keys() | after.keys()):
        was, now = _pieces(before.get(id)), _pieces(after.get(id))
        change = "added" if id not in before else "removed" if id not in after else "changed"
        if change != "changed" or was != now:
            added, removed = [p for p in now if p not in was], [p for p in was if p not in now]
            changed.append({"signature": id, "change": change, "added": added, "removed": removed})
            lines = (line for line in difflib.ndiff(was, now) if not line.startswith("?"))
            texts.append("\n".join([f"{id}: {change}", *(line.replace("\n", f"\n{line[0]}   ") for line in lines)]))
    text = "\n\n".join(texts + listings) or f"Versions {old_number} and {new_number} have the same skills."
    session.show({"old": old_number, "new": new_number, "skills": changed, "programs": programs}, text)


skills = click.Group(
    "skills", [show, diff, library, *COMMANDS.values()], help="Inspect the SkillBook, and manage its experiences."
)


def _open(workload: "Workload", version: str | None) -> "tuple[int, SkillBook, Report]":
    number, state, report = workload.open_version(version)
    return number, state.skillbook, report


def _pieces(skill: "Skill | None") -> list[str]:
    return [*skill.pieces, *sorted(f"Experience {e.id}: {e}" for e in skill.experiences)] if skill else []


def _skill_text(shown: Json) -> str:
    lines = [f"{shown['signature']}:", textwrap.indent(shown["text"], "  ")]
    if shown["experiences"]:
        lines += ["", f"  {len(shown['experiences']):,} experiences; `mera skills list` shows them."]
    if shown["changes"]:
        lines += ["", "  Measured, as the fall in the loss of a held-out answer:"]
    for change in shown["changes"]:
        effect = f"{change['effect']:+.2f} ± {change['error']:.2f}"
        line = textwrap.shorten(change["line"], 60, placeholder="…")
        lines.append(f"  cycle {change['cycle']}  {change['action']:<8}  {effect:>14}  {line}")
    return "\n".join(lines)
