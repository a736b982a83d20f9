"""Continuous batching, on a thread of its own so that any event loop can call it and none waits for it."""

import asyncio
import threading
from collections import deque
from collections.abc import Sequence
from concurrent.futures import InvalidStateError, ThreadPoolExecutor
from contextlib import suppress

from mera.core.errors import MeraError
from mera.models.batches import Batch, Call
from mera.models.drafts import Drafter, Form
from mera.models.protocol import CLOSED, Decoded
from mera.models.threads import dismiss_helpers


class Engine:
    def __init__(self, batch: Batch, terminator: int, max_tokens: int) -> None:
        self._batch = batch
        self._stop = (terminator, max_tokens)
        self._thread = ThreadPoolExecutor(1, "mera-student")
        self._lock = threading.Lock()
        self._arrived: list[Call] = []
        self._round: deque[Call] = deque()
        self._working = self._closed = False

    async def decode(self, prompt: list[int], forms: Sequence[Form] | None = None) -> Decoded:
        """Given `forms`, even none, it guesses ahead. The answer is the same either way."""
        call = Call(prompt, None if forms is None else Drafter(prompt, forms, *self._stop))
        with self._lock:
            if self._closed:
                raise MeraError(CLOSED)
            self._arrived.append(call)
        # Not at once: calls made together then start together, and a replay is batched the same way every time.
        asyncio.get_running_loop().call_soon(self._wake)
        return await asyncio.wrap_future(call.result)

    async def close(self) -> None:
        """Fails the calls that are left, once the current step has ended."""
        with self._lock:
            if self._closed:
                return
            self._closed = True
            abandoned = self._thread.submit(self._abandon)
            self._thread.shutdown(wait=False)
        await asyncio.shield(asyncio.wrap_future(abandoned))

    def _wake(self) -> None:
        with self._lock:
            if not self._working and not self._closed:
                self._working = True
                self._thread.submit(self._work)

    def _work(self) -> None:
        while self._has_work():
            try:
                self._step()
            except Exception as error:
                self._fail_batch(error)
        dismiss_helpers()

    def _has_work(self) -> bool:
        with self._lock:
            self._working = not self._closed and bool(self._batch.calls or self._round or self._arrived)
            return self._working

    def _step(self) -> None:
        for call in self._batch.calls:
            if call.result.cancelled():
                self._batch.remove(call)
        self._batch.step(self._next_waiting)
        for call in self._batch.calls:
            if call.answer.ended(*self._stop):
                self._batch.remove(call)
                with suppress(InvalidStateError):  # Cancelled during the step.
                    call.result.set_result(call.answer)

    def _next_waiting(self) -> Call | None:
        while True:
            if not self._round:
                with self._lock:
                    arrived, self._arrived = self._arrived, []
                if not arrived:
                    return None
                # Neighbours in this order share the longest prefixes. Sorting a round at a time starves no call.
                self._round.extend(sorted(arrived, key=lambda call: call.prompt))
            if not (call := self._round.popleft()).result.cancelled():
                return call

    def _fail_batch(self, error: Exception) -> None:
        calls = self._batch.calls
        self._batch.clear()  # A step that failed may have left slots half written.
        for call in calls:
            _fail(call, error)

    def _abandon(self) -> None:
        self._fail_batch(MeraError(CLOSED))
        while call := self._next_waiting():
            _fail(call, MeraError(CLOSED))


def _fail(call: Call, error: Exception) -> None:
    with suppress(InvalidStateError):
        call.result.set_exception(error)
