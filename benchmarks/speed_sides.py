"""Each side of a comparison runs in a process of its own, so that it has its own peak memory and a cold cache."""

import ctypes
import multiprocessing
import resource
import sys
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any, TypeVar

from mera.core.cores import size_thread_pools

T = TypeVar("T")


def isolated(work: Callable[..., T], *arguments: Any) -> tuple[T, float]:
    """The result, and the peak resident megabytes."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch", "peft", "transformers.models.llama.modeling_llama"])
    with ProcessPoolExecutor(1, context) as pool:
        return pool.submit(_measured, work, arguments).result()


def as_a_gateway(work: Callable[..., T], *arguments: Any) -> tuple[T, float]:
    """As `isolated`, with the thread pools of a gateway's worker, which torch reads as it is imported."""
    size_thread_pools(for_serving=True)
    try:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            return pool.submit(_measured, work, arguments).result()
    finally:
        size_thread_pools()


def tune_allocator() -> None:
    """mera keeps glibc from handing freed tensors back to the kernel, so its peers get that too, at any size."""
    if sys.platform == "linux" and hasattr(libc := ctypes.CDLL(None), "mallopt"):
        trim_threshold, mmap_max = -1, -4
        libc.mallopt(trim_threshold, 2**31 - 1)
        libc.mallopt(mmap_max, 0)


def share_equal(ours: list[str], theirs: list[str]) -> float:
    return sum(one == other for one, other in zip(ours, theirs, strict=True)) / len(ours)


def _measured(work: Callable[..., T], arguments: tuple[Any, ...]) -> tuple[T, float]:
    from transformers.utils import logging

    logging.disable_progress_bar()
    result = work(*arguments)
    unit = 1 if sys.platform == "darwin" else 1024
    return result, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e6
