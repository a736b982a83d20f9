"""The Prefect options that every stage shares."""

from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

from prefect import Task
from prefect.cache_policies import NO_CACHE

from mera.core.errors import MeraError
from mera.storage.store import StoreError

P = ParamSpec("P")
R = TypeVar("R")


def stage(*, retries: int = 0) -> Callable[[Callable[P, R]], Task[P, R]]:
    """Prefect keeps no result, since it would store pickles. A stage that can be resumed uses `plan.cycle.once`."""
    return lambda function: Task(
        function,
        retries=retries,
        retry_delay_seconds=5,
        retry_condition_fn=_may_pass,
        cache_policy=NO_CACHE,
        persist_result=False,
    )


def _may_pass(task: Any, task_run: Any, state: Any) -> bool:
    """An error of ours has a known cause, and would only happen again, unless that cause is an outage."""
    return isinstance(state.data, StoreError) or not isinstance(state.data, MeraError)
