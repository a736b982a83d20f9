"""The terminal during a command: results on standard output, progress on standard error, library noise in a log."""

import os
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TextIO

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskID, TextColumn

from mera.core import progress

_QUIET_SECONDS = 30
_LOG_BYTES = 10 * 2**20


@contextmanager
def working(log: Path) -> Iterator[None]:
    """Show progress, and send all other output to `log`.

    The file descriptors themselves are redirected, which also catches C code, child processes and plug-ins.
    """
    fresh = log.exists() and log.stat().st_size > _LOG_BYTES
    with ExitStack() as stack:
        screen = stack.enter_context(os.fdopen(os.dup(2), "w", errors="replace"))
        file = stack.enter_context(log.open("wb" if fresh else "ab"))
        for descriptor, stream in ((1, sys.stdout), (2, sys.stderr)):
            stream.flush()
            saved = os.dup(descriptor)
            stack.callback(os.close, saved)
            stack.callback(os.dup2, saved, descriptor)
            stack.callback(stream.flush)
            os.dup2(file.fileno(), descriptor)
        display = _Display(screen)
        stack.callback(display.clear)
        stack.enter_context(progress.watching(display.update))
        stack.callback(progress.say.reset, progress.say.set(display.say))
        yield


def silence_exit(log: Path) -> None:
    """Libraries log as they shut down, after the result has been printed."""
    sys.stdout.flush()
    sys.stderr.flush()
    with log.open("ab") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)


class _Display:
    """A live bar on a terminal; elsewhere, a line now and then. Each finished stage leaves one line."""

    def __init__(self, screen: TextIO) -> None:
        self._console = Console(file=screen, markup=False, highlight=False, emoji=False, soft_wrap=True)
        self._bar: tuple[Progress, TaskID] | None = None
        self._stage, self._finished = "", False
        self._started = self._printed = 0.0
        self._first: tuple[float, float] | None = None

    def update(self, stage: str, done: float, detail: str) -> None:
        now = time.monotonic()
        if stage != self._stage or (self._finished and done < 1):
            self.clear()
            self._stage, self._finished, self._started, self._printed, self._first = (
                stage,
                False,
                now,
                now,
                None,
            )
        if self._finished:
            return
        if done >= 1:
            self.clear()
            self._finished = True
            self._console.print(f"{stage}: done in {_duration(now - self._started)}{detail and '. ' + detail}")
            return
        status = ", ".join(filter(None, [f"{done:.0%}", self._time_left(now, done), detail]))
        if self._console.is_interactive:
            self._draw(done, status)
        elif now - self._printed >= _QUIET_SECONDS:
            self._printed = now
            self._console.print(f"{stage}: {status}")

    def say(self, line: str) -> None:
        self._console.print(line)

    def clear(self) -> None:
        if self._bar:
            self._bar[0].stop()
            self._bar = None

    def _time_left(self, now: float, done: float) -> str:
        if not done:
            return ""
        # Measured from the first sign of progress, so that loading a model is not taken for the pace.
        self._first = self._first or (now, done)
        since, start = self._first
        return (
            f"{_duration((now - since) / (done - start) * (1 - done))} left" if now - since > 2 and done > start else ""
        )

    def _draw(self, done: float, status: str) -> None:
        if self._bar is None:
            columns = (TextColumn(self._stage), BarColumn(20), TextColumn("{task.description}", markup=False))
            bar = Progress(
                *columns,
                console=self._console,
                transient=True,
                refresh_per_second=2,
                redirect_stdout=False,
                redirect_stderr=False,
            )
            self._bar = bar, bar.add_task(status, total=1)
            bar.start()
        self._bar[0].update(self._bar[1], completed=done, description=status)


def _duration(seconds: float) -> str:
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes}m {rest:02}s" if minutes else f"{rest}s"
