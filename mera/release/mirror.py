"""MLflow's aliases and stage tags, a copy of the live record. A difference that we did not make is a request."""

from pathlib import Path
from typing import TYPE_CHECKING

from mera.core.stored import Document
from mera.release.live import Live

if TYPE_CHECKING:
    from mera.release.registry import Registry

Aliases = dict[str, int | None]


class _Written(Document, frozen=True):
    revision: int = 0
    """Of the last record that was copied whole."""
    aliases: dict[str, tuple[int | None, ...]] = {}  # noqa: RUF012
    """Each value that we may have left there. After a crash between two writes, there are several."""
    stages: dict[int, str] = {}  # noqa: RUF012


class Mirror:
    def __init__(self, registry: "Registry", path: Path) -> None:
        self._registry, self._path = registry, path
        self._written = _Written.load(path) if path.exists() else _Written()
        self._found = registry.aliases()

    def requests(self, live: Live) -> Aliases:
        """The aliases that a person has moved. A rollback that came in between wins over them."""
        if live.rollback and live.rollback.revision > self._written.revision:
            return {}
        ours = {alias: (live.aliases[alias], *self._written.aliases.get(alias, (None,))) for alias in self._found}
        return {alias: self._found[alias] for alias in ("champion", "canary") if self._found[alias] not in ours[alias]}

    def copy(self, live: Live) -> None:
        wanted, stages = live.aliases, dict.fromkeys(self._written.stages, "archived") | _stages(live)
        whole = _Written(revision=live.revision, aliases={alias: (n,) for alias, n in wanted.items()}, stages=stages)
        if moves := [alias for alias in ("previous", "champion", "canary") if self._found[alias] != wanted[alias]]:
            either = {alias: (self._found[alias], wanted[alias]) for alias in wanted}
            self._written.model_copy(update={"aliases": either}).save(self._path)
        for alias in moves:
            self._registry.set_alias(alias, wanted[alias])
        for version, stage in stages.items():
            if self._written.stages.get(version) != stage:
                self._registry.tag(version, "stage", stage)
        if moves or whole != self._written:
            whole.save(self._path)


def _stages(live: Live) -> dict[int, str]:
    stages = {released.version: "rolled_back" for released in live.rolled_back}
    stages |= {number: alias for alias, number in reversed(live.aliases.items()) if number}
    return stages | ({live.canary.released.version: "shadow"} if live.canary and not live.canary.share else {})
