"""A model at a provider, as a cycle asks it: paced, retried and paid for."""

import os
import random
import re
import threading
import time
from dataclasses import replace
from statistics import fmean

import orjson

from mera.core.chat import Reply
from mera.core.errors import InputError
from mera.core.lenient_json import as_object, at, objects
from mera.core.slices import Usage
from mera.core.values import Json, dumps, parse_container
from mera.providers.answers import BY_AN_ERROR, answer_of
from mera.providers.client import (
    CHAT,
    CallError,
    Client,
    Response,
    TooLongError,
    blocking,
    retry_after,
    without_secrets,
)
from mera.providers.mending import Mender, is_refusal
from mera.providers.support import limit_of
from mera.providers.teacher import Answer, RejectedError, TeacherError, TeacherUnavailableError
from mera.providers.usage import usage_of
from mera.teacher.budget import Bill, Budget, Price, Tariff
from mera.teacher.settings import TeacherSettings

MAX_REPLY_BYTES = 4 * 2**20
_REST_SECONDS = 600
_MARKUP_TOKENS, _LONGEST_NAME = 512, 200
_RATE_LIMIT_RETRIES = 6
_LONGEST_WAIT_SECONDS = 120
_PROXY_TIMEOUTS = (504, 524)
# How many calls may fail in a row. A rejection is quick and free, and may be that one request's fault.
_FAULTS, _REJECTIONS = 4, 32


class _AttemptError(Exception):
    def __init__(
        self, what: str, *, retries: int = 0, patience: int = _FAULTS, refusal: bytes = b"", status: int = 0
    ) -> None:
        super().__init__(what)
        self.retries, self.patience, self.refusal, self.status = retries, patience, refusal, status


def client_for(settings: TeacherSettings) -> Client:
    try:
        return Client(
            url := str(settings.base_url),
            os.environ.get(settings.api_key_env, ""),
            silent_seconds=settings.timeout_seconds,
            total_seconds=settings.answer_seconds,
            max_bytes=MAX_REPLY_BYTES,
            proxy="or all_proxy",
            mender=Mender(url, is_rebuilt=True, with_parameters=True),
        )
    except (InputError, ValueError):
        raise TeacherUnavailableError(
            "teacher.base_url or hosted.base_url is not a URL. Correct it in mera.toml."
        ) from None


class Endpoint:
    def __init__(self, settings: TeacherSettings, budget: Budget, tariff: Tariff, who: str = "The teacher") -> None:
        self._settings, self._budget, self._tariff, self._who = settings, budget, tariff, who
        self._client = client_for(settings)
        self._pace = _Pace(settings.requests_per_minute)
        self._room = threading.Semaphore(settings.max_calls)

    def identity(self) -> str:
        return self._client.address

    def answer(self, body: Json, seed: int, /) -> tuple[Answer, float]:
        """With its price in dollars. Each attempt is paced and billed, so mending is done here and not by `chat`."""
        mending, tries, limit = self._client.mender.mend(body), 0, limit_of(body) or self._settings.max_answer_tokens
        price = self._tariff.of(str(body["model"]) if body.get("model") else None)
        with self._room:
            while True:
                data = orjson.dumps(mending.body)
                # No tokenizer makes more than a token of a byte.
                worst = price(Usage(len(data) + _MARKUP_TOKENS, limit))
                try:
                    with self._budget.reserving(worst) as bill:
                        answer = self._attempt(data, price, bill, tries)
                except _AttemptError as error:
                    if error.refusal and mending.revise(error.refusal):
                        continue
                    if (tries := tries + 1) > error.retries:
                        self._pace.failed(said := f"{self._who} {error}.", error.patience)
                        if error.status:
                            raise RejectedError(said, error.status) from None
                        raise (TeacherError if error.patience > 1 else TeacherUnavailableError)(said) from None
                else:
                    self._pace.succeeded()
                    mending.accepted()
                    if answer.usage.output_tokens > limit and not answer.usage.estimated:
                        self._client.mender.limit_was_ignored(body)
                    return answer, bill.dollars

    def _attempt(self, data: bytes, price: Price, bill: Bill, tries: int) -> Answer:
        worst, bill.dollars = bill.dollars, 0
        self._pace.take_turn(self._backoff(tries - 1) * random.uniform(0.5, 1) if tries else 0)
        bill.dollars, started = worst, time.monotonic()
        try:
            response = blocking(self._client.send(CHAT, data))
        except TooLongError as error:
            raise _AttemptError(str(error)) from None
        except CallError as error:
            bill.dollars = worst if error.was_sent else 0
            raise _AttemptError(str(error), retries=self._settings.retries) from None
        content = without_secrets(response.content, self._client.secrets)  # Answers are cached, and learned.
        value = as_object(parse_container(content.decode(errors="replace")))
        if response.status != 200:
            bill.dollars = worst if response.status in _PROXY_TIMEOUTS else 0
            raise self._refusal(response, as_object(value.get("error")), tries)
        if usage := usage_of(value.get("usage")):
            bill.dollars = price(usage)
        answer = read_answer(value, len(data))
        if answer is None:
            raise _AttemptError("sent something that is no chat completion")
        bill.dollars = price(answer.usage)
        if answer.defect == BY_AN_ERROR:  # Unlike other defects it may not recur, so it must stay out of the cache.
            raise _AttemptError("failed while answering", retries=self._settings.retries)
        return replace(answer, usage=replace(answer.usage, seconds=time.monotonic() - started))

    def _refusal(self, response: Response, error: Json, tries: int) -> _AttemptError:
        # Its message may quote the traffic, so only its codes are repeated.
        codes = [code for name in ("code", "param") if re.fullmatch(r"[a-z_]{1,40}", code := str(error.get(name)))]
        status, wait = response.status, retry_after(response.headers)
        said = " ".join([f"HTTP {status}", *codes])
        if status == 401:
            variable = self._settings.api_key_env or "api_key_env"
            if not os.environ.get(variable):
                return _AttemptError(f"needs a key ({said}), and {variable} is not set", patience=1)
            return _AttemptError(f"refused the key ({said}). Check {variable}", patience=1)
        if status == 402 or "insufficient_quota" in codes:
            return _AttemptError(f"says that the account has no credit ({said})", patience=1)
        if status < 500 and status not in (408, 429):
            patience, refusal = _FAULTS if status == 403 else _REJECTIONS, response.content * is_refusal(status)
            return _AttemptError(f"rejected the call ({said})", patience=patience, refusal=refusal, status=status)
        if wait and wait > _LONGEST_WAIT_SECONDS:
            return _AttemptError(f"asks for a wait of over {_LONGEST_WAIT_SECONDS} seconds ({said})", patience=1)
        if status == 429:
            self._pace.pause(wait or self._backoff(tries))
            return _AttemptError(f"keeps limiting the rate ({said})", retries=_RATE_LIMIT_RETRIES)
        self._pace.pause(wait or 0)
        return _AttemptError(f"failed ({said})", retries=self._settings.retries)

    def _backoff(self, tries: int) -> float:
        return min(self._settings.retry_seconds * 2.0**tries, _LONGEST_WAIT_SECONDS)


def read_answer(value: Json, sent_bytes: int) -> Answer | None:
    try:
        read = answer_of(value, bare=False) if "choices" in value else None
        if read is None or read.message is None:
            return None
        reply = Reply.from_message(read.message)
    except (LookupError, TypeError, ValueError, AttributeError):
        return None
    usage = usage_of(value.get("usage")) or Usage.estimate(sent_bytes, len(dumps(read.message)))
    listed = (token.get("logprob") for token in objects(at(objects(value["choices"])[0], "logprobs", "content")))
    chances = [min(0.0, max(-50.0, one)) for one in listed if isinstance(one, int | float)]
    model = read.model and read.model[:_LONGEST_NAME]
    return Answer(reply, usage, read.defect, model, (fmean(chances), min(chances)) if chances else None)


class _Pace:
    """When the next call may start, for all threads together."""

    def __init__(self, per_minute: float | None) -> None:
        self._gap = 60 / per_minute if per_minute else 0
        self._changed = threading.Condition()
        self._next = self._resting_until = self._doubt = 0.0
        self._reason = ""

    def take_turn(self, delay: float = 0) -> None:
        """Waits, or raises if the teacher has been given up on."""
        earliest = time.monotonic() + delay
        with self._changed:
            while (now := time.monotonic()) >= self._resting_until:
                if (wait := max(self._next, earliest) - now) <= 0:
                    self._next = now + self._gap
                    return
                self._changed.wait(wait)
            raise TeacherUnavailableError(self._reason)

    def pause(self, seconds: float) -> None:
        with self._changed:
            self._next = max(self._next, time.monotonic() + seconds)

    def succeeded(self) -> None:
        with self._changed:
            self._doubt = 0

    def failed(self, reason: str, patience: int) -> None:
        """`patience` such failures in a row give the teacher up for a while."""
        with self._changed:
            self._doubt += 1 / patience
            if self._doubt >= 1:
                self._reason, self._resting_until = reason, time.monotonic() + _REST_SECONDS
                self._changed.notify_all()
