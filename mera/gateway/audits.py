"""Ask the teacher what it would have said, off the request's path and within a budget."""

import asyncio
import logging
import random
import time
import uuid
from collections.abc import Coroutine
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import Any

import orjson
from aiohttp import web

from mera.core.chat import Reply, Request
from mera.core.slices import Usage
from mera.core.values import Json, dumps
from mera.gateway.errors import RequestError
from mera.gateway.recorder import Recorder
from mera.gateway.students import Serving
from mera.gateway.teacher import Teacher, whole_body
from mera.runtime.cascade import Attempt, run_cascade
from mera.traces.dialects.answers import answer_of
from mera.verify.judge import UNREACHED
from mera.verify.verifiers import Verifiers
from mera.workload.settings import Settings

logger = logging.getLogger(__name__)
_MOST_AT_ONCE = 32
_BURST_HOURS = 0.1


@dataclass(frozen=True)
class Subject:
    """The live call that is audited."""

    slice_id: str
    http: web.BaseRequest
    body: Json
    request: Request


class Auditor:
    def __init__(self, settings: Settings, teacher: Teacher, recorder: Recorder, workers: int) -> None:
        self._settings, self._teacher, self._recorder = settings, teacher, recorder
        self._per_hour = settings.release.max_audits_per_hour / workers
        self._most = max(1.0, self._per_hour * _BURST_HOURS) if self._per_hour else 0
        self._allowance, self._refilled = self._most, time.monotonic()
        self._running: set[asyncio.Task[None]] = set()
        # Not the loop's own threads: live calls' checks run in those, and must not queue behind a judge.
        self._graders = ThreadPoolExecutor(_MOST_AT_ONCE, "audit")

    def answered(self, subject: Subject, serving: Serving, reply: Reply, *, by_canary: bool) -> None:
        release = self._settings.release
        if self._is_drawn(release.canary_audit_share if by_canary else release.audit_share):
            self._start(self._audit(subject, serving, Attempt("student", reply), {"in_shadow": False}))

    def shadow(self, subject: Subject, serving: Serving) -> None:
        if self._is_drawn(self._settings.release.canary_audit_share):
            self._start(self._shadow(subject, serving))

    async def close(self, seconds: float) -> None:
        if self._running:
            for task in (await asyncio.wait(self._running, timeout=seconds))[1]:
                task.cancel()

    def _is_drawn(self, share: float) -> bool:
        """Nothing about the answer has a say in this, so audits are a fair sample of those in their hour."""
        if random.random() >= share or len(self._running) >= _MOST_AT_ONCE:
            return False
        now = time.monotonic()
        self._allowance = min(self._most, self._allowance + (now - self._refilled) / 3600 * self._per_hour)
        self._refilled, allowed = now, self._allowance >= 1
        self._allowance -= allowed
        return allowed

    def _start(self, work: Coroutine[Any, Any, None]) -> None:
        self._running.add(task := asyncio.create_task(work))
        task.add_done_callback(self._ended)

    def _ended(self, task: asyncio.Task[None]) -> None:
        self._running.discard(task)
        if not task.cancelled() and (error := task.exception()):
            logger.error("An audit failed: %s", type(error).__name__)

    async def _shadow(self, subject: Subject, serving: Serving) -> None:
        started = time.monotonic()
        (attempt,) = await run_cascade([serving], subject.request)
        seconds = time.monotonic() - started if attempt.usage else None
        await self._audit(subject, serving, attempt, {"in_shadow": True, "student_seconds": seconds})

    async def _audit(self, subject: Subject, serving: Serving, attempt: Attempt, facts: Json) -> None:
        started, prices = time.time(), self._settings.prices
        facts |= {"slice_id": subject.slice_id, "version": serving.released.version}
        facts |= {"reason": attempt.reason.partition(":")[0], "cost": prices.student(attempt.usage or Usage(0, 0))}
        if reply := attempt.reply:
            # Twice, since a teacher that samples would otherwise count its own variety against the student.
            (key, one), (again, other) = await asyncio.gather(self._ask(subject), self._ask(subject))
            facts["cost"] += one + other
            if key and again:
                grading = partial(self._graded, serving.state.verifiers, subject.request, reply, key, again)
                graded, judge_cost = await asyncio.get_running_loop().run_in_executor(self._graders, grading)
                facts |= graded | {"cost": facts["cost"] + judge_cost}
            else:
                facts["reason"] = "the teacher gave no whole answer"
        self._recorder.record("audit", uuid.uuid4().hex, started, None, request=facts)

    async def _ask(self, subject: Subject) -> tuple[Reply | None, float]:
        body = orjson.dumps({key: value for key, value in subject.body.items() if not key.startswith("stream")})
        try:
            async with await self._teacher.send(subject.http, body, is_own=True) as upstream:
                answer = answer_of((await whole_body(upstream)).decode(errors="replace"), bare=False)
        except RequestError:
            return None, 0
        if upstream.status != 200 or answer.message is None:
            return None, 0
        usage = answer.usage or Usage.estimate(len(body), len(dumps(answer.message)))
        # A refusal is an answer, and one that the student did not give. A cut-off answer is none.
        is_cut = (answer.defect or "").startswith("cut off")
        return None if is_cut else Reply.from_message(answer.message), self._settings.prices.teacher(usage)

    def _graded(
        self, verifiers: Verifiers, request: Request, reply: Reply, key: Reply, again: Reply
    ) -> tuple[Json, float]:
        """With what the judge cost. What can't be graded counts against the student, as at the gate."""
        judge, settings, teacher = verifiers.judge, self._settings, None
        if judge and not judge.where.local_root:
            # One for each audit, since the spending cap is a cycle's, and a gateway would reach it in the end.
            teacher = judge.new_teacher(settings.prices.teacher, settings.teacher)
        try:
            grade = verifiers.grade(teacher)
            own, teachers = grade(request, reply, key), grade(request, again, key)
        finally:
            if teacher:
                teacher.close()
        cost = teacher.spend.dollars if teacher else 0
        if UNREACHED in (own.reason, teachers.reason):  # An outage of the judge must not roll a version back.
            return {"reason": UNREACHED}, cost
        return {"wrong": own.outcome != "pass", "teacher_disagrees": teachers.outcome == "fail"}, cost
