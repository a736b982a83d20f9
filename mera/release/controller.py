"""Promotion, canary and rollback. Each changes the live record first; MLflow and the webhook follow it."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING

from mera.core.artifacts import COMPANIONS, Artifact, option_for
from mera.core.errors import BrokenStateError, InputError, MeraError, NewerFormatError, brief
from mera.release import changes, shadow_proof
from mera.release.artifacts import adopt, version_folder, waiting_for_adoption
from mera.release.history import AUTOMATIC, IN_MLFLOW, whoever_runs_this
from mera.release.live import Change, ConflictError, Live, LiveRecord
from mera.release.mirror import Mirror
from mera.release.patience import MLFLOW_SECONDS, promptly
from mera.release.preflight import is_stale, require_allowed, require_fit
from mera.release.restrictions import Publisher, bar_unregistered
from mera.release.rollback import Outcome, Rollbacks
from mera.release.versions import fetch_version, known_versions, model_name, open_registry
from mera.release.webhook import deliver
from mera.runtime.scope import Scope
from mera.runtime.state import open_state
from mera.storage.store import BusyError, DamagedError, StoreError
from mera.workload.folder import Workload

if TYPE_CHECKING:
    from mera.release.registry import Registry, Version

_TURN_SECONDS = 3


def _deletion(alias: str, seen: Live, live: Live) -> Change | None:
    """None where a rollback has moved the alias meanwhile."""
    return changes.deletion(live, alias) if live.aliases[alias] == seen.aliases[alias] else None


class Releases:
    """Those of one artifact. The cascade's also keep the others' up to date, and the kill switch stops them all.

    Releases take turns under one lock. A rollback takes no turn, and any release that it overtakes fails.
    """

    def __init__(self, workload: Workload, who: str = "", artifact: Artifact = "cascade") -> None:
        self._who, self._artifact = who or whoever_runs_this(), artifact
        self._workload, self._settings = workload, workload.settings.release
        self._record = LiveRecord.of(workload.store, artifact)
        self._rollbacks = Rollbacks(workload, self._who, artifact)

    @cached_property
    def _registry(self) -> "Registry":
        return open_registry(self._workload, self._artifact)

    @cached_property
    def _companions(self) -> "list[Releases]":
        return [Releases(self._workload, self._who, one) for one in COMPANIONS if self._artifact == "cascade"]

    def version(self, name: str | None) -> "Version":
        """By number or alias, or the newest. An alias is read from the live record, which MLflow may lag."""
        if self._artifact != "cascade":
            self._adopt()
        if name is None or name not in Live().aliases:
            return self._registry.version(name)
        if not (released := self._record.read().named()[name]):
            step = (
                f"`mera status` shows the newest, and `mera promote VERSION{option_for(self._artifact)}` releases one."
            )
            raise InputError(f"{model_name(self._workload, self._artifact)} has no {name}. {step}")
        found = self._registry.version(str(released.version))
        if not self._registry.has(released):
            raise InputError(
                f"The {name} is no longer in MLflow, whose version {found.number} is another one. "
                "`mera status` says what happened."
            )
        return found

    def hand_over(self, name: str) -> "tuple[Version, Path]":
        """A version and its folder, for a command that lets it act outside the gateway."""
        version, live = self.version(name), self._record.read()
        require_allowed(version, live, self._artifact)
        if live.halted:
            promote = f"mera promote {version.number}{option_for(self._artifact)}"
            raise InputError(f"The kill switch was used, so nothing may act until it is released. Run `{promote}`.")
        folder = version_folder(self._workload, self._artifact, version.content_hash)
        return version, fetch_version(self._workload, self._registry, version, folder)

    def promote(self, name: str, reason: str = "", *, force: bool = False) -> Outcome:
        return self._release(self._promote, name, self._who, reason, force)

    def start_canary(self, name: str, reason: str = "", *, force: bool = False) -> Outcome:
        return self._release(self._start, name, self._who, reason, force)

    def offer(self, version: int) -> str:
        """A cycle's last step, for the cascade. A library or a solo has no canary, so it waits for a person."""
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
        if to_teacher and self._artifact != "cascade":
            raise InputError("The kill switch stops the cascade, the programs and the solo, so it can't name one.")
        outcome = (
            self._rollbacks.kill(reason) if to_teacher else self._rollbacks.take_back(reason, version, self.catch_up)
        )
        return self.caught_up(outcome) if catches_up else outcome

    def caught_up(self, outcome: Outcome) -> Outcome:
        """A rollback's outcome, once the webhook and MLflow have been told of it or have had their time."""
        if any(one._record.pending() for one in (self, *self._companions)):
            return outcome
        try:
            warnings = promptly(self.catch_up, "MLflow", MLFLOW_SECONDS)
        except StoreError as error:
            warnings = (f"{error} A gateway or the next command brings it up to date.",)
        outcome = replace(outcome, warnings=(*outcome.warnings, *warnings))
        with suppress(OSError, MeraError):  # It may have returned to a version that turns out to be deleted.
            events = promptly(self._record.changed_in_mlflow, self._record.address)
            if said := [f"{one.text} {one.reason}" for one in events if one.revision > outcome.live.revision]:
                return replace(outcome, live=self._record.read(), warnings=(*outcome.warnings, *said))
        return outcome

    def catch_up(self) -> tuple[str, ...]:
        """Tell the webhook and MLflow, if they can be told now. Gives a warning for each that can't."""

        def follow() -> None:
            self.sync(may_replay=False)
            if waiting_for_adoption(self._workload):
                self._adopt()
                self.sync(may_replay=False)
            if self._artifact == "cascade" and self._workload.has_registry:
                bar_unregistered(self._registry, self._record.read())
            warnings.extend(
                f"The registered model {model_name(self._workload, one._artifact)} was deleted or renamed in MLflow, "
                "or restored from an older backup, "
                "so it lacks the versions that are live. Serving and rollback go on. To have MLflow follow again, "
                "run `mera cycle` and promote its version."
                for one in self._in_use()
                if self._workload.has_registry and one._mirror().is_lost(one._record.read())
            )

        warnings = self.settle_pending()
        for trouble, step in (("", self.notify), ("MLflow can't be reached: ", follow)):
            try:
                step()
            except DamagedError as error:
                warnings.append(f"{trouble}{error}")
            except Exception as error:
                warnings.append(f"{trouble}{brief(error)}. A gateway or the next command brings it up to date.")
        return tuple(warnings)

    def notify(self) -> None:
        for one in self._in_use() if self._settings.webhook_url else ():
            deliver(one._record, self._settings.webhook_url, self._workload.settings.workload.name)

    def settle_pending(self, *, asks_mlflow: bool = True) -> list[str]:
        waiting = (one for one in (self, *self._companions) if one._record.pending())
        return [warning for one in waiting for warning in one._rollbacks.settle(asks_mlflow=asks_mlflow)]

    def _in_use(self) -> "Iterator[Releases]":
        yield self
        yield from (one for one in self._companions if one._record.is_used)

    def _adopt(self) -> None:
        if self._workload.has_registry and waiting_for_adoption(self._workload):
            with self._workload.lock("release", wait=MLFLOW_SECONDS):
                adopt(self._workload, AUTOMATIC)

    def sync(self, *, may_replay: bool = True) -> None:
        """Act on aliases that were moved in MLflow, and copy the record and the restrictions back to it."""
        for one in self._in_use():
            one._follow_mlflow(may_replay)

    def _follow_mlflow(self, may_replay: bool) -> None:
        if not self._workload.has_registry:
            return
        is_pyfunc = self._artifact == "cascade"
        if not self._mirror().is_current(self._record.read()) or (is_pyfunc and not self._publisher().is_current):
            try:
                with self._workload.lock("release", wait=_TURN_SECONDS):
                    self._sync(may_replay)
                    if is_pyfunc and not (publisher := self._publisher()).is_current:
                        publisher.publish(self._missing_scopes)
            except BusyError:
                return  # Its holder does this when it has finished.

    def _publisher(self) -> Publisher:
        workload = self._workload
        with suppress(InputError):  # A gateway's own settings are as old as its process, and must not undo newer rules.
            workload = Workload.open(workload.root)
        try:
            exclusions = workload.exclusions(self._workload.disabled.read())
        except DamagedError:
            exclusions = workload.exclusions(()).model_copy(update={"disabled": None})
        return Publisher(self._registry, exclusions, self._record.read())

    def _missing_scopes(self, content_hash: str) -> dict[str, Scope] | None:
        try:
            state = open_state(self._workload.state_folder(content_hash))
            return self._workload.missing_scopes(state, content_hash) if state.scopes is None else None
        except (BrokenStateError, DamagedError, NewerFormatError):
            # This must not hold up a rollback. With no scope, it answers nothing.
            return {}

    def _mirror(self) -> Mirror:
        return Mirror(self._registry, self._record.store)

    def _sync(self, may_replay: bool = True) -> None:
        mirror = self._mirror()
        for report_id, event in shadow_proof.admissions(self._record.store).items():
            self._registry.admit(event.version or 0, report_id, event.reason)
        for alias in mirror.deleted(before := self._record.read()):
            self._record.update(partial(_deletion, alias, before), IN_MLFLOW, changes.DELETED)
        for alias, number in mirror.requests(self._record.read()).items():
            live, reason = self._record.read(), f"The alias `{alias}` was {'moved' if number else 'removed'}."
            if alias not in mirror.requests(live):  # A rollback came while the other alias was being judged.
                continue
            try:
                if alias == "previous":
                    raise InputError("Only a promotion or a rollback changes the previous champion.")
                if number is None:
                    self._record.swap(live, changes.withdrawal(live, alias), IN_MLFLOW, reason)
                    continue
                version = self._registry.version(str(number))
                if self._artifact == "cascade" and is_stale(version, live) and not may_replay:
                    return
                (self._promote if alias == "champion" else self._start)(version, live, IN_MLFLOW, reason, False)
            except StoreError:
                raise  # The request stands until the store is back.
            except (MeraError, ImportError) as error:
                self._refuse(changes.refusal(alias, number), str(error))
        mirror.copy(self._record.read())

    def _refuse(self, refusal: Change, reason: str) -> None:
        self._record.update(lambda _: refusal, IN_MLFLOW, reason)

    def _release(
        self, act: Callable[["Version", Live, str, str, bool], Outcome], name: str, who: str, reason: str, force: bool
    ) -> Outcome:
        if force and not reason.strip():
            raise InputError("--force overrides the gate, so it needs --reason TEXT.")
        if self._artifact != "cascade":
            self._adopt()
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
        if self._artifact != "cascade":
            raise InputError(
                "A library or a solo is judged on whole episodes, and a canary audits single calls, so it has none. "
                f"Use `mera promote {version.number}{option_for(self._artifact)}`."
            )
        if live.canary and live.canary.released == version.released and not (force and not version.may_serve):
            return Outcome(live, changes.stage_text(live.canary), changed=False)
        # A proof may take weeks, and serves nothing meanwhile. So it gives way to a version that needs none.
        gives_way = (version.may_serve or force) and shadow_proof.proof_underway(self._record.store, live)
        if live.canary and not gives_way:
            raise InputError(f"{changes.stage_text(live.canary)} Wait for it, or end it with `mera rollback`.")
        if live.champion == version.released:
            raise InputError(f"Version {version.number} is the champion already.")
        if live.halted and who == AUTOMATIC:
            raise InputError("The kill switch was used, so the next release must be a person's.")
        proves = version.verdict == "insufficient_evidence" and not (version.may_serve or force or who == AUTOMATIC)
        change = changes.canary_start(
            live, version.released, 0 if proves or self._settings.shadow_audits else self._settings.steps[0]
        )
        if proves:
            change = replace(change, text=f"{change.text} It is admitted once new conversations prove the margin.")
        return self._apply(version, live, change, who, reason, force, proves=proves)

    def _apply(
        self,
        version: "Version",
        live: Live,
        change: Change,
        who: str,
        reason: str,
        force: bool,
        *,
        proves: bool = False,
    ) -> Outcome:
        named = live
        if not all(gone.is_known for gone in live.rolled_back):  # Their states are barred under other numbers too.
            known = known_versions(self._workload, self._artifact)
            gone = tuple(one if one.is_known else known.get(one.version, one) for one in live.rolled_back)
            named = live.model_copy(update={"rolled_back": gone})
        evidence = require_fit(
            self._workload, self._registry, version, named, force=force, artifact=self._artifact, proves=proves
        )
        if proves:
            evidence |= shadow_proof.begin(self._workload, version, live)
            reason = reason or "Its gate had too little evidence."
        reason = reason or ("It was admitted." if version.verdict == "admitted" else "It had been forced before.")
        live = self._record.swap(live, change, who, reason, evidence)
        if force:  # Only now, since the tag lets it serve again without force.
            self._registry.tag(version.number, "forced_because", reason)
        return Outcome(live, change.text)
