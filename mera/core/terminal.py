"""The terminal during a command: results on standard output, progress on standard error, library noise in a log."""

import os
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import TextIO

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskID, TextColumn, TimeElapsedColumn

from mera.core import progress
from mera.core.errors import explained

_PATIENT_SECONDS, _QUIET_SECONDS = 2, 30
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
        display = stack.enter_context(_Display(screen).shown())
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


def failure_text(error: Exception, log: Path | None) -> str:
    """For an error that mera has no words of its own for. Its traceback goes to the log."""
    text = explained(error)
    if isinstance(error, ModuleNotFoundError):
        return text
    if isinstance(error, OSError) and error.filename:
        text += " Check that the path exists, that you may use it, and that its disk has room."
    if log is None:
        return text
    try:
        with log.open("a", encoding="utf-8") as file:
            traceback.print_exception(error, file=file)
    except OSError:  # Such as the full disk that is being reported.
        return text
    return f"{text} The details are in {log}."


class _Display:
    """A live bar on a terminal; elsewhere, a line now and then. Each finished stage leaves one line."""

    def __init__(self, screen: TextIO) -> None:
        self._console = Console(file=screen, markup=False, highlight=False, emoji=False, soft_wrap=True)
        self._bar: tuple[Progress, TaskID] | None = None
        self._stage, self._finished = "", False
        self._started = self._printed = 0.0
        self._first: tuple[float, float] | None = None
        self._lock, self._heard, self._is_waiting = threading.Lock(), 0.0, False

    @contextmanager
    def shown(self) -> Iterator["_Display"]:
        ended = threading.Event()
        (thread := threading.Thread(target=self._fill_silences, args=(ended,), daemon=True)).start()
        try:
            yield self
        finally:
            ended.set()
            thread.join()
            self.clear()

    def _fill_silences(self, ended: threading.Event) -> None:
        """So that work which reports no stage, such as loading MLflow, is still seen to be going on."""
        began = time.monotonic()
        while not ended.wait(_PATIENT_SECONDS / 4):
            with self._lock, suppress(OSError):
                now, name = time.monotonic(), "Working" if self._finished else self._stage or "Working"
                if self._console.is_interactive:
                    if self._bar is None and now - (self._heard or began) >= _PATIENT_SECONDS:
                        self._start_bar(name, None)
                        self._is_waiting = True
                elif now - (self._heard or began) >= (_QUIET_SECONDS if self._heard else _PATIENT_SECONDS):
                    self.say(f"{name}, {_duration(now - began)} so far")

    def update(self, stage: str, done: float, detail: str) -> None:
        with self._lock:
            self._update(stage, done, detail)

    def _update(self, stage: str, done: float, detail: str) -> None:
        now = time.monotonic()
        if self._is_waiting:
            self.clear()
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
            self.say(f"{stage}: done in {_duration(now - self._started)}{detail and '. ' + detail}")
            return
        status = ", ".join(filter(None, [f"{done:.0%}", self._time_left(now, done), detail]))
        if self._console.is_interactive:
            self._draw(done, status)
        elif now - self._printed >= _QUIET_SECONDS:
            self._printed = now
            self.say(f"{stage}: {status}")

    def say(self, line: str) -> None:
        self._heard = time.monotonic()
        self._console.print(line)

    def clear(self) -> None:
        if self._bar:
            self._bar[0].stop()
            self._bar, self._is_waiting = None, False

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
        bar, task = self._bar or self._start_bar(self._stage, 1)
        bar.update(task, completed=done, description=status)

    def _start_bar(self, name: str, total: int | None) -> tuple[Progress, TaskID]:
        status = TextColumn("{task.description}", markup=False) if total else TimeElapsedColumn()
        bar = Progress(
            TextColumn(name),
            BarColumn(20),
            status,
            console=self._console,
            transient=True,
            refresh_per_second=2,
            redirect_stdout=False,
            redirect_stderr=False,
        )
        self._bar = bar, bar.add_task("", total=total)
        bar.start()
        return self._bar


def _duration(seconds: float) -> str:
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes}m {rest:02}s" if minutes else f"{rest}s"
