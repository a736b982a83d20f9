"""Promotion, canary and rollback. Each changes the live record first; MLflow and the webhook follow it."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from functools import cached_property
from typing import TYPE_CHECKING

from mera.core.errors import InputError, MeraError, brief
from mera.release import changes
from mera.release.history import whoever_runs_this
from mera.release.live import Change, ConflictError, Live
from mera.release.mirror import Mirror
from mera.release.webhook import deliver
from mera.storage.store import BusyError, StoreError
from mera.workload.fitness import is_stale, require_fit
from mera.workload.folder import Workload

if TYPE_CHECKING:
    from mera.release.registry import Registry, Version

AUTOMATIC, _IN_MLFLOW = "mera", "someone in MLflow"
_TURN_SECONDS = 3


@dataclass(frozen=True)
class Outcome:
    live: Live
    text: str
    changed: bool = True
    warnings: tuple[str, ...] = ()


def give_up_on_mlflow_soon() -> None:
    """Its client would otherwise keep trying a server that is down for minutes."""
    os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
    os.environ.setdefault("MLFLOW_HTTP_REQUEST_TIMEOUT", "5")


class Releases:
    """Releases take turns under one lock. A rollback takes no turn, and any release that it overtakes fails."""

    def __init__(self, workload: Workload, who: str = "") -> None:
        self._who = who or whoever_runs_this()
        self._workload, self._record, self._settings = workload, workload.live, workload.settings.release

    @cached_property
    def _registry(self) -> "Registry":
        return self._workload.registry()

    def promote(self, name: str, reason: str = "", *, force: bool = False) -> Outcome:
        return self._release(self._promote, name, self._who, reason, force)

    def start_canary(self, name: str, reason: str = "", *, force: bool = False) -> Outcome:
        return self._release(self._start, name, self._who, reason, force)

    def offer(self, version: int) -> str:
        """A cycle's last step."""
        if self._settings.mode != "automatic":
            return "release.mode is manual, so nothing was released."
        try:
            return self._release(self._start, str(version), AUTOMATIC, "The gate admitted it.", False).text
        except (InputError, ConflictError) as error:
            return f"Nothing was released. {error}"

    def rollback(
        self, reason: str, *, to_teacher: bool = False, version: int | None = None, catches_up: bool = True
    ) -> Outcome:
        if not reason.strip():
            raise InputError("A rollback needs a reason, for the next person on call.")
        unchanged = ""

        def decide(live: Live) -> Change | None:
            nonlocal unchanged
            change, last = changes.rollback(live, to_teacher=to_teacher, version=version), live.rollback
            cooling = last and datetime.now(UTC) - last.time < timedelta(minutes=self._settings.cooldown_minutes)
            if change and not (cooling and version is None and not to_teacher):
                return change
            unchanged = (
                f"Version {version} is not being served." if version else "The teacher already answers everything."
            )
            if last and cooling and version is None:
                unchanged = f"{last.who} already rolled back at {last.time:%H:%M:%S} UTC: {last.reason} {last.text}"
                unchanged += f" To take that one back too, add --version {change.version}." if change else ""
            return None

        if not self._record.exists:  # Until it is first read, only MLflow knows what is live.
            self.catch_up()
        live = self._record.update(decide, self._who, reason)
        text = f"Nothing changed. {unchanged}" if unchanged or not live.event else live.event.text
        return Outcome(live, text, not unchanged, self.catch_up() if catches_up else ())

    def catch_up(self) -> tuple[str, ...]:
        """Tell the webhook and MLflow, if they can be told now. Gives a warning for each that can't."""
        warnings = []
        for trouble, step in (("", self.notify), ("MLflow can't be reached: ", lambda: self.sync(may_replay=False))):
            try:
                step()
            except Exception as error:
                warnings.append(f"{trouble}{brief(error)}. A gateway or the next command brings it up to date.")
        return tuple(warnings)

    def notify(self) -> None:
        deliver(self._record, self._settings.webhook_url, self._workload.settings.workload.name)

    def sync(self, *, may_replay: bool = True) -> None:
        """Act on aliases that were moved in MLflow, and copy the record back to it."""
        if self._workload.has_registry and not self._mirror().is_current(self._record.read()):
            try:
                with self._workload.lock("release", wait=_TURN_SECONDS):
                    self._sync(may_replay)
            except BusyError:
                return  # Its holder does this when it has finished.

    def _mirror(self) -> Mirror:
        return Mirror(self._registry, self._workload.store)

    def _sync(self, may_replay: bool = True) -> None:
        mirror = self._mirror()
        for alias, number in mirror.requests(self._record.read()).items():
            live, reason = self._record.read(), f"The alias `{alias}` was {'moved' if number else 'removed'}."
            if alias not in mirror.requests(live):  # A rollback came while the other alias was being judged.
                continue
            try:
                if number is None:
                    self._record.swap(live, changes.withdrawal(live, alias), _IN_MLFLOW, reason)
                    continue
                version = self._registry.version(str(number))
                if is_stale(version, live) and not may_replay:
                    return
                (self._promote if alias == "champion" else self._start)(version, live, _IN_MLFLOW, reason, False)
            except StoreError:
                raise  # The request stands until the store is back.
            except (MeraError, ImportError) as error:
                self._refuse(changes.refusal(alias, number), str(error))
        mirror.copy(self._record.read())

    def _refuse(self, refusal: Change, reason: str) -> None:
        self._record.update(lambda _: refusal, _IN_MLFLOW, reason)

    def _release(
        self, act: Callable[["Version", Live, str, str, bool], Outcome], name: str, who: str, reason: str, force: bool
    ) -> Outcome:
        if force and not reason.strip():
            raise InputError("--force overrides the gate, so it needs --reason TEXT.")
        before = self._record.read()
        try:
            with self._workload.lock("release"):
                self._sync()
                live = self._record.read()
                if live.rollback and live.rollback != before.rollback:
                    raise ConflictError(f"A rollback came first: {live.rollback.text} Look at `mera status`.")
                outcome = act(self._registry.version(name), live, who, reason, force)
        except Exception:
            self.catch_up()  # A rollback that overtook this one could not.
            raise
        return Outcome(outcome.live, outcome.text, outcome.changed, self.catch_up())

    def _promote(self, version: "Version", live: Live, who: str, reason: str, force: bool) -> Outcome:
        if live.champion == version.released:
            return Outcome(live, f"Version {version.number} is the champion already.", changed=False)
        return self._apply(version, live, changes.promotion(live, version.released), who, reason, force)

    def _start(self, version: "Version", live: Live, who: str, reason: str, force: bool) -> Outcome:
        if live.canary and live.canary.released == version.released:
            return Outcome(live, changes.stage_text(live.canary), changed=False)
        if live.canary:
            raise InputError(f"{changes.stage_text(live.canary)} Wait for it, or end it with `mera rollback`.")
        if live.champion == version.released:
            raise InputError(f"Version {version.number} is the champion already.")
        if live.halted and who == AUTOMATIC:
            raise InputError("The kill switch was used, so the next release must be a person's.")
        share = 0 if self._settings.shadow_audits else self._settings.steps[0]
        return self._apply(version, live, changes.canary_start(live, version.released, share), who, reason, force)

    def _apply(self, version: "Version", live: Live, change: Change, who: str, reason: str, force: bool) -> Outcome:
        evidence = require_fit(self._workload, self._registry, version, live, force=force)
        reason = reason or ("It was admitted." if version.verdict == "admitted" else "It had been forced before.")
        live = self._record.swap(live, change, who, reason, evidence)
        if force:  # Only now, since the tag lets it serve again without force.
            self._registry.tag(version.number, "forced_because", reason)
        return Outcome(live, change.text)
