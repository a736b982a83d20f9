"""Cut, empty and delete each kind of stored file in turn, and count what is lost in silence. It needs no services."""

import argparse
import json
import shutil
import sys
import tarfile
import tempfile
import time
from collections.abc import Callable, Collection
from contextlib import closing
from pathlib import Path
from typing import Any

from mera.core.chat import Reply
from mera.core.errors import MeraError
from mera.core.stored import Document
from mera.core.telemetry import turn_off_telemetry
from mera.lake.forget import Selection
from mera.lake.journal import JournalWriter
from mera.lake.labels import with_labels
from mera.lake.manifest import Manifest
from mera.lake.parquet import SCHEMAS
from mera.lake.queries import connect, query
from mera.maintenance.backup import back_up
from mera.maintenance.forgetting import forget_in
from mera.maintenance.repair import repair
from mera.maintenance.scans.lake import LakeScan
from mera.maintenance.scans.mlflow import MlflowScan
from mera.maintenance.scans.store import StoreScan
from mera.release import changes
from mera.release.controller import Releases
from mera.release.live import LiveRecord, Released
from mera.release.versions import open_registry, open_version
from mera.runtime.state import StateFiles, open_state, save_state
from mera.storage.store import REPLICAS, DamagedError
from mera.tiers.experiences.store import Shared
from mera.workload.folder import Workload

ARCHIVE = Path(__file__).parent.parent / "tests/releases/0.1.0.tar.xz"
FORGOTTEN = "Write to"
"""Words that only the forgotten tape has."""
KINDS = {
    "live record": "live.json",
    "history": "history.jsonl",
    "mirror": "mirror.json",
    "last cycle": "last-cycle.json",
    "lake head": "lake/head.json",
    **{table: f"lake/{table}/*.parquet" for table in SCHEMAS if table != "actions"},  # The stored release has none.
    "snapshot": "lake/snapshots/*.json",
    "redaction key": "lake/redaction.key",
    "ledger": "looks/*.json",
    "disabled": "experiences/disabled.json",
    "imported": "experiences/imported.json",
    "state": "states/*/state.json",
    "adapter": "states/*/adapter/*.safetensors",
    "report": "reports/[0-9a-f]*.json",  # Once calls are forgotten, repair brings back only a live version's.
    "lineage": "lineage/*.json",
    "mistakes": "mistakes/*.json",
    "journal": "journal/*.jsonl",
    "replay cache": "replays/*.json",
    "last good": "gateway/last_good.json",
    "replica": f"{REPLICAS}/live.json",
    "MLflow database": "mlflow.db",
    "MLflow model": "artifacts/*/artifacts/model/MLmodel",
    "MLflow adapter": "artifacts/*/artifacts/model/data/*/adapter/*.safetensors",
}
HARMS: dict[str, Callable[[Path], object]] = {
    "cut": lambda path: path.write_bytes(path.read_bytes()[: path.stat().st_size // 2]),
    "emptied": lambda path: path.write_bytes(b""),
    "deleted": Path.unlink,
}


def prepare(folder: Path) -> Workload:
    """The stored release, once version 2 was rolled back, an experience disabled and a tape forgotten."""
    from tests.helpers import Traces, mined, order_log

    with tarfile.open(ARCHIVE) as file:
        file.extractall(folder, filter="data")
    workload = Workload.open(folder)
    (waiting,) = (path.read_bytes() for path in workload.journal.iterdir())
    _, state, report = open_version(workload, "1")
    changed = state.with_tier(state.decoder.model_copy(update={"backend": "another"}))
    second = save_state(StateFiles.stored(changed, workload.states / report.content_hash), workload.states)
    (report := report.model_copy(update={"content_hash": second.name, "cycles": ()})).save(workload.report_path("r2"))
    number = open_registry(workload).register(second, [], report, "r2", {})
    released = Released(version=number, content_hash=second.name, report_id="r2")
    LiveRecord(workload.store).update(lambda live: changes.promotion(live, released), "the drill", "To be rolled back")
    Releases(workload).rollback("It must stay so", version=number)
    with tempfile.TemporaryDirectory() as scratch:
        (traces := Traces(Path(scratch))).add(order_log(60))
        workload.imported.add(shared := Shared.of(mined(traces.dataset()).experiences))
    workload.disabled.write([next(one.id for some in shared.experiences.values() for one in some)])
    (tape,) = query(workload.lake.head(), f"SELECT tape_id FROM slices WHERE request LIKE '%{FORGOTTEN}%'")
    forget_in(workload, Selection((tape["tape_id"],)), dry_run=False)
    with workload.lake.writing() as head:
        call = query(head, "SELECT min(id) AS id FROM slices")[0]["id"]
        workload.lake.commit(with_labels(head, {call: (Reply("true"), "the drill")}))
    Document().save(workload.replays / "cache.json")  # Forgetting emptied the folder.
    repair(workload)  # The archive has neither replicas nor MLflow's artifacts.
    back_up(workload, folder / "backup")
    with closing(JournalWriter(workload.journal)) as journal:
        journal.append(json.dumps(json.loads(waiting) | {"id": "waiting"}).encode() + b"\n")
    return workload


def facts(workload: Workload) -> dict[str, Any]:
    """What each reader gives, or its error."""
    lake = workload.lake

    def tables() -> object:
        queries = [f"SELECT id FROM _{table} ORDER BY 1" for table in SCHEMAS if table != "prompts"]
        with connect(workload.snapshot("never")) as db:
            return [db.sql(text).fetchall() for text in (*queries, "SELECT count(signature) > 0 FROM slices")]

    def pinned() -> object:
        manifests = (workload.store.load(Manifest, path) for path in lake.pins())
        return [query(lake.at(one), "SELECT count(*) FROM slices") for one in manifests if one]

    def versions() -> object:
        return [version.released for version in open_registry(workload).versions()]

    def live() -> object:
        record = LiveRecord(workload.store).read()
        return record.champion, record.canary, [one.version for one in record.rolled_back]

    states = sorted(path.name for path in workload.states.iterdir())
    readers: dict[str, Callable[[], object]] = {
        "tables": tables,
        "pinned": pinned,
        "key": lake.redaction_key,
        "live": live,
        "history": LiveRecord(workload.store).history,
        "looks": workload.ledger.counts,
        "disabled": workload.disabled.read,
        "imported": workload.imported.read,
        "versions": versions,
        "states": lambda: [open_state(workload.states / name) for name in states],
        "reports": lambda: [workload.report(one.report_id) for one in open_registry(workload).versions()],
        "lineage": lambda: [workload.lineage.judged_on(name) for name in states],
    }
    found: dict[str, Any] = {}
    for name, read in readers.items():
        try:
            found[name] = read()
        except MeraError as error:
            found[name] = error
    return found


def named(workload: Workload) -> list[str]:
    checks = LakeScan(workload).lake, (mlflow := MlflowScan(workload)).database, StoreScan(workload).store
    return [str(one) for check in (*checks, mlflow.artifacts) for one in check()]


def _is_unsafe(workload: Workload, before: dict[str, Any]) -> bool:
    """Whether something came back that must not."""
    live, second = LiveRecord(workload.store).read(), next(one for one in before["versions"] if one.version == 2)
    return bool(
        not live.was_rolled_back(second)
        or second in live.released
        or before["looks"] - workload.ledger.counts()
        or before["disabled"] - workload.disabled.read()
        or query(workload.lake.head(), f"FROM _calls WHERE request LIKE '%{FORGOTTEN}%'")
    )


def _faults(sound: Path, before: dict[str, Any], kind: str, harm: str, scratch: Path) -> list[str]:
    def damaged(name: str) -> Workload:
        folder = shutil.copytree(sound, scratch / name, ignore=shutil.ignore_patterns("backup", "student"))
        HARMS[harm](max((folder / ".mera").glob(KINDS[kind]), key=lambda path: (path.stat().st_size, path)))
        return Workload.open(folder)

    stopped, workload = damaged("stopped"), damaged("repaired")
    Releases(stopped).rollback("A drill", to_teacher=True, catches_up=kind == "MLflow database")
    live = LiveRecord(stopped.store).read()
    found = {
        "not_stopped": bool(live.champion or live.canary or LiveRecord(stopped.store).pending()) or not live.halted
    }
    said, seen = named(workload), facts(workload)
    is_in_quarantine = kind == "journal" and query(
        workload.lake.head(), "FROM quarantine WHERE reason LIKE '%journal%'"
    )
    changed = [name for name, fact in seen.items() if fact != before[name] and not isinstance(fact, MeraError)]
    found["silent"] = seen != before and not (said or is_in_quarantine)
    # These decide what is served and judged, so it is not enough that `mera doctor` would name them.
    found["silent"] |= bool(
        {*changed} - {"history", "pinned", "lineage", "imported", *["tables"] * bool(is_in_quarantine)}
    )
    if said and kind not in ("MLflow model", "MLflow adapter"):
        try:
            back_up(workload, scratch / "backup")
            found["backed_up"] = True
        except DamagedError:
            pass
    repaired = [workload]
    if repair(workload).damaged:
        repaired.append(damaged("without"))
        repair(repaired[-1], accept_loss=True)
        repair(workload, sound / "backup")
    if any(map(named, repaired)):
        found["unrepaired"] = True
    else:
        # A lost journal file has no copy. Without their replicas, these two lists come back stricter than they were.
        differ = {name for name, fact in facts(workload).items() if fact != before[name]}
        found["unrepaired"] = bool(differ - {"looks", "disabled", *["tables"] * bool(is_in_quarantine)})
        found["unsafe"] = any(_is_unsafe(one, before) for one in repaired)
    return [fault for fault, is_so in found.items() if is_so]


def drill(kinds: Collection[str] = KINDS, harms: Collection[str] = HARMS, *, replicas: bool = True) -> dict[str, Any]:
    """Without `replicas`, the workload is as an earlier release would have left it."""
    what: dict[str, list[str]] = {name: [] for name in ("silent", "not_stopped", "backed_up", "unrepaired", "unsafe")}
    with tempfile.TemporaryDirectory() as folder:
        sound = prepare(Path(folder) / "sound")
        if not replicas:
            shutil.rmtree(sound.local / REPLICAS)
        before = facts(Workload.open(shutil.copytree(sound.root, Path(folder) / "read")))
        if failed := [fact for fact in before.values() if isinstance(fact, MeraError)]:
            raise failed[0]
        cases = [(kind, harm) for kind in kinds for harm in harms if replicas or kind != "replica"]
        for kind, harm in cases:
            with tempfile.TemporaryDirectory(dir=folder) as scratch:
                faults = _faults(sound.root, before, kind, harm, Path(scratch))
            print(f"{kind} {harm}: {', '.join(faults) or 'ok'}", file=sys.stderr, flush=True)
            for fault in faults:
                what[fault].append(f"{kind} {harm}")
    return {"damaged_files": len(cases), **{name: len(found) for name, found in what.items()}, "what_failed": what}


def main() -> None:
    turn_off_telemetry()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kind", action="append", choices=KINDS, help="Only this kind of file. It may be repeated.")
    parser.add_argument("--no-replicas", action="store_true", help="As a workload that 0.1.0 has just left.")
    given, started = parser.parse_args(), time.monotonic()
    figures = drill(given.kind or KINDS, replicas=not given.no_replicas)
    print(json.dumps(figures | {"minutes": (time.monotonic() - started) / 60}))


if __name__ == "__main__":
    main()
