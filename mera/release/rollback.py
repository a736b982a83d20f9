"""Rollback and the kill switch. They wait for no release, and hold here even if the store or MLflow is down."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from functools import partial

from mera.core.artifacts import COMPANIONS, Artifact
from mera.core.errors import MeraError, brief
from mera.release import changes, patience
from mera.release.history import AUTOMATIC
from mera.release.live import Change, Live, LiveRecord, PendingRollback
from mera.release.mirror import last_copied
from mera.release.patience import promptly
from mera.release.salvage import salvage
from mera.release.versions import known_versions
from mera.storage.store import DamagedError, Store, StoreError
from mera.workload.folder import Workload

_PATIENCE = 8
"""How many times longer a rollback waits for a slow store, where nothing else can take it."""
_UNSURE = "The live record was damaged, and what it held is not certain."


@dataclass(frozen=True)
class Outcome:
    live: Live
    text: str
    changed: bool = True
    warnings: tuple[str, ...] = ()
    is_everywhere: bool = True
    """False for a rollback that gateways on other machines have yet to hear of."""


class Rollbacks:
    """Those of one artifact. One that the store can't take is left pending, and holds for this machine's gateways."""

    def __init__(self, workload: Workload, who: str, artifact: Artifact) -> None:
        self._workload, self._who, self._artifact = workload, who, artifact
        self._record = LiveRecord.of(workload.store, artifact)

    def kill(self, reason: str) -> Outcome:
        """Gateways here stop before anything is read, so that nothing which is damaged or down can delay that."""
        rollback = PendingRollback(who=self._who, reason=reason, time=datetime.now(UTC))
        local = self._workload.local
        # Settings that were cut short may name another store than the one that a running gateway has.
        records = (
            path for name in ("live.json", "releases") for path in (local / name, *local.glob(f"copies-*/{name}"))
        )
        others = sorted({path.parent for path in records if path.exists()} - {self._record.store.root})
        for root in others:
            for artifact in ("cascade", *COMPANIONS):
                LiveRecord.of(Store(root), artifact).queue(rollback)
        companions = [Rollbacks(self._workload, self._who, one) for one in COMPANIONS]
        noted = {one: one._note(rollback) for one in (self, *companions)}
        outcome = self._halt(rollback, is_noted=noted[self])
        text, changed, is_everywhere = outcome.text, outcome.changed, outcome.is_everywhere
        warnings = [f"Gateways here that serve from {root} have stopped too. Check services.store." for root in others]
        warnings += outcome.warnings
        # A store that could not take the cascade's would only keep the others' waiting as long again.
        for one in companions if outcome.is_everywhere else ():
            own = one._halt(rollback, is_noted=noted[one])
            if own.changed:
                text = f"{text if changed else changes.NOTHING_LIVE['cascade']}\n{one._artifact}: {own.text}"
            changed, is_everywhere = changed or own.changed, is_everywhere and own.is_everywhere
            warnings += own.warnings
        is_right_store = not others or bool(outcome.live.rolled_back) or bool(self._record.pending())
        return Outcome(outcome.live, text, changed, tuple(warnings), is_everywhere and is_right_store)

    def _note(self, rollback: PendingRollback) -> bool:
        try:
            self._record.queue(rollback)
        except OSError:
            return False
        return True

    def _halt(self, rollback: PendingRollback, *, is_noted: bool) -> Outcome:
        record, idle = self._record, changes.NOTHING_LIVE[self._artifact]
        if not is_noted:  # Without a note here, only the store can stop them.
            if not record.is_used:
                return Outcome(Live(), idle, changed=False)
            halt = partial(changes.rollback, to_teacher=True, artifact=self._artifact)
            return Outcome(record.update(halt, self._who, rollback.reason), idle)
        try:
            warnings = promptly(lambda: self.settle(asks_mlflow=False), self._record.address)
            live = promptly(record.read, self._record.address)
        except Exception as error:
            return self._left_pending(Live(halted=True), idle.removesuffix("."), error)
        if live.rollback and live.rollback.time == rollback.time:
            return Outcome(live, live.rollback.text, True, warnings)
        return Outcome(live, f"Nothing changed. {self._why_unchanged(live, None)}", False, warnings)

    def take_back(self, reason: str, version: int | None, catch_up: Callable[[], object]) -> Outcome:
        change: Change | None = None

        def decide(live: Live) -> Change | None:
            nonlocal change
            is_repeat = version is None and self._is_cooling(live)
            return (change := None if is_repeat else changes.rollback(live, version=version, artifact=self._artifact))

        warnings: tuple[str, ...] = ()
        seconds = patience.STORE_SECONDS
        with suppress(MeraError):
            # Giving up early helps only where this machine's copy can take the rollback instead.
            seconds *= 1 if decide(self._record.copy.read()) else _PATIENCE
        try:
            try:
                if promptly(self._record.read, self._record.address, seconds).revision == 0:
                    catch_up()  # Until it is first read, only MLflow knows what is live.
            except DamagedError:
                warnings = self.settle()
            live = promptly(lambda: self._record.update(decide, self._who, reason), self._record.address, seconds)
        except OSError as error:
            live = self._record.copy.read()
            if change := decide(live):
                now = datetime.now(UTC)
                self._record.queue(PendingRollback(who=self._who, reason=reason, time=now, version=change.version))
                return self._left_pending(self._record.copy.read(), change.text.removesuffix("."), error)
            raise StoreError(f"{brief(error)}. Nothing changed. --to-teacher stops this machine's gateways.") from error
        text = change.text if change else f"Nothing changed. {self._why_unchanged(live, version)}"
        return Outcome(live, text, change is not None, warnings)

    def _is_cooling(self, live: Live) -> bool:
        since = datetime.now(UTC) - timedelta(minutes=self._workload.settings.release.cooldown_minutes)
        return live.rollback is not None and live.rollback.time > since

    def _why_unchanged(self, live: Live, version: int | None) -> str:
        if version is None and (last := live.rollback) and self._is_cooling(live):
            text = f"{last.who} already rolled back at {last.time:%H:%M:%S} UTC, saying {last.reason!r}. {last.text}"
            change = changes.rollback(live)
            return text + (f" To take that one back too, add --version {change.version}." if change else "")
        idle = "The teacher already answers everything." if self._artifact == "cascade" else "None is in service."
        return f"Version {version} is not being served." if version else idle

    def _left_pending(self, live: Live, text: str, error: Exception) -> Outcome:
        is_remote = self._record.store.is_remote
        warning = f"The rollback is not yet in {self._record.address}: {brief(error)}. "
        warning += "Gateways on other machines go on serving, so run this there too. " * is_remote
        warning += "A gateway here, or `mera status`, stores it as soon as it can."
        return Outcome(live, f"{text}{' on this machine' * is_remote}.", True, (warning,), not is_remote)

    def settle(self, *, asks_mlflow: bool = True) -> tuple[str, ...]:
        """Store this machine's pending rollbacks, and rebuild the record if it is damaged. Gives a warning if so."""
        store = self._record.store
        if not self._record.is_used:  # The kill switch leaves its notes before it can know.
            for note in self._record.pending():
                note.unlink(missing_ok=True)
            return ()
        with suppress(DamagedError):
            if self._record.stored() is not None or not last_copied(store)[0]:
                self._record.settle()
                return ()
        live, is_sure = salvage(self._record, known_versions(self._workload, self._artifact) if asks_mlflow else {})
        if not is_sure:
            self._record.queue(PendingRollback(who=AUTOMATIC, reason=_UNSURE, time=datetime.now(UTC)))
        self._record.settle(live)
        doubt = "" if is_sure else " Any version that it may have rolled back now needs --force."
        return (f"{self._record.address} was damaged, and has been rebuilt.{doubt}",)
