"""MLflow's aliases and stage tags, a copy of the live record. A difference that we did not make is a request."""

from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from mera.core.stored import Document
from mera.release.live import Live, LiveRecord
from mera.storage.store import DamagedError, Store, damaged

if TYPE_CHECKING:
    from mera.release.registry import Registry

Aliases = dict[str, int | None]


class _Written(Document, frozen=True):
    revision: int = 0
    """Of the last record that was copied whole."""
    aliases: dict[str, tuple[int | None, ...]] = {}  # noqa: RUF012
    """Each value that we may have left there. After a crash between two writes, there are several."""
    stages: dict[int, str] = {}  # noqa: RUF012
    model_made: int | None = None


def note_in(store: Store) -> Path:
    return store.root / "mirror.json"


def last_copied(store: Store) -> tuple[int, dict[int, str]]:
    """The revision that MLflow was last given, and each version's stage then."""
    written = _load(store) or _Written()
    return written.revision, written.stages


def _load(store: Store) -> _Written | None:
    with suppress(DamagedError):  # The next copy writes it anew.
        return store.load(_Written, note_in(store))
    return None


class Mirror:
    def __init__(self, registry: "Registry", store: Store) -> None:
        self._registry, self._store, self._path = registry, store, note_in(store)
        written = _load(store)
        self._written, self._has_note = written or _Written(), written is not None
        self._made, self._found = registry.model()
        # Renamed, moved or emptied: what is missing there is nobody's request, and its numbers mean other states.
        self._is_another = self._made is None or self._written.model_made not in (None, self._made)
        self._is_known = self._has_note and not self._is_another

    def is_current(self, live: Live) -> bool:
        """Whether there is nothing to request or to copy, which takes no lock to tell."""
        whole = (live.revision, {alias: (number,) for alias, number in live.aliases.items()}, self._made)
        written = (self._written.revision, self._written.aliases, self._written.model_made)
        return self._made is None or (written == whole and self._found == live.aliases)

    def is_lost(self, live: Live) -> bool:
        """Whether the model that the live versions belong to is gone, so that MLflow says nothing of them."""
        return self._is_behind(live) if self._is_known else not all(map(self._registry.has, live.released))

    def _is_behind(self, live: Live) -> bool:
        """Restored from before a version that serves. Deleting a version would have left its run."""
        serving = filter(None, map(live.named().get, ("champion", "canary")))
        return any(not self._registry.has(one) and not self._registry.runs_of(one) for one in serving)

    def deleted(self, live: Live) -> list[str]:
        """The aliases whose versions a person has deleted. A model that is gone takes nothing out of service."""
        if self._is_behind(live):
            return []
        gone = [alias for alias, one in live.named().items() if one and not self._registry.has(one)]
        # A new model takes over once it has the champion, and the old one's last version is then no more.
        return gone if self._is_known or (live.champion and gone == ["previous"]) else []

    def requests(self, live: Live) -> Aliases:
        """The aliases that a person has moved. A rollback that came in between wins over them."""
        if self._written.revision and not live.revision:
            raise damaged(LiveRecord(self._store).address, "is missing")
        if self._is_another or (live.rollback and live.rollback.revision > self._written.revision):
            return {}
        if live.revision and not self._has_note:  # An alias that we left behind would pass for a request.
            return {}
        if self._is_behind(live):  # Its aliases are as old as it is.
            return {}
        ours = {alias: (live.aliases[alias], *self._written.aliases.get(alias, (None,))) for alias in self._found}
        asked = ("champion", "canary", "previous") if live.revision else ("champion", "canary")
        return {alias: self._found[alias] for alias in asked if self._found[alias] not in ours[alias]}

    def copy(self, live: Live) -> None:
        if not self._made or self.is_lost(live):
            return
        if self._is_another:
            self._written = _Written(stages={gone.version: "rolled_back" for gone in live.rolled_back})  # Not there.
        wanted, stages = live.aliases, dict.fromkeys(self._written.stages, "archived") | _stages(live)
        whole = _Written(revision=live.revision, aliases={alias: (n,) for alias, n in wanted.items()}, stages=stages)
        whole = whole.model_copy(update={"model_made": self._made})
        if moves := [alias for alias in ("previous", "champion", "canary") if self._found[alias] != wanted[alias]]:
            either = {alias: (self._found[alias], wanted[alias]) for alias in wanted}
            self._store.save(self._written.model_copy(update={"aliases": either}), self._path)
        for alias in moves:
            self._registry.set_alias(alias, wanted[alias])
        for version, stage in stages.items():
            if self._written.stages.get(version) != stage:
                self._registry.tag(version, "stage", stage)
        if moves or whole != self._written:
            self._store.save(whole, self._path)


def _stages(live: Live) -> dict[int, str]:
    stages = {released.version: "rolled_back" for released in live.rolled_back}
    stages |= {number: alias for alias, number in reversed(live.aliases.items()) if number}
    return stages | ({live.canary.released.version: "shadow"} if live.canary and not live.canary.share else {})
