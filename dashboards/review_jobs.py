"""The Review page's replays: each in a process of its own, and one at a time."""

import secrets
import subprocess
import sys
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path

from mera.core.errors import InputError, brief
from mera.core.stored import Record
from mera.release.patience import patient_environment

_KEPT = 50


class Order(Record, frozen=True):
    root: Path
    version: int
    review: Path | None = None
    """Where to store the version's disagreements. With none, the version is judged again."""
    margin: float | None = None


class News(Record, frozen=True):
    stage: str = ""
    done: float = 0
    error: str = ""
    version: int | None = None
    """Only in the last news of a job that succeeded."""
    verdict: str = ""


@dataclass
class Job:
    order: Order
    id: str = field(default_factory=lambda: secrets.token_urlsafe(9))
    started: datetime = field(default_factory=lambda: datetime.now(UTC))
    news: News = field(default_factory=lambda: News(stage="Waiting for another replay to end"))
    is_over: bool = False


class Jobs:
    def __init__(self) -> None:
        self._jobs: list[Job] = []
        self._listing, self._turn = threading.Lock(), threading.Lock()

    def latest(self, wanted: Callable[[Job], bool]) -> Job | None:
        return next(filter(wanted, reversed(self._jobs)), None)

    def start(self, order: Order, then: Callable[[News], None] = lambda _: None) -> Job:
        """An order that is under way is not started twice. `then` is given the last news."""
        with self._listing:
            waiting = [job for job in self._jobs if not job.is_over]
            if same := next((job for job in waiting if job.order == order), None):
                return same
            judged = [job.order for job in waiting if job.order.root == order.root and not job.order.review]
            if judged and not order.review:
                raise InputError(f"Version {judged[0].version} is being judged again. Wait for that to end.")
            self._jobs = [*[job for job in self._jobs if job.is_over][-_KEPT:], *waiting, job := Job(order)]
        threading.Thread(target=self._run, args=(job, then), daemon=True).start()
        return job

    def _run(self, job: Job, then: Callable[[News], None]) -> None:
        try:
            with self._turn:
                job.news = News(stage="Starting")
                job.news = _last_news(job)
            then(job.news)
        finally:
            job.is_over = True


def _last_news(job: Job) -> News:
    command, pipe = [sys.executable, "-P", "-m", "mera.dashboards.review_worker"], subprocess.PIPE
    try:
        with subprocess.Popen(
            command, stdin=pipe, stdout=pipe, encoding="utf-8", env=patient_environment(), start_new_session=True
        ) as worker:
            assert worker.stdin
            print(job.order.model_dump_json(), file=worker.stdin, flush=True)
            for line in worker.stdout or ():
                if (news := News.model_validate_json(line)).error or news.version:
                    return news
                job.news = news
    except (OSError, ValueError) as error:
        return News(error=f"The replay could not be run: {brief(error)}.")
    return News(
        error="The replay ended early. It may have run out of memory, or else the dashboard's log has the cause."
    )
