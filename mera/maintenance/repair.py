"""Repair what the scans find among a workload's stored files. A damaged file is set aside, never deleted."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from mera.core.errors import brief
from mera.maintenance.replicas import replicate
from mera.maintenance.scans.damage import Damage
from mera.maintenance.scans.lake import LakeScan
from mera.maintenance.scans.mlflow import MlflowScan
from mera.maintenance.scans.store import StoreScan
from mera.maintenance.tidying import tidy
from mera.release.controller import Releases
from mera.workload.folder import Workload


@dataclass
class Repairs:
    repaired: list[str] = field(default_factory=list)
    lost: list[str] = field(default_factory=list)
    """Those that were given up."""
    damaged: list[str] = field(default_factory=list)
    """Those that are as they were."""


def repair(workload: Workload, backup: Path | None = None, *, accept_loss: bool = False) -> Repairs:
    """`backup` is a folder that `mera backup` wrote, and that has been verified."""
    store, lake, mlflow = StoreScan(workload, backup), LakeScan(workload, backup), MlflowScan(workload, backup)
    done = Repairs()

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
            mend(store.live, lake.lake, mlflow.database, store.versions, store.decisions, store.notes)
            replicate(workload, overwrite=not done.damaged)
        try:
            mend(mlflow.artifacts)
        except Exception as error:
            done.damaged.append(f"MLflow's artifacts can't be checked: {brief(error)}.")
        if (done.repaired or done.lost) and not done.damaged:
            if workload.settings.lake.keep_days:  # Old files may have given back calls that had expired.
                tidy(workload)
            Releases(workload).catch_up()
    return done
