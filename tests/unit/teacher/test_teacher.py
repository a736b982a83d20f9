import logging
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest
from aiohttp import web

from mera.core.chat import Request
from mera.lake.forget import Selection
from mera.maintenance.forgetting import forget_in
from mera.teacher.client import SpendingCapError, TeacherError, TeacherUnavailableError
from mera.teacher.endpoint import MAX_REPLY_BYTES
from mera.teacher.settings import TeacherSettings
from mera.workload.folder import Workload
from mera.workload.settings import Settings
from tests.helpers import order_log, request, write_log
from tests.unit.teacher.rig import DOLLARS_PER_ANSWER, bodies, completion, failure, hang, html, in_turn, teacher_at

pytestmark = pytest.mark.slow
HELLO = request("Hello")


def ask_many(asker, count):
    def ask(n):
        with suppress(TeacherError):
            return asker.ask(request(f"Question {n}"))

    with ThreadPoolExecutor(8) as pool:
        return list(pool.map(ask, range(count)))


def test_the_gateways_address_alone_spends_nothing(teacher, connect):
    assert not TeacherSettings(base_url=teacher.url).enabled
    assert not TeacherSettings(max_dollars=1).enabled
    assert TeacherSettings(local_model="any").enabled
    with pytest.raises(SpendingCapError):
        connect(max_dollars=0).ask(HELLO)
    assert not teacher.seen


def test_importing_it_loads_no_client_and_no_torch():
    code = "import sys, mera.teacher.client; sys.exit(bool({'aiohttp', 'torch'} & set(sys.modules)))"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


def test_a_call_goes_whole_and_bounded(teacher, connect):
    connect().ask(request("Hello", stream=True, stream_options={}, n=4, store=True, max_tokens=10**6))
    connect(ask_model="other").ask(request("Hello", seed=6), sample=1)
    assert bodies(teacher) == [
        HELLO.body | {"max_tokens": 2048},
        HELLO.body | {"model": "other", "seed": 7, "max_completion_tokens": 2048},
    ]
    assert teacher.seen[0].path == "/v1/chat/completions"
    assert teacher.seen[0].headers["Authorization"] == "Bearer the-teachers-own-key"
    with pytest.raises(TeacherError, match="no known bound"):
        connect().ask(request("Hello", tools=[{"type": "web_search"}]))


def test_an_answer_is_paid_for_once(teacher, connect):
    teacher.script = in_turn("one", "two")
    first, later = connect(), connect(max_dollars=0)
    with ThreadPoolExecutor(4) as pool:
        (answer,) = set(pool.map(first.ask, [HELLO] * 4))
    assert later.ask(HELLO) == later.ask(HELLO) == answer
    assert (first.spend.calls, first.spend.dollars, first.spend.cached_dollars) == (1, DOLLARS_PER_ANSWER, 0)
    assert (later.spend.cached, later.spend.dollars, later.spend.cached_dollars) == (2, 0, DOLLARS_PER_ANSWER)
    assert first.ask(HELLO, sample=1).reply.content == "two"
    connect(base_url=teacher.url + "/other").ask(HELLO)
    assert len(teacher.seen) == 3


@pytest.mark.parametrize("damage", ["", '{"format_version": 1', "[]", '{"format_version": 9}'])
def test_a_damaged_entry_is_asked_again(teacher, connect, tmp_path, damage):
    asker = connect()
    asker.ask(HELLO)
    (entry,) = tmp_path.glob("cache/*/*")
    entry.write_text(damage)
    assert asker.ask(HELLO) == asker.ask(HELLO)
    assert len(teacher.seen) == 2


def test_an_answer_that_cannot_be_saved_is_still_used(teacher, connect, tmp_path):
    (tmp_path / "cache").touch()
    asker = connect()
    assert asker.ask(HELLO) == asker.ask(HELLO)
    assert len(teacher.seen) == 1


def test_the_cap_holds_with_calls_in_flight(teacher, connect):
    teacher.script = in_turn(completion("long", usage={"prompt_tokens": 100, "completion_tokens": 1990}))
    asker = connect(max_dollars=0.35, max_calls=8)
    assert sum(map(bool, ask_many(asker, 16))) == len(teacher.seen) == 3
    assert asker.spend.dollars == pytest.approx(0.3)


def test_what_calls_in_flight_only_hold_stops_no_other(teacher, connect):
    teacher.script = in_turn("short")
    assert all(ask_many(connect(max_dollars=0.15), 16))


def test_missing_usage_is_estimated(teacher, connect):
    teacher.script = in_turn(completion("yes", usage={"prompt_tokens": 0, "completion_tokens": 0}))
    asker = connect()
    assert asker.ask(HELLO).usage.estimated
    assert asker.spend.dollars > 0


@pytest.mark.parametrize(
    ("fault", "is_billed"),
    [(hang, True), (lambda: ["{", ...], True), (failure(504), True), (failure(500), False), (failure(429), False)],
)
def test_a_passing_fault_is_retried_and_charged_if_it_may_have_been_billed(teacher, connect, fault, is_billed):
    teacher.script = in_turn(fault, "yes")
    asker = connect(answer_seconds=0.2 if fault is hang else 60, retries=10)
    assert asker.ask(HELLO).reply.content == "yes"
    assert (asker.spend.dollars > 0.1) == is_billed


@pytest.mark.parametrize(
    "nonsense",
    [
        html,
        {},
        {"choices": []},
        {"choices": 3},
        {"choices": [{"message": "yes"}]},
        {"choices": [{"message": {"tool_calls": [{"function": 1}]}}]},
        {"error": {"message": "oops"}},
        lambda: web.json_response([1]),
        lambda: web.Response(body=b"\xff\x00"),
        lambda: completion("x" * MAX_REPLY_BYTES),
        completion("half", "error"),
    ],
)
def test_nonsense_is_an_error_that_is_charged_and_not_cached(teacher, connect, nonsense):
    teacher.script = in_turn(nonsense, "yes")
    asker = connect(retries=0)
    with pytest.raises(TeacherError):
        asker.ask(HELLO)
    assert asker.spend.failed == 1
    assert asker.spend.dollars > 0
    assert asker.ask(HELLO).reply.content == "yes"


def test_a_429_holds_back_other_calls_too(teacher, connect, monkeypatch):
    monkeypatch.setattr("mera.teacher.endpoint._RATE_LIMIT_RETRIES", 0)
    teacher.script = in_turn("yes", failure(429, {"Retry-After": "0.3"}), "yes")
    asker = connect()
    asker.ask(request("Open the connection"))
    started = time.monotonic()
    with pytest.raises(TeacherError, match="429"):
        asker.ask(HELLO)
    assert all(ask_many(asker, 2))
    assert time.monotonic() - started >= 0.3


def test_requests_keep_to_the_rate(connect):
    started = time.monotonic()
    ask_many(connect(requests_per_minute=1200), 6)
    assert time.monotonic() - started >= 0.25


def test_no_more_calls_are_in_flight_than_allowed(teacher, connect):
    teacher.script = in_turn(hang)
    started = time.monotonic()
    ask_many(connect(max_calls=1, retries=0, answer_seconds=0.1), 3)
    assert time.monotonic() - started >= 0.3


@pytest.mark.parametrize(
    ("fault", "most_calls"),
    [
        (failure(401), 1),
        (failure(429, code="insufficient_quota"), 1),
        (failure(429, {"Retry-After": "3600"}), 1),
        (html, 4),
        (failure(503), 12),
        (failure(429), 28),
        (failure(404), 32),
    ],
)
def test_a_teacher_that_keeps_failing_is_given_up_but_its_cache_is_not(teacher, connect, fault, most_calls):
    teacher.script = in_turn("yes", fault)
    asker = connect(max_calls=1, retry_seconds=0)
    asker.ask(HELLO)
    assert not any(ask_many(asker, 100))
    assert len(teacher.seen) == 1 + most_calls
    assert asker.ask(HELLO).reply.content == "yes"
    with pytest.raises(TeacherUnavailableError):
        asker.ask(request("Another"))


def test_a_server_that_has_stopped_costs_nothing(teacher, connect, loop):
    with loop.serving(teacher) as port:
        asker = connect(base_url=f"http://127.0.0.1:{port}/v1")
    assert not any(ask_many(asker, 50))
    assert (asker.spend.failed, asker.spend.dollars) == (50, 0)


def test_a_proxy_that_cannot_be_used_is_the_teachers_fault(teacher, connect, monkeypatch):
    monkeypatch.setenv("http_proxy", teacher.url.replace("http", "unknown"))
    with pytest.raises(TeacherError, match="proxy"):
        connect().ask(HELLO)


def test_a_key_that_is_not_set_is_not_said_to_be_wrong(teacher, connect, monkeypatch):
    teacher.script = in_turn(failure(401))
    monkeypatch.delenv("OPENAI_API_KEY")
    with pytest.raises(TeacherError, match="OPENAI_API_KEY is not set"):
        connect().ask(HELLO)


def test_keys_reach_no_cache_log_or_error(teacher, connect, tmp_path, caplog, monkeypatch):
    caplog.set_level(logging.DEBUG, "aiohttp.client")
    echo = "the-teachers-own-key url-password query-secret"
    teacher.script = in_turn(echo, failure(401, message=echo, code=echo))
    asker = connect(base_url=teacher.url.replace("//", "//me:url-password@") + "?api-key=query-secret")
    asker.ask(HELLO)
    with pytest.raises(TeacherError) as refused:
        asker.ask(request("Another"))
    monkeypatch.setenv("OPENAI_API_KEY", "the-teachers-own-key\nbroken")
    with pytest.raises(TeacherError) as unsendable:
        connect().ask(request("Another"))
    kept = [caplog.text, str(refused.value), str(unsendable.value), *(p.read_text() for p in tmp_path.rglob("*.json"))]
    assert not any(secret in text for secret in echo.split() for text in kept)
    assert teacher.seen[0].path == "/v1/chat/completions?api-key=query-secret"


def test_forgetting_clears_the_cache(teacher, tmp_path):
    workload, log = Workload(tmp_path, Settings()), order_log(1)
    workload.ingest([str(write_log(tmp_path / "log.jsonl", [log[0] | {"tape_id": "t"}]))])
    asker = teacher_at(teacher, workload.local / "teacher")
    asker.ask(Request(log[0]["request"]))
    asker.close()
    for dry_run, entries in ((True, 1), (False, 0)):
        assert forget_in(workload, Selection(("t",)), dry_run=dry_run).slices == 1
        assert len(list(workload.local.glob("teacher/*/*"))) == entries
