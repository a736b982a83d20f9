"""A gateway tells the store how it is, and its metrics how the whole workload is."""

import threading
from contextlib import suppress

from mera.core.errors import MeraError
from mera.gateway.metrics import Metrics
from mera.release.health import health_of
from mera.release.heartbeats import BEAT_SECONDS, Heart
from mera.release.live import Live, LiveRecord
from mera.release.monitor import LatestEvidence
from mera.workload.folder import Workload

_CHECK_SECONDS = 15


def report_health(
    workload: Workload, url: str, metrics: Metrics, workers: int, stopping: threading.Event, evidence: LatestEvidence
) -> threading.Thread:
    """Gives the thread that writes the last heartbeat, once `stopping` is set."""
    heart = Heart(workload.store, url)

    def beat(has_stopped: bool) -> None:
        with suppress(OSError, MeraError):  # Its silence is itself an alarm.
            heart.beat(metrics.counts(), **metrics.about(workers), has_stopped=has_stopped)

    def keep_beating() -> None:
        beat(False)
        with suppress(OSError, MeraError):
            heart.clear_old()
        while not stopping.wait(BEAT_SECONDS):
            beat(False)
        beat(True)

    def keep_checking() -> None:
        while not stopping.wait(_CHECK_SECONDS):
            live, troubles = Live(), []
            try:
                live = LiveRecord(workload.store).read()
            except (OSError, MeraError) as error:
                troubles.append(str(error))
            with evidence.reusing():
                alarms = health_of(workload, None, live, None, troubles).alarms
            metrics.show_alarms((alarm.severity, alarm.kind) for alarm in alarms if alarm.severity != "note")

    threading.Thread(target=keep_checking, daemon=True).start()
    (beating := threading.Thread(target=keep_beating, daemon=True)).start()
    return beating
