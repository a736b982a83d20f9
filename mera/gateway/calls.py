"""One model call: the client's request, the facts of its serving, and its record."""

import time
import uuid
from typing import Any

import orjson
from aiohttp import web
from multidict import CIMultiDict

from mera.core.chat import Request
from mera.core.slices import Usage
from mera.core.values import Json
from mera.gateway.draws import Draw
from mera.gateway.replies import EVENTS, as_stream
from mera.gateway.services import Services
from mera.gateway.validation import check_chat, parse_body
from mera.traces.calls import tape_name_in
from mera.traces.dialects.answers import answer_of
from mera.traces.loose import as_count

CLIENT_LEFT = "cut off when the client left"


class ModelCall:
    def __init__(self, services: Services, http: web.BaseRequest, raw: bytes, api: str) -> None:
        self.services, self.http, self.raw, self.is_chat = services, http, raw, api == "chat"
        self.body = parse_body(raw)
        if self.is_chat:
            check_chat(self.body)
        self.id, self._started = uuid.uuid4().hex, time.time()
        name = http.headers.get("x-mera-tape", "").encode(errors="replace").decode()
        self.tape = name or tape_name_in(self.body.get("metadata"))
        self.drawn: tuple[Draw, Request] | None = None
        self.is_recorded = False
        self.facts: Json = {
            **{"api": api, "served_by": "teacher", "route": "direct", "key_chance": 1, "student_cost": 0},
            **{"reason": "no champion" if self.is_chat else "not a chat completion", "verdicts": {}},
            **{"state": None, "version": None, "cut": None, "error": None},
            "retries": as_count(http.headers.get("x-stainless-retry-count")),
        }

    def whole(self, completion: Json, headers: CIMultiDict[str]) -> web.Response:
        """A finished chat completion, in the form that the client asked for."""
        is_streamed = self.body.get("stream")
        headers["Content-Type"] = EVENTS if is_streamed else "application/json"
        body = as_stream(completion, self.body) if is_streamed else orjson.dumps(completion)
        return web.Response(body=body, headers=headers)

    def headers(self) -> dict[str, str]:
        headers = {"x-mera-served-by": self.facts["served_by"], "x-mera-call-id": self.id}
        safety = self.facts["verdicts"].get("safety")
        return headers | {"x-mera-safety": safety} if safety else headers

    def record(self, response: Any, **ending: str | None) -> dict[str, str]:
        """Call this before the client can have the whole reply. Gives the reply's headers."""
        services, facts = self.services, self.facts
        if self.is_recorded:
            return self.headers()
        self.is_recorded = True
        facts |= ending
        if facts["route"] == "abandoned":
            facts["student_cost"] = services.settings.prices.student(Usage.estimate(len(self.raw), 0))
        facts["seconds"] = time.time() - self._started
        if self.drawn and not facts["cut"] and (message := answer_of(response, bare=False).message):
            services.draws.remember(*self.drawn, message)
        # A reason may go on to name a field of the request's, which would make the labels endless.
        label = "unsupported" if facts["reason"].startswith("uses ") else facts["reason"].partition(":")[0]
        services.metrics.count("calls", facts["served_by"], facts["route"], label)
        services.metrics.time(facts["served_by"], facts["seconds"])
        parts = {"request": self.body, "response": response, "facts": facts}
        is_kept = services.recorder.record("call", self.id, self._started, self.tape, **parts)
        return self.headers() if is_kept else self.headers() | {"x-mera-recorded": "false"}
