"""Every way that the live record can change. These decide nothing about evidence, and touch no file."""

from dataclasses import replace
from datetime import UTC, datetime

from mera.core.artifacts import Artifact
from mera.release.live import Canary, Change, Live, Released

NOTHING_LIVE: dict[Artifact, str] = {
    "cascade": "The teacher answers everything.",
    "programs": "No library is in service.",
    "solo": "No solo is in service.",
}
DELETED = "It was deleted in MLflow."
"""The reason of a `deletion`, which tells it from a `withdrawal` in the history."""


def promotion(live: Live, released: Released) -> Change:
    """Any canary ends: it is either this version, or was judged against the champion that is leaving."""
    previous = live.champion or (None if live.previous == released else live.previous)
    other = live.canary and live.canary.released != released and live.canary.released
    text = f"Version {released.version} is the champion."
    text += f" The canary of version {other.version} has ended." if isinstance(other, Released) else ""
    fields = {"champion": released, "champion_since": datetime.now(UTC), "previous": previous, "canary": None}
    former = tuple(sorted({*live.former_champions, released.version}))
    return Change("promote", released.version, text, _releasing(live, released) | fields | {"former_champions": former})


def canary_start(live: Live, released: Released, share: float) -> Change:
    now = datetime.now(UTC)
    canary = Canary(released=released, share=share, started=now, stepped=now)
    return Change("canary", released.version, stage_text(canary), _releasing(live, released) | {"canary": canary})


def canary_step(canary: Canary, share: float) -> Change:
    canary = canary.model_copy(update={"share": share, "stepped": datetime.now(UTC)})
    return Change("step", canary.released.version, stage_text(canary), {"canary": canary})


def admission(canary: Canary, share: float) -> Change:
    """A step, since a gateway of release 0.1.0 refuses a record whose latest action it does not know."""
    step = canary_step(canary, share)
    return replace(step, text=f"Version {canary.released.version} is admitted, on live traffic. {step.text}")


def stage_text(canary: Canary) -> str:
    stage = (
        f"the canary, on {canary.share * 100:g}% of conversations" if canary.share else "in shadow, and serves nothing"
    )
    return f"Version {canary.released.version} is {stage}."


def rollback(
    live: Live, *, to_teacher: bool = False, version: int | None = None, artifact: Artifact = "cascade"
) -> Change | None:
    """The canary if there is one, else the champion. None where there is nothing to take back."""
    canary = live.canary.released if live.canary else None
    serving = [released for released in (canary, live.champion) if released]
    named = [released for released in serving if version in (None, released.version)]
    if live.previous and live.previous.version == version:  # It stands in for a champion that can't be loaded.
        named = named or [live.previous]
    if not named and (live.halted or not to_teacher):
        return None
    gone = serving if to_teacher else named[:1]
    fields: dict[str, object] = {"rolled_back": (*live.rolled_back, *gone), "halted": live.halted or to_teacher}
    champion, previous = live.champion, live.previous
    if previous and any(previous.content_hash == released.content_hash for released in gone):
        previous = None
    if champion in gone:
        champion, previous = (None, previous) if to_teacher else (previous, None)
        fields["champion_since"] = datetime.now(UTC)
    fields |= {"champion": champion, "previous": previous, "canary": None if canary in gone else live.canary}
    taken = " and ".join(f"version {released.version}" for released in gone) or "nothing"
    now = f"Version {champion.version} is the champion." if champion else NOTHING_LIVE[artifact]
    if fields["canary"] and not champion:
        now = "The teacher answers all but the canary's share."
    return Change("rollback", gone[0].version if gone else None, f"Rolled back {taken}. {now}", fields)


def withdrawal(live: Live, alias: str) -> Change:
    """Unlike a rollback, it holds nothing against the version."""
    fields = {"champion": None, "previous": live.champion} if alias == "champion" else {"canary": None}
    return Change("withdraw", live.aliases[alias], f"Version {live.aliases[alias]} is no longer the {alias}.", fields)


def deletion(live: Live, alias: str) -> Change:
    """Unlike a champion that is withdrawn, a deleted one does not become the previous champion."""
    number, role = live.aliases[alias], "previous champion" if alias == "previous" else alias
    return Change("withdraw", number, f"Version {number} is no longer the {role}.", {alias: None})


def refusal(alias: str, version: int | None) -> Change:
    what = f"moved to version {version}" if version else "removed"
    return Change("refuse", version, f"The alias `{alias}` was {what}, and has been put back.", {})


def _releasing(live: Live, released: Released) -> dict[str, object]:
    others = tuple(gone for gone in live.rolled_back if not gone.bars(released))
    return {"rolled_back": others, "halted": False, "rollback": None}
