"""The state that this worker serves. It is swapped for another only once that one is loaded and proven."""

import asyncio
import logging
import time
from contextlib import suppress

from mera.core.chat import Request
from mera.core.errors import BrokenStateError, MeraError, brief
from mera.core.slices import Usage
from mera.core.values import dumps
from mera.gateway.backends import require_judged
from mera.gateway.metrics import Metrics
from mera.models.protocol import ServingModel
from mera.release.live import Live, LiveRecord, Released
from mera.runtime.cascade import FAILED, Attempt, Student
from mera.runtime.state import State, adapter_of, open_state
from mera.workload.folder import Workload
from mera.workload.settings import GatewaySettings

logger = logging.getLogger(__name__)
_POLL_SECONDS, _RETRY_SECONDS, _RETRY_BROKEN_SECONDS = 0.25, 5, 60


class Serving:
    """A state's student, behind the limits that make the teacher the worst that can happen."""

    def __init__(self, released: Released, state: State, model: ServingModel, settings: GatewaySettings) -> None:
        self.released, self.state, self.model = released, state, model
        self.student = Student(state, model)
        self._settings = settings
        self._busy = 0

    async def __call__(self, request: Request, /) -> Attempt:
        if self._busy >= self._settings.max_student_in_flight:
            return Attempt("student", reason="student overloaded")
        self._busy += 1
        try:
            async with asyncio.timeout(self._settings.student_timeout_seconds):
                return await self.student(request)
        except TimeoutError:
            reason = "student timed out"
        except Exception as error:
            logger.error("The student failed: %s", type(error).__name__)
            reason = FAILED
        finally:
            self._busy -= 1
        return Attempt("student", reason=reason, usage=Usage.estimate(len(dumps(request.conversation)), 0))

    async def close(self) -> None:
        while self._busy:
            await asyncio.sleep(0.05)
        await self.model.close()


class Students:
    def __init__(self, workload: Workload, metrics: Metrics) -> None:
        self.champion: Serving | None = None
        self._workload, self._metrics = workload, metrics
        self._last_good = LiveRecord(workload.store / "gateway" / "last_good.json")
        self._failed: tuple[Released | None, float] = (None, 0)

    async def follow(self) -> None:
        while True:
            await self.refresh()
            await asyncio.sleep(_POLL_SECONDS)

    async def refresh(self) -> None:
        wanted = None
        try:
            wanted = self._workload.live.read().champion
            if self._failed[0] != wanted or time.monotonic() > self._failed[1]:
                await self._serve(wanted)
                self._metrics.set("not_loaded", 0)
        except Exception as error:
            wait = _RETRY_BROKEN_SECONDS if isinstance(error, BrokenStateError) else _RETRY_SECONDS
            if self._failed[0] != wanted or time.monotonic() > self._failed[1]:
                self._failed = wanted, time.monotonic() + wait
                self._metrics.set("not_loaded", 1)
                with suppress(Exception):
                    if self.champion is None and (last := self._last_good.read().champion) != wanted:
                        await self._serve(last)
                meanwhile = f"Version {self.champion.released.version}" if self.champion else "The teacher"
                cause = str(error) if isinstance(error, MeraError) else f"{type(error).__name__}: {brief(error)}."
                logger.error("The champion can't be loaded: %s %s answers meanwhile.", cause, meanwhile)

    async def _serve(self, wanted: Released | None) -> None:
        old = self.champion
        if wanted == (old and old.released):
            return
        self.champion = await self._load(wanted) if wanted else None
        self._metrics.set("champion_version", wanted.version if wanted else 0)
        logger.warning("Serving %s.", f"version {wanted.version}" if wanted else "from the teacher alone")
        with suppress(OSError):
            self._last_good.write(Live(champion=wanted))
        if old:
            await old.close()

    async def _load(self, released: Released) -> Serving:
        settings, folder = self._workload.settings, self._workload.states / released.content_hash
        state = await asyncio.to_thread(open_state, folder)
        model = await state.connect(adapter_of(folder), settings.remote)
        try:
            serving = Serving(released, state, model, settings.gateway)
            await require_judged(self._workload, released, state, serving.student, model.backend)
        except BaseException:
            await model.close()
            raise
        return serving
