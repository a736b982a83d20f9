"""A lock among machines: an object that its holder keeps rewriting, and that anyone may take once it is stale."""

import threading
import time
import uuid
from contextlib import suppress

from mera.storage.s3 import Objects
from mera.storage.store import StoreError

STALE_SECONDS, RENEW_SECONDS = 30.0, 5.0
_POLL_SECONDS = 0.25
_FREE = "free"


class Lease:
    """One process of a machine uses it at a time. So one that names this machine was left by a process that died."""

    def __init__(self, objects: Objects, key: str, machine: str) -> None:
        self._objects, self.key, self._machine = objects, key, machine
        self._ended = threading.Event()
        self._renewer = threading.Thread(target=self._renew, daemon=True)
        self._writing, self._written = threading.Lock(), 0.0
        self._is_lost = self._is_released = False

    def take(self, deadline: float) -> bool:
        while True:
            found = self._objects.get(self.key)
            is_open = not found or _holder(found.data) in (_FREE, self._machine) or found.age > STALE_SECONDS
            self._written = time.monotonic()
            if is_open and self._objects.put_over(self.key, _stamp(self._machine), found):
                self._renewer.start()
                return True
            if time.monotonic() >= deadline:
                return False
            time.sleep(_POLL_SECONDS)

    def is_held(self) -> bool:
        """After a silence, it asks the store first."""
        if time.monotonic() - self._written > STALE_SECONDS / 2:
            self._rewrite(self._machine)
        return not self._is_lost

    def release(self) -> None:
        self._ended.set()
        self._renewer.join()
        with suppress(StoreError):  # It goes stale instead.
            self._rewrite(_FREE)

    def _renew(self) -> None:
        while not self._ended.wait(RENEW_SECONDS):
            with suppress(StoreError):  # While the store is down, nobody else can take it either.
                self._rewrite(self._machine)

    def _rewrite(self, holder: str) -> None:
        with self._writing:
            if self._is_lost or self._is_released:
                return
            started, found = time.monotonic(), self._objects.get(self.key)
            is_ours = found is not None and _holder(found.data) == self._machine
            self._is_lost = not (is_ours and self._objects.put_over(self.key, _stamp(holder), found))
            self._written, self._is_released = started, holder == _FREE


def _stamp(holder: str) -> bytes:
    """Never the same twice, since an ETag is a hash of the content."""
    return f"{holder}\n{uuid.uuid4().hex}\n".encode()


def _holder(data: bytes) -> str:
    return data.decode(errors="replace").partition("\n")[0]
