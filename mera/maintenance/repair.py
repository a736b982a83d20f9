"""Find what is damaged among a workload's stored files, and repair it. A damaged file is set aside, never deleted."""

import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import orjson

from mera.core.artifacts import Artifact
from mera.core.errors import BrokenStateError, MeraError, brief
from mera.core.stored import Document
from mera.core.values import Json
from mera.cycle.checkpoint import discard_unfinished
from mera.lake.manifest import Manifest, files_of, is_key
from mera.lake.parquet import is_readable
from mera.lake.queries import connect
from mera.lake.salvage import MINED, go_on_without, mine_again, rebuild_head
from mera.maintenance.replicas import is_whole, replicate
from mera.maintenance.tidying import tidy
from mera.release import embedded, history
from mera.release.artifacts import (
    ADOPTED,
    candidate_in,
    register_artifact,
    stored_versions,
    used_records,
    verify,
    version_folder,
    versions_folder,
)
from mera.release.controller import Releases
from mera.release.history import AUTOMATIC
from mera.release.live import Live, LiveRecord, Released
from mera.release.mirror import last_copied, note_in
from mera.release.restrictions import MARK, RESTRICTIONS_FILE
from mera.release.rollback import Rollbacks
from mera.release.versions import open_registry
from mera.runtime.state import STATE_FILE, State, open_state
from mera.storage.store import REPLICAS, DamagedError, Store, files_in
from mera.tiers.experiences.store import Shared
from mera.verify.plugins import local_modules
from mera.workload.folder import Workload

if TYPE_CHECKING:
    from mera.release.registry import Registry, Version

Step = Callable[[], str | None]
"""Says what it did, or gives None if it can't help."""

LOSSES = "losses.json"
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


@dataclass(frozen=True)
class Damage:
    file: str
    problem: str
    repairs: Sequence[Step] = ()
    """Each loses nothing that matters, and is tried in turn."""
    last_resort: Step | None = None
    """How to go on without the file, if a person accepts that."""

    def __str__(self) -> str:
        return f"{self.file} {self.problem}."


@dataclass
class Repairs:
    repaired: list[str] = field(default_factory=list)
    lost: list[str] = field(default_factory=list)
    """Those that were given up."""
    damaged: list[str] = field(default_factory=list)
    """Those that are as they were."""


class _Losses(Document, frozen=True):
    accepted: tuple[str, ...] = ()


def repair(workload: Workload, backup: Path | None = None, *, accept_loss: bool = False) -> Repairs:
    """`backup` is a folder that `mera backup` wrote, and that has been verified."""
    scan, done = Scan(workload, backup), Repairs()

    def mend(*checks: Callable[[], Iterator[Damage]]) -> None:
        for damage in (damage for check in checks for damage in check()):
            if how := next(filter(None, (step() for step in damage.repairs)), None):
                done.repaired.append(f"{damage} {how}")
            elif accept_loss and damage.last_resort and (how := damage.last_resort()):
                done.lost.append(f"{damage} {how}")
            else:
                done.damaged.append(str(damage))

    with workload.lock("cycle", wait=False):
        with workload.lock("release"), workload.lock("lake"), workload.lock("experiences"):
            mend(scan.live, scan.lake, scan.database, scan.versions, scan.decisions, scan.notes)
            replicate(workload, overwrite=not done.damaged)
        try:
            mend(scan.artifacts)
        except Exception as error:
            done.damaged.append(f"MLflow's artifacts can't be checked: {brief(error)}.")
        if (done.repaired or done.lost) and not done.damaged:
            if workload.settings.lake.keep_days:  # Old files may have given back calls that had expired.
                tidy(workload)
            Releases(workload).catch_up()
    return done


class Scan:
    """Each check changes nothing, and yields lazily, so that it sees what was repaired before."""

    def __init__(self, workload: Workload, backup: Path | None = None) -> None:
        self._workload, self._store, self._backup = workload, workload.store, backup

    def store(self) -> Iterator[Damage]:
        """All but the lake and MLflow."""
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

    def lake(self) -> Iterator[Damage]:
        lake, store = self._workload.lake, self._store
        unreadable = {path for path in lake.files() if not self._is_sound(path, is_readable)}
        if problem := self._problem(lake.head_path, lake.stored_head):
            kinds = self._workload.settings.privacy.kinds
            yield self._damage(lake.head_path, problem, lambda: rebuild_head(lake, unreadable, kinds))
        yield from self._key()
        pins = {}
        for path in sorted({*store.list_replicated(lake.pin_path("").parent), *self._expected_pins()}):
            if problem := self._document_problem(path):
                steps = partial(self._from_replica, path), partial(self._from_backup, path)
                yield self._damage(path, problem, *steps, last_resort=partial(self._give_up, path))
            with suppress(DamagedError):
                pins[path] = store.load(Manifest, path) or Manifest()
        if not (head := self._head()):
            return
        manifests, stored = [head, *pins.values()], lake.files().keys()
        unsound = (unreadable & stored) | (files_of(lake.root, *manifests) - stored)
        for path in sorted(unsound, key=lambda path: (path.parent.name in MINED, path)):
            problem = "can't be read" if path in stored else "is missing"
            if listing := next((one for one in manifests if path in files_of(lake.root, one)), None):
                steps = partial(self._mine_again, path, listing), partial(self._table_from_backup, path)
                yield self._damage(path, problem, *steps, last_resort=partial(self._lose_table, path, pins))
            else:
                yield self._damage(path, problem, partial(self._set_aside, path, "No snapshot needed it."))

    def _expected_pins(self) -> Iterator[Path]:
        for report in () if self._workload.settings.lake.keep_days else self._cycles_reports():
            yield self._workload.lake.pin_path(report["snapshot"])

    def _mine_again(self, path: Path, manifest: Manifest) -> str | None:
        with suppress(DamagedError):
            if path.parent.name in MINED:
                mine_again(self._workload.lake, path, manifest)
                return "It was mined again from the calls."
        return None

    def _table_from_backup(self, path: Path) -> str | None:
        has_no_text = path.parent.name in ("links", "audits")
        return self._from_backup(path) if has_no_text or self._backup_has_nothing_forgotten() else None

    def _lose_table(self, path: Path, pins: dict[Path, Manifest]) -> str:
        lake, text = self._workload.lake, "It is not in the head."
        if path in (listed := files_of(lake.root, lake.stored_head().manifest)):
            lost = {one for one in {*listed, *lake.files()} if not self._is_sound(one, is_readable)}
            text = go_on_without(lake, lost)
        for pin in (pin for pin, manifest in pins.items() if path in files_of(lake.root, manifest)):
            self._give_up(pin)
            discard_unfinished(self._workload)
            text += f" The snapshot {pin.stem} can no longer be read."
        self._store.set_aside(path)
        return text

    def _key(self) -> Iterator[Damage]:
        store, path, head = self._store, self._workload.lake.key_path, self._head()
        try:
            key = store.read_replicated(path)
        except DamagedError:
            key = b""
        if key is not None and is_key(key):
            if store.is_remote and path.exists() and path.read_bytes() != key:
                path.unlink()  # Only this machine's copy, which is fetched again.
        elif key is not None or (head and head.redacted):
            problem = "is not a whole key" if store.listing(path) else "is missing"
            steps = partial(self._from_replica, path), partial(self._from_backup, path)
            yield self._damage(path, problem, *steps, last_resort=self._new_key)

    def _new_key(self) -> str:
        lake = self._workload.lake
        for path in (lake.key_path, self._store.replica(lake.key_path)):
            self._store.set_aside(path)
        lake.make_key()
        return "There is a new key, so a value that was seen before will get another stand-in."

    def database(self) -> Iterator[Damage]:
        local = self._workload.local
        if not self._workload.settings.services.mlflow_uri:
            try:
                embedded.require_sound(local, thorough=True)
            except DamagedError as error:
                path = local / embedded.DATABASE
                yield Damage(str(path), _cause(error, str(path)), [self._database_from_backup], self._new_database)

    def _database_from_backup(self) -> str | None:
        if not (self._backup and (self._backup / "mlflow" / embedded.DATABASE).exists()):
            return None
        embedded.set_aside(self._workload.local)
        embedded.copy_database(self._backup / "mlflow", self._workload.local)
        return f"It was restored from the backup. {self._register_again()}"

    def _new_database(self) -> str:
        embedded.set_aside(self._workload.local)
        embedded.start_afresh(self._workload.local)
        return f"There is a new one, without the old runs' settings and pages. {self._register_again()}"

    def _register_again(self) -> str:
        count = sum(map(self._register, used_records(self._workload)))
        return f"{count:,} versions were registered again. Restart any gateway or dashboard."

    def _register(self, record: LiveRecord) -> int:
        """In the order of their reports, but a version that the live record names goes back to its own number."""
        workload, artifact = self._workload, record.artifact
        registry, live = open_registry(workload, artifact), self._live(artifact) or Live()
        known, written = registry.versions(), self._store.listing(workload.report_path("").parent)
        numbered = {one.version: one.report_id for one in (*live.released, *live.rolled_back) if one.is_known}
        taken = {*numbered.values(), *(version.report_id for version in known)}
        waiting = [path.stem for path in sorted(written, key=written.__getitem__) if path.stem not in taken]
        waiting = [report_id for report_id in waiting if artifact == "cascade" or self._made(artifact, report_id)]
        for number, report_id in sorted(numbered.items()):
            if all(version.report_id != report_id for version in known):
                waiting.insert(max(0, number - 1 - (known[0].number if known else 0)), report_id)
        count = 0
        for report_id in waiting:
            with suppress(MeraError):  # A version whose files are damaged too.
                report = workload.report(report_id)
                if artifact == "cascade":
                    state = workload.state_folder(report.content_hash)
                    checks = local_modules(workload.root, open_state(state).plugins)
                    registry.register(state, checks, report, report_id, {})
                    count += 1
                elif self._made(artifact, report_id):
                    count += bool(register_artifact(workload, artifact, report, report_id))
        record.store.remove(note_in(record.store))  # Or its old aliases would pass for requests.
        return count

    def _made(self, artifact: Artifact, report_id: str) -> bool:
        """Whether the report's cycle made such a version, and its files are sound."""
        with suppress(MeraError):
            folder = candidate_in(self._workload, artifact, self._workload.report(report_id))
            return folder is not None and _is_version(artifact, folder)
        return False

    def versions(self) -> Iterator[Damage]:
        workload, seen = self._workload, set[Path]()
        for artifact in (record.artifact for record in used_records(workload)):
            live, registered = self._live(artifact) or Live(), self._registered(artifact)
            by_report, theirs = {version.report_id: version for version in registered}, set(seen)
            for released in dict.fromkeys([*live.released, *(version.released for version in registered)]):
                folder, report = self._files_of(artifact, released)
                seen.add(report)  # A cycle's versions share it.
                for path, is_sound in ((folder, partial(_is_version, artifact)), (report, _is_document)):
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
                steps = partial(self._from_replica, path), partial(self._from_backup, path)
                yield self._damage(path, problem, *steps, last_resort=partial(self._give_up, path))
        mistakes = self._store.listing(workload.mistakes.path("").parent)
        for path in sorted({*mistakes, *map(workload.mistakes.path, states)}):
            if problem := self._document_problem(path):
                may = [partial(self._from_backup, path)] * self._backup_has_nothing_forgotten()
                yield self._damage(path, problem, *may, last_resort=partial(self._give_up, path))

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

    def artifacts(self) -> Iterator[Damage]:
        """They are copies of a version's files and report."""
        if not self._workload.has_registry or any(self.database()):
            return
        for artifact in (record.artifact for record in used_records(self._workload)):
            registry = open_registry(self._workload, artifact)
            versions = registry.versions()
            is_restricted = bool(versions and registry.model_tag(MARK))
            for version in versions:
                name = f"artifacts {version.run_id}"
                if name not in self._accepted():
                    with registry.artifacts_of(version) as folder:
                        is_sound = _is_model(artifact, folder, version.content_hash)
                        is_sound = is_sound and (not is_restricted or _is_document(folder / RESTRICTIONS_FILE))
                    if not is_sound:
                        which = f"version {version.number}" + f" of the {artifact}" * (artifact != "cascade")
                        file = f"MLflow's copy of {which}, in the artifacts of run {version.run_id},"
                        step = partial(self._log_again, artifact, registry, version)
                        yield Damage(file, "is missing or not whole", [step], partial(self._accept, name))

    def _log_again(self, artifact: Artifact, registry: "Registry", version: "Version") -> str | None:
        workload = self._workload
        try:
            folder, report = (
                version_folder(workload, artifact, version.content_hash),
                workload.report(version.report_id),
            )
            verify(artifact, folder)
        except MeraError:
            return None
        if artifact == "cascade":
            registry.log_model(version.run_id, folder, local_modules(workload.root, open_state(folder).plugins), report)
            registry.tag_model(MARK, "outdated")
            Releases(workload).catch_up()
        else:
            registry.log_files(version.run_id, folder, report)
        return "It was written again from the store."

    def decisions(self) -> Iterator[Damage]:
        """Where nothing has a copy that is sure to be current, each is given its safest value."""
        workload, ledger = self._workload, self._workload.ledger
        for path in ledger.entries():
            if problem := self._document_problem(path):
                steps = partial(self._from_replica, path), partial(self._from_backup, path)  # An entry never changes.
                yield self._damage(path, problem, *steps, partial(self._charge_every_tape, path))
        if lost := ledger.unrecorded():
            problem = f"lacks {lost:,} of the looks that the reports show"
            yield self._damage(ledger.folder, problem, partial(self._charge_every_tape, None, lost))
        path = workload.disabled.path
        if problem := self._problem(path, workload.disabled.read):
            yield self._damage(path, problem, partial(self._from_replica, path), self._disable_all)
        path = workload.imported.path
        if problem := self._problem(path, workload.imported.read):
            steps = partial(self._from_replica, path), partial(self._from_backup, path)  # The gate judges each anew.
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

    def _damage(self, path: Path, problem: str, *repairs: Step, last_resort: Step | None = None) -> Damage:
        return Damage(self._store.address(path), problem, repairs, last_resort)

    def _problem(self, path: Path, read: Callable[[], object]) -> str | None:
        try:
            read()
        except DamagedError as error:
            return _cause(error, self._store.address(path))
        return None

    def _document_problem(self, path: Path) -> str | None:
        """For one that should be there."""
        try:
            data = self._store.read(path)
        except DamagedError as error:
            return _cause(error, self._store.address(path))
        if data is None:
            return None if self._name(path) in self._accepted() else "is missing"
        return None if is_whole(path, data) else "can't be read"

    def _is_sound(self, path: Path, test: Callable[[Path], bool]) -> bool:
        """The store's own. If only this machine's copy differs, that is fetched again."""
        if not self._store.is_remote:
            return test(path)
        with tempfile.TemporaryDirectory(dir=self._store.root, prefix=".") as scratch:
            try:
                self._store.download(path, fresh := Path(scratch) / path.name)
            except DamagedError:
                return False
            if (is_sound := test(fresh)) and path.exists() and not test(path):
                self._store.refresh(path)
            return is_sound

    def _live(self, artifact: Artifact) -> Live | None:
        with suppress(DamagedError):
            return LiveRecord.of(self._workload.store, artifact).read()
        return None

    def _head(self) -> Manifest | None:
        with suppress(DamagedError):
            return self._workload.lake.stored_head().manifest
        return None

    def _head_edition(self) -> str:
        """Empty if nothing was ever forgotten."""
        return head.edition if (head := self._head()) else "unknown"

    def _backup_has_nothing_forgotten(self) -> bool:
        kept = self._backup and Store(self._backup).load(Manifest, self._backup / "store/lake/head.json")
        return isinstance(kept, Manifest) and kept.edition == self._head_edition()

    def _registered(self, artifact: Artifact) -> "list[Version]":
        with suppress(Exception):  # `database` and `artifacts` say why.
            return open_registry(self._workload, artifact).versions() if self._workload.has_registry else []
        return []

    def _cycles_reports(self) -> Iterator[Json]:
        for path in self._store.listing(self._workload.report_path("").parent):
            with suppress(orjson.JSONDecodeError, DamagedError):
                if (report := orjson.loads(self._store.fetch(path).read_bytes())).get("cycles"):
                    yield report

    def _from_replica(self, path: Path) -> str | None:
        with suppress(DamagedError):
            if (data := self._store.read(self._store.replica(path))) and is_whole(path, data):
                self._store.set_aside(path)
                if path == self._workload.lake.key_path:
                    self._store.secret(path, lambda: data)
                else:
                    self._store.write(path, data)
                return "It was restored from its replica."
        return None

    def _from_backup(self, path: Path) -> str | None:
        source = self._backup and self._backup / "store" / self._name(path)
        return self._put(source, path, "the backup") if source and source.exists() else None

    def _put(self, source: Path, path: Path, origin: str) -> str:
        self._store.set_aside(path)
        self._store.upload(source, path)
        return f"It was restored from {origin}."

    def _set_aside(self, path: Path, why: str, store: Store | None = None) -> str:
        (store or self._store).set_aside(path)
        return f"It was set aside. {why}"

    def _drop(self, path: Path) -> str:
        self._store.set_aside(self._store.replica(path))
        return self._set_aside(path, "The workload goes on without it.")

    def _give_up(self, path: Path) -> str:
        self._drop(path)
        return self._accept(self._name(path))

    def _accept(self, *names: str) -> str:
        self._store.save(_Losses(accepted=tuple(sorted({*self._accepted(), *names}))), self._store.root / LOSSES)
        return "The workload goes on without what was lost."

    def _accepted(self) -> tuple[str, ...]:
        with suppress(DamagedError):
            return (self._store.load(_Losses, self._store.root / LOSSES) or _Losses()).accepted
        return ()

    def _name(self, path: Path) -> str:
        return path.relative_to(self._store.root).as_posix()


def _cause(error: DamagedError, address: str) -> str:
    return str(error).removeprefix(f"{address} ").removesuffix(". Run `mera repair`.")


def _is_document(path: Path) -> bool:
    return path.is_file() and is_whole(path, path.read_bytes())


def _is_version(artifact: Artifact, folder: Path) -> bool:
    try:
        verify(artifact, folder)
    except BrokenStateError:
        return False
    return True


def _is_model(artifact: Artifact, folder: Path, content_hash: str) -> bool:
    has_files = _is_document(folder / "report.json") and _is_version(artifact, folder / "model/data" / content_hash)
    if artifact != "cascade":
        return has_files
    sizes = {path.name: path.stat().st_size for path in files_in(folder / "model") if path.parent.name == "model"}
    return (
        has_files
        and all(sizes.get(name) for name in ("MLmodel", "conda.yaml", "python_env.yaml", "requirements.txt"))
        and b"utc_time_created" in (folder / "model/MLmodel").read_bytes()  # MLflow writes it last.
    )
