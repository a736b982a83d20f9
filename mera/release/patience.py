"""How long a release waits for the store and for MLflow, neither of which may hold up a rollback."""

import os
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

from mera.storage.store import StoreError

STORE_SECONDS, MLFLOW_SECONDS = 8, 45
_IMPATIENCE = {"MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0", "MLFLOW_HTTP_REQUEST_TIMEOUT": "5"}
T = TypeVar("T")


def give_up_on_mlflow_soon() -> None:
    """Its client would otherwise keep trying a server that is down for minutes."""
    for name, value in _IMPATIENCE.items():
        os.environ.setdefault(name, value)


def patient_environment() -> dict[str, str]:
    """For a child whose work is too dear to lose to one slow reply from MLflow."""
    return {name: value for name, value in os.environ.items() if _IMPATIENCE.get(name) != value}


def promptly(work: Callable[[], T], what: str, seconds: float | None = None) -> T:
    """Stop waiting for a server that hangs or a lock that is never freed. The work itself may yet finish."""
    result, seconds = Future[T](), seconds or STORE_SECONDS

    def run() -> None:
        try:
            result.set_result(work())
        except Exception as error:
            result.set_exception(error)

    (thread := threading.Thread(target=run, daemon=True)).start()
    thread.join(seconds)
    if not result.done():
        raise StoreError(f"{what} did not answer in {seconds:g} seconds.")
    return result.result()
