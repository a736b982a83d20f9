"""The gateway's work beside its requests: recording, moving the journal, and looking at the lake."""

import threading
from contextlib import closing
from unittest.mock import Mock

import pytest

from mera.core.values import dumps
from mera.gateway import edits, supervisor
from mera.gateway.metrics import Metrics
from mera.gateway.recorder import Recorder
from mera.lake.journal import JournalWriter, segments
from mera.lake.parquet import table_of
from mera.release import monitor
from mera.runtime.attempts import UNKNOWN
from mera.workload.folder import Workload
from tests.helpers import mera_json

SECRET = "sk-proj-a1b2c3d4e5f6g7h8i9j0"


@pytest.fixture
def empty(tmp_path):
    mera_json("init", tmp_path)
    return Workload.open(tmp_path)


@pytest.mark.parametrize("place", [None, "system", "user", "tool", "answer", "reason", "verdict"])
def test_only_a_call_with_a_secret_takes_the_path_that_redacts(empty, monkeypatch, place):
    said = dict.fromkeys(("system", "user", "tool", "answer", "reason", "verdict"), "hi") | {place: SECRET}
    request = {"model": "m", "messages": [{"role": role, "content": said[role]} for role in ("system", "user")]}
    request["tools"] = [{"type": "function", "function": {"name": "f", "description": said["tool"]}}]
    response = {"choices": [{"message": {"role": "assistant", "content": said["answer"]}}]}
    facts = {"key_chance": 1, "reason": said["reason"], "verdicts": {"check": said["verdict"]}}
    parts = {"request": request, "response": response, "facts": facts}
    recorder = Recorder(empty, [], Metrics.unshared())
    monkeypatch.setattr(recorder, "_redacted", redacted := Mock(wraps=recorder._redacted))
    assert all(recorder.record("call", id, 1.0, None, **parts) for id in "ab")
    recorder.rotate()
    records = [record for segment in segments(empty.journal) for record in segment.records()]
    assert (len(records), redacted.call_count, SECRET in str(records)) == (2, 2 * bool(place), False)
    assert place or records[1].items() >= parts.items()


@pytest.mark.parametrize(("put_back", "rests"), [(0, 3), (8, 5)])
def test_the_journal_is_moved_without_a_rest_once_it_is_long(tmp_path, monkeypatch, put_back, rests):
    monkeypatch.setattr(supervisor, "_ABSORB_BYTES", 10)
    stopping = threading.Event()

    def more_calls(_):
        with closing(JournalWriter(tmp_path)) as journal:
            journal.append(b"{ }\n")

    monkeypatch.setattr(stopping, "wait", waits := Mock(side_effect=more_calls))
    supervisor.rest_unless_behind(tmp_path, stopping, 30, put_back)
    assert waits.call_count == rests


def test_unknown_calls_are_counted_in_new_files_only(empty, monkeypatch):
    monkeypatch.setattr(edits, "open_tables", opened := Mock(wraps=edits.open_tables))
    follower, lake = edits.EditFollower(empty), empty.lake

    def add(count, *, replaces=False):
        with lake.writing() as head:
            rows = table_of([{"reason": UNKNOWN}] * count + [{"reason": "other"}], "calls")
            lake.commit(head.adding("calls", [rows], replacing=head.paths("calls") if replaces else ()))
        return follower.unknown_calls()

    assert [add(2), follower.unknown_calls(), add(3), add(1, replaces=True)] == [2, 2, 5, 1]
    assert [len(call.args[0].paths("calls")) for call in opened.call_args_list] == [1, 1, 1]


def test_health_reuses_the_judges_evidence_while_it_is_fresh_and_the_judge_never_does(monkeypatch):
    monkeypatch.setattr(monitor, "_from_the_lake", Mock(side_effect=range(1, 10)))
    latest = monitor.LatestEvidence()

    def gather(version=1):
        return monitor._gather(None, None, version, None, None)

    with latest.noting():
        assert [gather(), gather()] == [1, 2]
    with latest.reusing():
        assert [gather(), gather(version=2)] == [2, 3]
    assert gather() == 4
    monkeypatch.setattr(monitor, "_FRESH_SECONDS", 0)
    with latest.reusing():
        assert gather() == 5


@pytest.mark.parametrize("response_id", ["chatcmpl-7", "chatcmpl-uhKulbqRxkAdW1nYN6LehlZh"])
def test_a_call_on_a_named_tape_is_known_again_in_the_agents_own_log(empty, response_id):
    request = {"model": "m", "messages": [{"role": "user", "content": "hi"}], "metadata": {"tape_id": "mine"}}
    response = {"id": response_id, "choices": [{"message": {"role": "assistant", "content": "hello"}}]}
    facts = dict.fromkeys(("error", "cut", "state", "version")) | {"served_by": "teacher", "route": "direct"}
    facts |= {
        "api": "chat",
        "reason": "",
        "verdicts": {},
        "key_chance": 1,
        "student_cost": 0,
        "retries": 0,
        "seconds": 1,
    }
    recorder = Recorder(empty, [], Metrics.unshared())
    assert recorder.record("call", "id", 1.0, "mine", request=request, response=response, facts=facts)
    empty.absorb(open_too=True)
    (log := empty.root / "log.jsonl").write_text(dumps({"request": request, "response": response}))
    assert mera_json("-C", empty.root, "ingest", log).items() >= {"slices": 0, "duplicates": 1}.items()
