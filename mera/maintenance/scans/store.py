"""Damage to the rest of the store: what is live, the versions' files, people's decisions, and notes."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from mera.core.artifacts import Artifact
from mera.core.errors import MeraError
from mera.lake.queries import connect
from mera.maintenance.replicas import is_whole
from mera.maintenance.scans.damage import LOSSES, Damage, Scan, is_document, is_version
from mera.release import history
from mera.release.artifacts import ADOPTED, stored_versions, used_records, versions_folder
from mera.release.controller import Releases
from mera.release.history import AUTOMATIC
from mera.release.live import Live, LiveRecord, Released
from mera.release.mirror import last_copied
from mera.release.rollback import Rollbacks
from mera.release.versions import open_registry
from mera.runtime.state import STATE_FILE, State
from mera.storage.store import REPLICAS, DamagedError, Store
from mera.tiers.experiences.store import Shared

if TYPE_CHECKING:
    from mera.release.registry import Version

_NOTES = (
    "mirror.json",
    "webhook.json",
    "cycles.json",
    "last-cycle.json",
    "schedule.json",
    "lake/unlisted.json",
    "cycle/progress.json",
    ADOPTED,
    LOSSES,
)
_LOCAL_NOTES = ("store.json", "edition.json", "gateway/last_good.json", "backends", "replays", "speeds")


class StoreScan(Scan):
    def store(self) -> Iterator[Damage]:
        for check in (self.live, self.versions, self.decisions, self.notes):
            yield from check()

    def live(self) -> Iterator[Damage]:
        for record in used_records(self._workload):
            settle = partial(self._settle, record)
            problem = self._problem(record.path, record.read)
            if problem or (not record.exists and last_copied(record.store)[0]):
                yield self._damage(record.path, problem or "is missing", settle)
            if record.pending():
                yield self._damage(record.path, "lacks a rollback of this machine's", settle)
            if live := self._live(record.artifact):
                yield from self._history(record, live)

    def _settle(self, record: LiveRecord) -> str:
        Rollbacks(self._workload, AUTOMATIC, record.artifact).settle()
        live = record.read()
        serving = f"Version {live.champion.version} is the champion." if live.champion else "There is no champion."
        barred = ", ".join(str(one.version) for one in live.rolled_back)
        return f"It was written anew. {serving}" + f" Rolled back: version {barred}." * bool(barred)

    def _history(self, record: LiveRecord, live: Live) -> Iterator[Damage]:
        store, path = record.store, history.path_in(record.store)
        log = "history" if record.artifact == "cascade" else f"{record.artifact} history"
        kept = self._backup and LiveRecord.of(Store(self._backup / "store"), record.artifact).store

        def gaps(events: list[history.Event]) -> list[str]:
            names = (f"{log} {gap}" for gap in history.gaps([*events, *filter(None, [live.event])], live.revision))
            return [name for name in names if name not in self._accepted()]

        def rewrite(*, with_gaps: bool) -> str | None:
            events = [*(history.read(kept) if kept else ()), *history.read(store)]
            if (lost := gaps(events)) and not with_gaps:
                return None
            by_revision = {event.revision: event for event in (*events, live.event) if event}
            store.set_aside(path)
            store.write(path, b"".join(by_revision[n].model_dump_json().encode() + b"\n" for n in sorted(by_revision)))
            return self._accept(*lost) if lost else "It was written anew, whole."

        problem = self._problem(path, lambda: store.read(path))
        if not problem and live.revision:
            data, lost = store.read(path), gaps(history.events_in(store, path))
            is_cut = bool(lost) or data == b"" or not (data or b"\n").endswith(b"\n")
            problem = ("is missing" if data is None else "is cut short") if is_cut else None
        if problem:
            steps = partial(rewrite, with_gaps=False), partial(rewrite, with_gaps=True)
            yield self._damage(path, problem, steps[0], last_resort=steps[1])

    def versions(self) -> Iterator[Damage]:
        workload, seen = self._workload, set[Path]()
        for artifact in (record.artifact for record in used_records(workload)):
            live, registered = self._live(artifact) or Live(), self._registered(artifact)
            by_report, theirs = {version.report_id: version for version in registered}, set(seen)
            for released in dict.fromkeys([*live.released, *(version.released for version in registered)]):
                folder, report = self._files_of(artifact, released)
                seen.add(report)  # A cycle's versions share it.
                for path, is_sound in ((folder, partial(is_version, artifact)), (report, is_document)):
                    if path in theirs or self._name(path) in self._accepted() or self._is_sound(path, is_sound):
                        continue
                    is_there = bool(self._store.listing(path))
                    # After `mera forget`, its owner deletes the versions that learned from the calls.
                    is_wanted = is_there or released in live.released or not self._head_edition()
                    version = by_report.get(released.report_id)
                    steps = partial(self._from_mlflow, path, version, is_sound), partial(self._from_backup, path)
                    found = "is not what was stored" if is_there else "is missing"
                    yield self._damage(path, found, *steps * is_wanted, last_resort=partial(self._lose_version, path))
        states = {report["content_hash"] for report in self._cycles_reports()}
        lineages = self._store.list_replicated(workload.lineage.path("").parent)
        for path in sorted({*lineages, *map(workload.lineage.path, states)}):
            if problem := self._document_problem(path):
                copies = self._from_copies(path)
                yield self._damage(path, problem, *copies, last_resort=partial(self._give_up, path))
        mistakes = self._store.listing(workload.mistakes.path("").parent)
        for path in sorted({*mistakes, *map(workload.mistakes.path, states)}):
            if problem := self._document_problem(path):
                may = [partial(self._from_backup, path)] * self._backup_has_nothing_forgotten()
                yield self._damage(path, problem, *may, last_resort=partial(self._give_up, path))

    def _registered(self, artifact: Artifact) -> "list[Version]":
        with suppress(Exception):  # `database` and `artifacts` say why.
            return open_registry(self._workload, artifact).versions() if self._workload.has_registry else []
        return []

    def _from_mlflow(self, path: Path, version: "Version | None", is_sound: Callable[[Path], bool]) -> str | None:
        if version is None:
            return None
        with open_registry(self._workload).artifacts_of(version) as folder:
            source = folder / "report.json" if path.suffix == ".json" else folder / "model/data" / path.name
            return self._put(source, path, "MLflow's artifacts") if is_sound(source) else None

    def _files_of(self, artifact: Artifact, released: Released) -> tuple[Path, Path]:
        folder = versions_folder(self._workload, artifact) / released.content_hash
        return folder, self._workload.report_path(released.report_id)

    def _lose_version(self, path: Path) -> str:
        text, reason = self._give_up(path), f"{self._name(path)} was lost."
        for artifact in (record.artifact for record in used_records(self._workload)):
            releases = Releases(self._workload, artifact=artifact)
            for released in (self._live(artifact) or Live()).released:
                if path in self._files_of(artifact, released):
                    text += "" if artifact == "cascade" else f" {artifact}:"
                    text += f" {releases.rollback(reason, version=released.version, catches_up=False).text}"
        return text

    def decisions(self) -> Iterator[Damage]:
        """Where nothing has a copy that is sure to be current, each is given its safest value."""
        workload, ledger = self._workload, self._workload.ledger
        for path in ledger.entries():
            if problem := self._document_problem(path):
                steps = self._from_copies(path)  # An entry never changes.
                yield self._damage(path, problem, *steps, partial(self._charge_every_tape, path))
        if lost := ledger.unrecorded():
            problem = f"lacks {lost:,} of the looks that the reports show"
            yield self._damage(ledger.folder, problem, partial(self._charge_every_tape, None, lost))
        path = workload.disabled.path
        if problem := self._problem(path, workload.disabled.read):
            yield self._damage(path, problem, partial(self._from_replica, path), self._disable_all)
        path = workload.imported.path
        if problem := self._problem(path, workload.imported.read):
            steps = self._from_copies(path)  # The gate judges each anew.
            yield self._damage(path, problem, *steps, last_resort=self._import_none)

    def _import_none(self) -> str:
        self._drop(self._workload.imported.path)
        self._workload.imported.add(Shared())
        return "None is imported now. Run `mera skills import` again."

    def _charge_every_tape(self, entry: Path | None, looks: int = 1) -> str | None:
        try:
            with connect(self._workload.lake.head()) as db:
                tapes = [
                    tape for (tape,) in db.sql("SELECT DISTINCT tape_id FROM _links WHERE split = 'gate'").fetchall()
                ]
        except DamagedError:
            return None
        for _ in range(looks):
            self._workload.ledger.charge(tapes)
        if entry:
            self._drop(entry)
        return f"Which conversations were looked at is unknown, so all {len(tapes):,} in the gate split were charged."

    def _disable_all(self) -> str:
        workload, ids = self._workload, set[str]()
        with suppress(DamagedError):
            ids = {one.id for some in workload.imported.read().experiences.values() for one in some}
        for name in stored_versions(workload, "cascade"):
            with suppress(MeraError):
                if state := self._store.load(State, workload.states / name / STATE_FILE):
                    ids |= {one.id for skill in state.skillbook.skills.values() for one in skill.experiences}
        if (path := workload.disabled.path).exists():  # A copy, since for a moment no list would mean none disabled.
            self._store.upload(path, self._store.aside(path))
        workload.disabled.write(ids)
        return f"Which were disabled is unknown, so all {len(ids):,} now are. `mera skills enable` brings each back."

    def notes(self) -> Iterator[Damage]:
        """Those that are written again when they are next needed."""
        store, here = self._store, Store(self._workload.local)
        copies = Store(store.root), ("lake/copies.json",)
        stores = ((record.store, (*_NOTES, REPLICAS)) for record in used_records(self._workload))
        for place, names in (*stores, (here, _LOCAL_NOTES), copies):
            for path in (path for name in names for path in place.listing(place.root / name)):
                if self._is_scratch(path):
                    continue
                try:
                    data = place.read(path)
                except DamagedError:
                    data = b""
                if data is not None and path.suffix != ".lock" and not is_whole(path, data):
                    step = partial(self._set_aside, path, "It will be written again.", place)
                    yield Damage(place.address(path), "can't be read", [step])

    def _is_scratch(self, path: Path) -> bool:
        """Beside its documents, the cache has markers of work in progress, and the encoder's export and vectors."""
        is_exported = path.parent.name.startswith("encoder-")
        return path.is_relative_to(self._workload.replays) and (is_exported or path.suffix != ".json")
