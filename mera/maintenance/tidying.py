"""Keep the lake small: compact it, let old tapes expire, and delete the files that nothing needs."""

from contextlib import closing
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta

from mera.core import progress
from mera.cycle.checkpoint import CycleCheckpoint
from mera.lake.manifest import Snapshot
from mera.lake.response_store import ResponseStore
from mera.lake.retention import expired
from mera.maintenance.forgetting import follow_erasures
from mera.release.controller import Releases
from mera.release.live import LiveRecord
from mera.workload.folder import Workload


@dataclass(frozen=True)
class Tidied:
    expired_slices: int
    deleted_files: int
    files: int

    @property
    def summary(self) -> str:
        return (
            f"{self.expired_slices:,} calls expired and {self.deleted_files:,} files were deleted. "
            f"The lake has {self.files:,} files."
        )


def tidy(workload: Workload) -> Tidied:
    lake, days, count = workload.lake, workload.settings.lake.keep_days, 0
    if days and not LiveRecord(workload.store).exists:  # Until it is first read, only MLflow knows what is live.
        Releases(workload).sync(may_replay=False)
    # No version may become live between the look at what is live and the commit.
    with workload.lock("release"), lake.writing() as head:
        follow_erasures(workload, head)
        with closing(ResponseStore(workload.local, days)) as responses:
            responses.expire()
        snapshot = head
        if days:
            snapshot, count = _expire(workload, head, datetime.now(UTC) - timedelta(days=days))
        if (snapshot := snapshot.compacted()) != head:
            lake.commit(snapshot)
        return Tidied(count, lake.sweep(), sum(map(len, snapshot.manifest.files.values())))


def _expire(workload: Workload, head: Snapshot, before: datetime) -> tuple[Snapshot, int]:
    live = LiveRecord(workload.store).read().released
    snapshots = {workload.report(one.report_id).snapshot for one in live}
    if unfinished := CycleCheckpoint.find(workload):
        snapshots.add(unfinished.manifest.id)
    for path, written in workload.lake.pins().items():
        if written < before.timestamp() and path.stem not in snapshots:
            workload.lake.unpin(path)
    judged_on = {id for one in live for id in workload.lineage.judged_on(one.content_hash)}
    return expired(head, before, list(judged_on), [one.version for one in live])


def tidy_lake(workload: Workload) -> None:
    progress.report("Tidying", 1, tidy(workload).summary)
