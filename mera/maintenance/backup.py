"""Copy a workload's store to a folder while it is in use, and back into an empty one."""

import tempfile
from collections.abc import Iterable
from datetime import UTC, datetime
from pathlib import Path

from mera.core.artifacts import COMPANIONS
from mera.core.errors import InputError
from mera.core.private import make_folders
from mera.core.stored import Document
from mera.core.values import file_digest
from mera.lake.manifest import Manifest, files_of
from mera.lake.parquet import is_readable
from mera.maintenance.replicas import replicate
from mera.maintenance.scans.damage import LOSSES
from mera.maintenance.scans.lake import LakeScan
from mera.maintenance.scans.mlflow import MlflowScan
from mera.maintenance.scans.store import StoreScan
from mera.release import embedded
from mera.release.artifacts import ADOPTED
from mera.release.versions import open_registry
from mera.storage.store import DamagedError, Store, files_in
from mera.workload.folder import Workload

_INDEX, _STORE, _MLFLOW = "backup.json", "store", "mlflow"
_HEAD = "lake/head.json"
_RECORDS = ("", *(f"releases/{artifact}/" for artifact in COMPANIONS))
# In this order, whatever a file names is copied after it, and so is there.
_RELEASES = tuple(
    top + name for top in _RECORDS for name in ("live.json", "history.jsonl", "mirror.json", "webhook.json")
)
_VERSIONS = (
    *("reports", "states", *(f"{top}versions" for top in _RECORDS[1:]), ADOPTED),
    *("lineage", "mistakes", "edits", "last-cycle.json", LOSSES, "lake/snapshots"),
)
_TRACES = ("activity.jsonl", "experiences", "looks", "lake/redaction.key")
_NEVER_REPLACED = (
    *(top + name for top in _RECORDS for name in ("live.json", "history.jsonl", "replicas/live.json")),
    *("experiences/disabled.json", "lake/redaction.key"),
)
_NO_BACKUP = "No backup was made. Run `mera repair`."


class Backup(Document, frozen=True):
    made: datetime
    workload: str
    files: dict[str, str]
    """The SHA-256 of each."""

    @property
    def has_mlflow(self) -> bool:
        return any(name.startswith(f"{_MLFLOW}/") for name in self.files)


def back_up(workload: Workload, target: Path) -> Backup:
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise InputError(f"{target} already holds something. Name a new folder.")
    if target.resolve().is_relative_to(workload.local):
        raise InputError(f"{target} is inside what it would back up. Name a folder elsewhere.")
    _require_sound(workload)
    workload.absorb(open_too=True)
    make_folders(target.parent)
    with tempfile.TemporaryDirectory(dir=target.parent, prefix=".") as scratch:
        make_folders(draft := Path(scratch) / "draft")
        _copy_out(workload.store, _RELEASES, draft / _STORE)
        if not workload.settings.services.mlflow_uri and workload.has_registry:
            _copy_mlflow(workload.local, draft / _MLFLOW)
        _copy_out(workload.store, (*_VERSIONS, _HEAD, *_TRACES), draft / _STORE)
        lake = workload.lake.root
        manifests = [*files_in(draft / _STORE / _HEAD), *files_in(draft / _STORE / "lake/snapshots")]
        for path in files_of(lake, *map(Manifest.load, manifests)):
            workload.store.download(path, copy := draft / _STORE / path.relative_to(lake.parent))
            if not is_readable(copy):
                raise DamagedError(f"{workload.store.address(path)} can't be read. {_NO_BACKUP}")
        sums = {path.relative_to(draft).as_posix(): file_digest(path) for path in files_in(draft)}
        backup = Backup(made=datetime.now(UTC), workload=workload.settings.workload.name, files=sums)
        backup.save(draft / _INDEX)
        draft.replace(target)
    return backup


def restore(workload: Workload, source: Path, *, traces_only: bool) -> Backup:
    """One that was cut short can be run again, since the lake's head goes last."""
    backup, store = verified(source), workload.store
    if not traces_only:
        _require_same_registry(workload, backup)
    tops = _TRACES if traces_only else (*_TRACES, *_VERSIONS, *reversed(_RELEASES))
    kept = source / _STORE
    with workload.lock("cycle", wait=False), workload.lock("lake"):
        half_restored = {name: Store(kept).read(kept / name.replace("replicas/", "")) for name in _NEVER_REPLACED}
        for name, harmless in (half_restored | {_HEAD: Manifest().encoded()}).items():
            if store.read(store.root / name) not in (None, harmless):
                raise InputError(
                    f"{store.address(store.root / name)} exists, and a restore replaces nothing. Move that store "
                    "aside, or name a new one in services.store, and restore before you start a gateway on it."
                )
        if backup.has_mlflow and not traces_only:
            _copy_mlflow(source / _MLFLOW, workload.local)
        for path in (kept / "lake").glob("*/*.parquet"):
            store.upload(path, store.root / path.relative_to(kept))
        for name in tops:
            if (kept / name).exists():
                store.upload(kept / name, store.root / name)
        if head := Store(kept).load(Manifest, kept / _HEAD):
            store.save(head.reissued(), store.root / _HEAD)
        replicate(workload, overwrite=True)
    if backup.has_mlflow and not traces_only:
        for damage in MlflowScan(workload).artifacts():
            for step in damage.repairs:
                step()
    return backup


def _require_sound(workload: Workload) -> None:
    """Not MLflow's artifacts, which a restore or a repair writes again from the states and the reports."""
    if found := [*LakeScan(workload).lake(), *MlflowScan(workload).database(), *StoreScan(workload).store()]:
        raise DamagedError(" ".join([*map(str, found), _NO_BACKUP]))


def _copy_out(store: Store, names: Iterable[str], target: Path) -> None:
    for name in names:
        store.download(store.root / name, target / name)


def _copy_mlflow(source: Path, target: Path) -> None:
    embedded.copy_database(source, target)
    _copy_out(Store(source), [embedded.ARTIFACTS], target)


def verified(source: Path) -> Backup:
    if not (source / _INDEX).is_file():
        raise InputError(f"{source} has no {_INDEX}. Name a folder that `mera backup` wrote.")
    backup, found = Backup.load(source / _INDEX), {path.relative_to(source).as_posix() for path in files_in(source)}
    for name, sha256 in backup.files.items():
        if name not in found or file_digest(source / name) != sha256:
            raise InputError(f"{source / name} is missing or has changed, so nothing was restored. Use another backup.")
    return backup


def require_own(workload: Workload, backup: Backup, step: str = "") -> None:
    if backup.workload != workload.settings.workload.name:
        raise InputError(
            f"The backup is of the workload {backup.workload!r}. Set workload.name to that. {step}".strip()
        )


def _require_same_registry(workload: Workload, backup: Backup) -> None:
    """A version's number means something only in the registry that gave it."""
    step = "To take its traces and none of its versions, add --traces-only."
    require_own(workload, backup, step)
    if backup.has_mlflow and workload.settings.services.mlflow_uri:
        raise InputError(f"The backup's versions are in an embedded MLflow, and this workload has a server. {step}")
    has_database = (workload.local / embedded.DATABASE).exists()
    if backup.has_mlflow and has_database and (newest := open_registry(workload).latest()):
        is_kept = f"{_STORE}/reports/{newest.report_id}.json" in backup.files
        if not is_kept:
            raise InputError(f"The backup lacks version {newest.number}. Move {workload.local} aside first.")
