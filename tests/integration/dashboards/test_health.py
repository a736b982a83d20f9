"""The command, the metrics and the overview agree on whether a person is needed."""

import threading
import time
from datetime import UTC, datetime, timedelta

import pytest

from mera.gateway import health as reporting
from mera.gateway.metrics import Metrics
from mera.release.controller import Releases
from mera.release.heartbeats import Heartbeat, heartbeats
from mera.release.monitor import LatestEvidence
from tests.helpers import mera, mera_json
from tests.integration.dashboards.rig import in_process, words
from tests.integration.release.test_canary import answer, start  # noqa: F401

pytestmark = pytest.mark.slow


@pytest.fixture
def told(workload, loop, monkeypatch):
    """Gives the status, its alarms' kinds, and the overview's words, once all three have been compared."""
    monkeypatch.setattr(reporting, "_CHECK_SECONDS", 0.01)
    monkeypatch.setattr(reporting.Heart, "beat", lambda *_, **__: None)
    monkeypatch.setattr(reporting.Heart, "clear_old", lambda *_: None)

    def ask():
        status, metrics, stopping = mera_json("-C", workload.root, "status"), Metrics.unshared(), threading.Event()
        urgent = [alarm for alarm in status["alarms"] if alarm["severity"] != "note"]
        show = metrics.show_alarms
        monkeypatch.setattr(metrics, "show_alarms", lambda alarms: (show(alarms), stopping.set()))
        reporting.report_health(workload, "", metrics, 0, stopping, LatestEvidence()).join(60)
        shown = {
            line.split('"')[1] for line in metrics.exposition().decode().splitlines() if line.startswith("mera_al")
        }
        said = words(ui.get("/"))
        assert shown == {alarm["kind"] for alarm in urgent}
        assert ("Nothing needs attention" in said) == (status["health"] == "ok")
        for alarm in urgent:
            assert -1 < said.find(alarm["text"].replace("`", "")[:40]) < said.index("Saved, net of training")
        return status["health"], [alarm["kind"] for alarm in urgent], said

    with in_process(loop, workload.root) as ui:
        yield ask


def beat(workload, name="a", seconds_ago=0, **fields):
    written = datetime.now(UTC) - timedelta(seconds=seconds_ago)
    Heartbeat(host=name, url="http://gateway", written=written, **fields).save(
        workload.store.root / f"gateways/{name}.json"
    )


def test_a_gateways_troubles_and_its_silence_are_alarms_with_no_setting(workload, told):
    Releases(workload).promote("1")
    beat(workload, recent={"responses": 1000, "errors": 5})
    assert told()[:2] == ("ok", [])
    recent, long_ago = {"responses": 100, "errors": 50, "refused_keys": 50}, datetime.now(UTC) - timedelta(minutes=5)
    beat(workload, problems=("not_recording",), recent=recent, unready_since=long_ago)
    assert told()[:2] == ("act now", ["gateway starting", "not recording", "errors", "refused keys"])
    beat(workload, seconds_ago=120)
    status, kinds, said = told()
    assert (status, kinds, "went silent 2 minutes ago" in said) == ("act now", ["gateway down"], True)
    assert mera("-C", workload.root, "status").stdout.startswith("ACT NOW   No gateway is running.")
    beat(workload, "b")
    assert told()[:2] == ("needs attention", ["gateway down"])


def test_a_gateway_that_was_stopped_while_it_took_calls_needs_attention_with_nothing_live(workload, told):
    beat(workload, has_stopped=True, recent={"calls": 40})
    assert told()[:2] == ("needs attention", ["gateway down"])


def test_a_failing_canary_comes_first_with_a_way_to_roll_it_back(workload, teacher, start, told):  # noqa: F811
    Releases(workload).promote("1")
    live = start(shadow_audits=0, steps=(1,))
    live.releases.start_canary("2")
    teacher.script = lambda body: answer("another")
    live.send(30)
    live.gateway.services.recorder.rotate()
    status, kinds, said = told()
    assert (status, kinds) == ("act now", ["failing"])
    assert (
        said.index("The canary, version 2, has failed") < said.index("Roll it back.") < said.index("Version 1 is live")
    )
    live.look()
    assert told()[:2] == ("needs attention", ["rolled back"])


def test_evidence_that_cant_be_read_is_never_healthy(workload, told):
    Releases(workload).promote("1")
    for path in workload.report_path("").parent.iterdir():
        path.write_text("{")
    assert told()[:2] == ("act now", ["unreadable"])


def test_a_gateway_reports_its_recent_counts_and_its_stop(workload):
    metrics, stopping = Metrics.unshared(), threading.Event()
    beat(workload, "elsewhere", seconds_ago=8 * 86400)
    for status in ("200", "200", "502", "429"):
        metrics.count("responses", status)
    metrics.count("calls", "teacher", "fallback", "student timed out")
    beating = reporting.report_health(workload, "http://here", metrics, 0, stopping, LatestEvidence())
    while not heartbeats(workload.store):
        time.sleep(0.01)
    (first,) = heartbeats(workload.store)
    stopping.set()
    beating.join()
    assert (first.is_running, first.recent) == (True, {"responses": 4, "errors": 2, "calls": 1, "student_failures": 1})
    assert [one.is_running for one in heartbeats(workload.store)] == [False]
    assert len(list((workload.store.root / "gateways").iterdir())) == 1
