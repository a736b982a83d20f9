"""A person's say over the skills, from `skills.toml`."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Annotated

from pydantic import Field, ValidationError

from mera.core.errors import InputError
from mera.core.stored import Record, read_toml
from mera.skills.book import SkillSettings, written
from mera.skills.mining import Draft

EDITS_FILE = "skills.toml"
_Text = Annotated[str, Field(pattern=r"\S")]


class Edit(Record, frozen=True):
    pin: tuple[_Text, ...] = ()
    """Lines that are always there."""
    ban: tuple[_Text, ...] = ()
    """A line that holds one of these texts is never used."""
    frozen: bool = False
    """No line but the pinned ones."""


def read_edits(folder: Path, signatures: Mapping[str, object]) -> dict[str, Edit]:
    """By signature. A table is named by a signature's id, or by its start."""
    path, edits = folder / EDITS_FILE, dict[str, Edit]()
    for name, table in (read_toml(path) if path.exists() else {}).items():
        try:
            edit = Edit.model_validate(table)
        except ValidationError as error:
            place = ".".join(map(str, (name, *error.errors()[0]["loc"][:1])))
            raise InputError(
                f"{path}: {place} can't be read. A table is named by a signature, and has `pin` and `ban` "
                "(lists of text, none of it blank) and `frozen` (true or false)."
            ) from None
        found = [id for id in signatures if id.startswith(name)]
        if len(found) != 1 or found[0] in edits:
            problem = "no signature" if not found else "several signatures" if found[1:] else "a signature twice"
            raise InputError(f"{path}: [{name}] names {problem}. `mera inspect` lists their ids.")
        edits[found[0]] = edit
    return edits


def edited(draft: Draft, edit: Edit, settings: SkillSettings, count_tokens: Callable[[str], int]) -> Draft:
    skill = draft.skill.model_copy(update={"pinned": edit.pin})
    if not skill.fits(settings, count_tokens):
        raise InputError(
            f"With its pinned lines, the skill for {skill.signature.id} has {count_tokens(skill.text):,} tokens, and "
            f"skills.max_tokens is {settings.max_tokens:,}. Raise that, or shorten them in {EDITS_FILE}."
        )
    allowed = [line for line in draft.proposals if not any(text in written(line) for text in (*edit.ban, *edit.pin))]
    return replace(draft, skill=skill, proposals=[] if edit.frozen else allowed)
