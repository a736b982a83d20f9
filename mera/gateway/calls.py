"""One model call, from the client's request to its record and its reply."""

import asyncio
import time
import uuid
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import aiohttp
import orjson
from aiohttp import web
from multidict import CIMultiDict

from mera.core.chat import Request
from mera.core.slices import Usage
from mera.core.values import Json, parse_container
from mera.gateway.audits import Auditor, Subject
from mera.gateway.draws import Draw, Draws
from mera.gateway.errors import RequestError
from mera.gateway.metrics import Metrics
from mera.gateway.recorder import Recorder
from mera.gateway.relay import Relay
from mera.gateway.replies import as_stream, completion
from mera.gateway.students import Serving, Students
from mera.gateway.teacher import Teacher, reaching, returned_headers, whole_body
from mera.gateway.validation import check_chat, parse_body
from mera.models.support import unsupported
from mera.runtime.cascade import UNKNOWN, run_cascade
from mera.traces.calls import tape_name_in
from mera.traces.dialects.answers import BY_AN_ERROR, answer_of, is_response
from mera.traces.dialects.requests import request_of
from mera.traces.loose import as_count
from mera.workload.settings import Settings

_EVENTS = "text/event-stream"
_LAST_WORDS_SECONDS = 5
"""How long a finished answer waits for the token counts that follow it."""


@dataclass(frozen=True)
class Services:
    settings: Settings
    teacher: Teacher
    students: Students
    draws: Draws
    recorder: Recorder
    metrics: Metrics
    auditor: Auditor


class ModelCall:
    def __init__(self, services: Services, http: web.BaseRequest, raw: bytes, api: str) -> None:
        self._services, self._http, self._raw, self._is_chat = services, http, raw, api == "chat"
        self._body = parse_body(raw)
        if self._is_chat:
            check_chat(self._body)
        self._id, self._started = uuid.uuid4().hex, time.time()
        name = http.headers.get("x-mera-tape", "").encode(errors="replace").decode()
        self._tape = name or tape_name_in(self._body.get("metadata"))
        self._drawn: tuple[Draw, Request] | None = None
        self._relay: Relay | None = None
        self._is_recorded = False
        self._facts: Json = {
            **{"api": api, "served_by": "teacher", "route": "direct", "key_chance": 1, "student_cost": 0},
            **{"reason": "no champion" if self._is_chat else "not a chat completion", "verdicts": {}},
            **{"state": None, "version": None, "cut": None, "error": None},
            "retries": as_count(http.headers.get("x-stainless-retry-count")),
        }

    async def respond(self) -> web.StreamResponse:
        try:
            if self._is_chat and self._services.students.loaded and (answered := await self._offer()):
                return answered
            self._facts["served_by"] = "teacher"
            return await self._ask_teacher()
        except RequestError as error:
            response = error.response()
            # A teacher that took the request and then timed out or broke off may well have billed it.
            billed = error.status == 504 or "Connect" not in str(error)
            response.headers.update(self._record(None, **{"cut" if billed else "error": str(error).rstrip(".")}))
            return response
        except (asyncio.CancelledError, ConnectionError):
            self._record(self._relay and self._relay.so_far(), cut="cut off when the client left")
            raise

    async def _offer(self) -> web.Response | None:
        """The tape's number puts it in the holdout, with the canary, or with the champion. None means the teacher."""
        services, facts = self._services, self._facts
        students, holdout = services.students, services.settings.gateway.holdout
        champion, canary = students.champion, students.canary
        share = students.live.canary.share if canary and students.live.canary else 0
        serving = [student for student in (champion, canary if share else None) if student]
        try:
            request = request_of(self._body)  # In the form that the lake has it, and so that replay saw.
            draw, needs = services.draws.draw(self._tape, request), self._unsupported()
            knowing = [student for student in serving if student.state.skillbook.knows(request)]
        except Exception:
            facts["reason"] = "uses a form that can't be read"
            return None
        self._drawn, subject = (draw, request), Subject(self._id, self._http, self._body, request)
        if canary and not share and not needs:
            services.auditor.shadow(subject, canary)
        # Counted down from 1, so that a growing share keeps every tape that it had.
        student = canary if 1 - draw.value <= share * (1 - holdout) else champion
        if student:
            facts |= {"state": student.released.content_hash, "version": student.released.version}
        if serving and (needs or not knowing):  # In any tape it is the teacher's, so it is a fair sample of its kind.
            facts["reason"] = f"uses {needs}" if knowing else UNKNOWN
        elif serving and (draw.value < holdout or student is None):
            # With no champion, every tape but the canary's is the teacher's.
            facts["key_chance"] = holdout if champion else 1 - share * (1 - holdout)
            facts |= {"route": "holdout", "reason": "holdout"} if champion else {}
        elif student:
            return await self._ask_student(student, subject)
        return None

    async def _ask_student(self, student: Serving, subject: Subject) -> web.Response | None:
        services, facts, started = self._services, self._facts, time.monotonic()
        facts |= {"served_by": "student", "route": "abandoned", "reason": "client left", "key_chance": 0}
        try:
            (attempt,) = await run_cascade([student], subject.request)
        finally:  # A client that gave up waiting is evidence of a slow student.
            facts["student_seconds"] = time.monotonic() - started
        facts |= {"verdicts": attempt.verdicts} | ({} if attempt.was_tried else {"student_seconds": None})
        facts["student_cost"] = services.settings.prices.student(attempt.usage or Usage(0, 0))
        is_live = not services.students.live.was_rolled_back(student.released)
        if attempt.reply is None or attempt.usage is None or not is_live:
            facts |= {"route": "fallback" if attempt.usage else "direct", "reason": attempt.reason or "rolled back"}
            return None
        facts |= {"route": "student", "reason": ""}
        services.auditor.answered(subject, student, attempt.reply, by_canary=student is services.students.canary)
        whole = completion(attempt.reply, attempt.usage, self._id, f"mera-student-v{student.released.version}")
        return self._whole(whole, CIMultiDict(self._record(whole)))

    def _unsupported(self) -> str | None:
        models = self._services.settings.gateway.student_models
        return "another model" if models and self._body["model"] not in models else unsupported(Request(self._body))

    def _whole(self, whole: Json, headers: CIMultiDict[str]) -> web.Response:
        is_streamed = self._body.get("stream")
        headers["Content-Type"] = _EVENTS if is_streamed else "application/json"
        return web.Response(body=as_stream(whole, self._body) if is_streamed else orjson.dumps(whole), headers=headers)

    async def _ask_teacher(self) -> web.StreamResponse:
        teacher = self._services.teacher
        async with await teacher.send(self._http, self._raw) as upstream:
            headers, is_streamed = returned_headers(upstream), self._body.get("stream") and upstream.status == 200
            if is_streamed and upstream.content_type != "application/json":
                return await self._stream(upstream, headers)
            raw = await whole_body(upstream)
        raw = teacher.without_keys(raw)
        if upstream.status >= 300:
            headers.update(self._record(None, error=f"HTTP {upstream.status} {raw[:2000].decode(errors='replace')}"))
            return web.Response(body=raw, status=upstream.status, headers=headers)
        text = raw.decode(errors="replace")
        answer: Any = parse_container(text)
        if is_streamed and answer is None:  # A stream under the wrong content type.
            relay = self._relay = Relay(is_chat=self._is_chat, choices=as_count(self._body.get("n")) or 1)
            events = relay.feed(raw) + relay.feed(b"")
            answer, rest = relay.finish()
            headers.update(self._record(answer, cut=_cut(relay)) | {"Content-Type": _EVENTS})
            return web.Response(body=events + rest, headers=headers)
        headers.update(self._record(text if answer is None else answer))
        if is_streamed and self._is_chat:  # A teacher that can't stream.
            if isinstance(answer, dict) and is_response(answer) and answer_of(answer).defect != BY_AN_ERROR:
                return self._whole(answer, headers)
            return web.Response(body=raw, status=502, headers=headers)
        return web.Response(body=raw, status=upstream.status, headers=headers)

    async def _stream(self, upstream: aiohttp.ClientResponse, headers: CIMultiDict[str]) -> web.StreamResponse:
        relay = self._relay = Relay(is_chat=self._is_chat, choices=as_count(self._body.get("n")) or 1)
        headers.update(self._headers() | {"Content-Type": _EVENTS, "Cache-Control": "no-cache"})
        response, unsent = web.StreamResponse(headers=headers), b""
        await response.prepare(self._http)
        while not relay.is_over:
            if unsent:
                await response.write(unsent)
            piece = b""
            with suppress(RequestError), reaching():
                async with asyncio.timeout(_LAST_WORDS_SECONDS if relay.is_ending else None):
                    piece = await upstream.content.readany()
            unsent = relay.feed(piece)
            if not piece:
                break
        answer, rest = relay.finish()
        self._record(answer, cut=_cut(relay))
        await response.write_eof(unsent + self._services.teacher.without_keys(rest))
        if relay.is_whole and not upstream.content.is_eof():
            # Once its last bytes are in, the connection can be used again.
            with suppress(RequestError), reaching():
                async with asyncio.timeout(0.1):
                    await upstream.content.wait_eof()
        return response

    def _headers(self) -> dict[str, str]:
        return {"x-mera-served-by": self._facts["served_by"], "x-mera-call-id": self._id}

    def _record(self, response: Any, **ending: str | None) -> dict[str, str]:
        """Call this before the client can have the whole reply. Gives the reply's headers."""
        services, facts = self._services, self._facts
        if self._is_recorded:
            return self._headers()
        self._is_recorded = True
        facts |= ending
        if facts["route"] == "abandoned":
            facts["student_cost"] = services.settings.prices.student(Usage.estimate(len(self._raw), 0))
        facts["seconds"] = time.time() - self._started
        if self._drawn and not facts["cut"] and (message := answer_of(response, bare=False).message):
            services.draws.remember(*self._drawn, message)
        # A reason may go on to name a field of the request's, which would make the labels endless.
        label = "unsupported" if facts["reason"].startswith("uses ") else facts["reason"].partition(":")[0]
        services.metrics.count("calls", facts["served_by"], facts["route"], label)
        services.metrics.time(facts["served_by"], facts["seconds"])
        parts = {"request": self._body, "response": response, "facts": facts}
        is_kept = services.recorder.record("call", self._id, self._started, self._tape, **parts)
        return self._headers() if is_kept else self._headers() | {"x-mera-recorded": "false"}


def _cut(relay: Relay) -> str | None:
    return None if relay.is_whole else "cut off before its end"
