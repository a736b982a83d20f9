"""Call a function in a new interpreter, which shares no event loop, setting, signal handler or script with this one."""

import os
import pickle
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

from mera.core.errors import InputError, MeraError

T = TypeVar("T")
_CHILD = "from mera.core.isolation import answer; answer()"


def isolated(work: Callable[[], T]) -> T:
    """`work` and its result are pickled. What it writes to standard error goes to `sys.stderr`, as a notebook needs.

    An interrupt here interrupts it, and waits while it cleans up.
    """
    # Prefect names the caller's own flow run in these.
    environment = {name: value for name, value in os.environ.items() if not name.startswith("PREFECT__")}
    with tempfile.TemporaryFile() as file:
        child = subprocess.Popen(
            [sys.executable, "-P", "-c", _CHILD],
            stdin=subprocess.PIPE,
            stdout=file,
            stderr=subprocess.PIPE,
            env=environment,
            start_new_session=True,  # Or Ctrl-C would reach it twice.
        )
        assert child.stdin
        assert child.stderr
        try:
            with suppress(BrokenPipeError):  # It could not start, and says why.
                child.stdin.write(pickle.dumps(work))
                child.stdin.flush()
            for line in child.stderr:
                print(line.decode(errors="replace"), end="", file=sys.stderr, flush=True)
            child.wait()
        finally:
            child.communicate()  # This closes its input, which stops it if it is still at work.
        file.seek(0)
        try:
            result: T | MeraError = pickle.load(file)
        except (EOFError, pickle.UnpicklingError):
            raise MeraError(
                f"mera's process ended with code {child.returncode} before it had finished. If it printed no cause, "
                "check that the machine has free memory, and try again."
            ) from None
    if isinstance(result, MeraError):
        raise result
    return result


def answer() -> None:
    """The child's side."""
    with os.fdopen(os.dup(1), "wb") as out, open(os.devnull, "r+b") as nowhere:  # noqa: PTH123
        os.dup2(nowhere.fileno(), 1)
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        work, caller = pickle.load(sys.stdin.buffer), os.dup(0)
        os.dup2(nowhere.fileno(), 0)
        threading.Thread(target=_stop_with, args=(caller,), daemon=True).start()
        try:
            result = work()
        except KeyboardInterrupt:
            result = MeraError("The work was stopped before it had finished. Run it again to go on.")
        except MeraError as error:  # As one of the two public classes, which any caller can unpickle.
            result = (InputError if isinstance(error, InputError) else MeraError)(str(error))
        pickle.dump(result, out)


def _stop_with(caller: int) -> None:
    """The caller's end of the pipe closes when it is interrupted, and when it is killed."""
    os.read(caller, 1)
    signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)
