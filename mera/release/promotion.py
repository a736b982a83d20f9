"""Make a version the champion."""

from pathlib import Path

from mera.core.errors import InputError
from mera.release.live import Live, LiveRecord
from mera.release.registry import Registry, Version
from mera.runtime.state import open_state


def promote(
    registry: Registry, version: Version, states: Path, live: LiveRecord, forced_because: str | None = None
) -> None:
    """Force overrides the gate's verdict. Nothing overrides a damaged state, or a changed check or model."""
    if version.verdict != "admitted" and not forced_because:
        raise InputError(
            f"Version {version.number} was not admitted ({version.verdict}). {version.reason} "
            "To serve it anyway, add --force --reason TEXT."
        )
    state = open_state(states / version.content_hash)
    state.verifiers.check()
    state.base.folder()
    if forced_because:
        registry.tag(version.number, "forced_because", forced_because)
    champion = registry.aliases()["champion"]
    if champion != version.number:
        # In this order, a crash between the two writes leaves the old champion serving.
        if champion is not None:
            registry.set_alias("previous", champion)
        registry.set_alias("champion", version.number)
    with live.locked():
        live.write(Live(champion=version.released))
