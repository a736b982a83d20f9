"""The gateway's first process. It keeps the workers running, and does what must not hold a request up."""

import logging
import multiprocessing
import os
import signal
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from mera.core.artifacts import ARTIFACTS
from mera.core.cores import SHARED_BY
from mera.core.errors import InputError, MeraError, brief
from mera.gateway.access import Access
from mera.gateway.edits import EditFollower
from mera.gateway.health import report_health
from mera.gateway.listening import listen, url_of
from mera.gateway.metrics import SLOT_BYTES, Metrics
from mera.gateway.teacher import require_teacher
from mera.gateway.worker import STOP_SECONDS, log_to_stderr, run_worker
from mera.lake.journal import segments
from mera.maintenance.replicas import replicate
from mera.release.controller import Releases
from mera.release.heartbeats import BEAT_SECONDS
from mera.release.live import LiveRecord
from mera.release.monitor import LatestEvidence, act_on
from mera.release.patience import give_up_on_mlflow_soon
from mera.storage.store import DamagedError, Store
from mera.tiers.experiences.store import Disabled
from mera.workload.folder import Workload

logger = logging.getLogger(__name__)
_ABSORB_SECONDS, _FOLLOW_SECONDS, _FIRST_SYNC_SECONDS, _REPEAT_SECONDS = 5, 1, 20, 60
_COPY_SECONDS, _LAKE_WAIT_SECONDS = 0.5, 30
_ABSORB_BYTES, _JOURNAL_SECONDS = 16 * 2**20, 0.25
"""With this much in the journal, which is looked at this often, calls don't wait for their usual turn."""


def serve(workload: Workload, host: str, port: int, workers: int, announce: Callable[[str], None]) -> None:
    """Returns after a signal to stop, once every call is in the lake."""
    require_teacher(workload.settings.teacher)
    Access(workload.settings.gateway.api_keys_env).require_keys_for(host)
    log_to_stderr()
    give_up_on_mlflow_soon()
    stopping = threading.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: stopping.set())
    context = multiprocessing.get_context("spawn")
    os.environ[SHARED_BY] = str(workers)
    slots, synced = [context.RawArray("c", SLOT_BYTES) for _ in range(workers + 1)], context.RawValue("b", 0)
    metrics, releases = Metrics(slots, workers), Releases(workload)
    judging, evidence = workload, LatestEvidence()

    def follow() -> None:
        try:
            releases.settle_pending(asks_mlflow=False)
            releases.sync()
        finally:
            synced.value = 1

    def protect() -> None:
        with suppress(OSError, MeraError):  # What an earlier release stored has no replicas yet.
            replicate(workload)

    put_back = 0

    def absorb() -> None:
        nonlocal put_back
        put_back = workload.absorb(open_too=False, arriving_too=False, wait_seconds=_LAKE_WAIT_SECONDS)

    def rest(seconds: float) -> None:
        rest_unless_behind(workload.journal, stopping, seconds, put_back)

    def judge() -> None:
        nonlocal judging
        with suppress(InputError):  # A person may switch release.mode during a canary, or be halfway through an edit.
            judging = Workload.open(workload.root)
        with evidence.noting():
            act_on(judging, workload.lake.head())

    def start(index: int) -> Any:
        process = context.Process(target=run_worker, args=(workload.root, listener, slots, index, synced))
        process.start()
        return process

    with listen(host, port) as listener:
        if workload.store.is_remote:
            copy = partial(copy_what_is_live, workload)
            with suppress(OSError, MeraError):  # First, or a rolled-back version would serve for a moment.
                copy()
            _repeat(copy, _COPY_SECONDS, "not_polling", "A rollback would not arrive", metrics, stopping)
        processes, started = [start(index) for index in range(workers)], time.monotonic()
        beating = report_health(workload, url_of(host, listener), metrics, workers, stopping, evidence)
        announce(f"{url_of(host, listener)}/v1")
        _repeat(follow, _FOLLOW_SECONDS, "not_following", "MLflow's aliases can't be followed", metrics, stopping)
        _repeat(absorb, _ABSORB_SECONDS, "not_absorbing", "Calls are waiting in the journal", metrics, stopping, rest)
        _repeat(judge, _ABSORB_SECONDS, "not_watching", "Live evidence can't be judged", metrics, stopping)
        _repeat(releases.notify, _ABSORB_SECONDS, "not_notifying", "Changes can't be announced", metrics, stopping)
        edits = EditFollower(workload)
        _repeat(edits, _ABSORB_SECONDS, "not_proving_edits", "Edited prompts can't be followed", metrics, stopping)
        threading.Thread(target=protect, daemon=True).start()
        while not stopping.wait(0.5):
            synced.value |= time.monotonic() - started > _FIRST_SYNC_SECONDS
            metrics.publish()
            for index, process in enumerate(processes):
                if not process.is_alive() and not stopping.wait(0.2):
                    logger.error("A worker ended with code %s. Starting another.", process.exitcode)
                    processes[index] = start(index)
    for process in processes:
        process.terminate()
    deadline = time.monotonic() + STOP_SECONDS + 3
    for process in processes:
        process.join(max(0, deadline - time.monotonic()))
        process.kill()
        process.join()
    beating.join(BEAT_SECONDS)
    try:
        workload.absorb(open_too=False, wait_seconds=_LAKE_WAIT_SECONDS)
    except (OSError, MeraError) as error:
        logger.error("Calls are waiting in the journal: %s. The next command that can will store them.", brief(error))


def copy_what_is_live(workload: Workload) -> None:
    """From S3, for the workers. If a copy can't be written, the teacher answers: the old one may be rolled back."""
    here, records = Store(workload.store.root), [LiveRecord.of(workload.store, one) for one in ARTIFACTS]

    def copy(kept: LiveRecord | Disabled) -> None:
        copied = here.read(kept.path)
        try:
            stored = kept.stored()
        except DamagedError:
            stored = b""  # The workers find their copy damaged too, and give its calls to the teacher.
        if stored != copied:
            try:
                # Not over a rollback that was made on this machine while the store was being read.
                here.remove(kept.path) if stored is None else Store(kept.store.root).swap(kept.path, copied, stored)
            except OSError:
                for record in records:
                    here.remove(record.path)
                raise

    copy(records[0])
    copy(workload.disabled)
    for record in records[1:]:
        if record.path.exists() or record.is_used:  # One request, where a workload has no such thing.
            copy(record)
    workload.lake.redaction_key()


def rest_unless_behind(journal: Path, stopping: threading.Event, seconds: float, put_back: int) -> None:
    """A commit has a fixed cost, so light traffic is gathered for a while. Heavy traffic would outrun the lake.

    `put_back` is the bytes of traces that are still arriving, which another commit would not take either.
    """
    until = time.monotonic() + seconds
    while time.monotonic() < until and not stopping.is_set():
        with suppress(OSError):
            if sum(segment.size for segment in segments(journal) if segment.is_complete) >= _ABSORB_BYTES + put_back:
                return
        stopping.wait(_JOURNAL_SECONDS)


def _repeat(
    job: Callable[[], None],
    seconds: float,
    gauge: str,
    trouble: str,
    metrics: Metrics,
    stopping: threading.Event,
    rest: Callable[[float], None] | None = None,
) -> None:
    """A job's own `rest` may end early. After a failure it waits the whole time."""

    def loop() -> None:
        quiet_until = 0.0
        while not stopping.is_set():
            try:
                job()
                metrics.set(gauge, 0)
            except Exception as error:
                metrics.set(gauge, 1)
                if time.monotonic() > quiet_until:
                    quiet_until = time.monotonic() + _REPEAT_SECONDS
                    logger.error("%s: %s. The gateway goes on serving.", trouble, brief(error))
            (rest if rest and not metrics.get(gauge) else stopping.wait)(seconds)

    threading.Thread(target=loop, daemon=True).start()
