"""The Prefect options that every task shares."""

from collections.abc import Callable
from functools import wraps
from typing import Any, ParamSpec, TypeVar

from prefect import Task
from prefect.cache_policies import NO_CACHE
from prefect.context import FlowRunContext
from prefect.utilities.annotations import opaque

from mera.core.errors import MeraError
from mera.storage.store import StoreError

P = ParamSpec("P")
R = TypeVar("R")


def task(function: Callable[P, R], *, retries: int = 0) -> Callable[P, R]:
    """Outside a flow run it is the plain function, so that the same flow also runs with no Prefect server.

    Prefect keeps no result, since it would store pickles. A stage that can be resumed uses `plan.once`.
    """
    tracked: Callable[..., R] = Task(
        function,
        retries=retries,
        retry_delay_seconds=5,
        retry_condition_fn=_may_pass,
        cache_policy=NO_CACHE,
        persist_result=False,
    )

    @wraps(function)
    def run(*arguments: P.args, **keywords: P.kwargs) -> R:
        if not FlowRunContext.get():
            return function(*arguments, **keywords)
        # Prefect would walk every call and outcome in them, twice, looking for futures.
        return tracked(*map(opaque, arguments), **{name: opaque(value) for name, value in keywords.items()})

    return run


def _may_pass(task: Any, task_run: Any, state: Any) -> bool:
    """An error of ours has a known cause, and would only happen again, unless that cause is an outage."""
    return isinstance(state.data, StoreError) or not isinstance(state.data, MeraError)
