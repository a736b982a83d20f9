"""Find an experience, and turn it off or on. Only the store is needed, so this works on call while MLflow is down."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass

from mera.core.errors import InputError, MeraError
from mera.release import activity
from mera.release.artifacts import stored_versions
from mera.release.controller import Releases
from mera.release.patience import give_up_on_mlflow_soon
from mera.runtime.state import STATE_FILE, State
from mera.signatures.names import prompt_names
from mera.skills.experiences import Experience
from mera.workload.folder import Workload


@dataclass(frozen=True)
class Held:
    experience: Experience
    signature: str
    prompt: str
    """The signature's name."""
    state: str | None
    """The content hash of the one that holds it. None where it was imported."""


@dataclass(frozen=True)
class Switched:
    chosen: list[str]
    disabled: list[str]
    """All that now are."""
    warnings: tuple[str, ...]


def held_experiences(workload: Workload) -> Iterator[Held]:
    """Those of every state that can be read, and then the imported ones."""
    for name in stored_versions(workload, "cascade"):
        with suppress(MeraError):
            if state := workload.store.load(State, workload.states / name / STATE_FILE):
                skills = state.skillbook.skills
                names = prompt_names(skill.signature for skill in skills.values())
                yield from (Held(one, id, names[id], name) for id in skills for one in skills[id].experiences)
    imported = workload.imported.read().experiences
    yield from (Held(one, id, id, None) for id, some in imported.items() for one in some)


def switch(workload: Workload, starts: Sequence[str], *, on: bool, who: str, reason: str) -> Switched:
    """`starts` are ids, or the starts of them."""
    with workload.lock("experiences"):
        before = workload.disabled.read()
        if on:
            chosen = _named(starts, before, f"Those disabled are: {', '.join(sorted(before)) or 'none'}.")
        else:
            known = {held.experience.id for held in held_experiences(workload)}
            chosen = _named(starts, known, "`mera skills list` shows their ids.")
        workload.disabled.write(now := before - chosen if on else before | chosen)
    for id in sorted(before ^ now):
        action, text = "enable" if on else "disable", f"Turned experience {id} {'on' if on else 'off'}."
        activity.record(workload.store, who, action, text, reason, f"/skills/experiences/{id}")
    give_up_on_mlflow_soon()  # Models that were loaded from it heed the list too.
    return Switched(sorted(chosen), sorted(now), Releases(workload).catch_up())


def _named(starts: Sequence[str], known: Collection[str], step: str) -> set[str]:
    chosen = set()
    for start in starts:
        found = [id for id in known if id.startswith(start)]
        if len(found) != 1 or not start:
            raise InputError(f"{start!r} names {'several experiences' if found else 'no experience'}. {step}")
        chosen.add(found[0])
    return chosen
