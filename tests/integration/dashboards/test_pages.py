"""The pages over HTTP: who may act, and what is said when something is missing or down."""

from datetime import UTC, datetime, timedelta

import pytest

from benchmarks.running import free_port
from mera.core.errors import InputError
from mera.dashboards.access import Login
from mera.lake.queries import query
from mera.release.controller import Releases
from mera.release.live import LiveRecord
from mera.workload.schedule import NextCycle
from tests.helpers import mera, mera_json
from tests.integration.dashboards.rig import HOSTILE, in_process, words
from tests.users import status_for_another_user

pytestmark = pytest.mark.slow
PASSWORD = "correct horse battery"
ROLL_BACK = {"target": "1", "reason": "Wrong refunds"}


@pytest.fixture
def ui(workload, loop):
    Releases(workload).promote("1")
    with in_process(loop, workload.root) as http:
        yield http


def champion(workload):
    return LiveRecord(workload.store).read().aliases["champion"]


def test_an_empty_workload_says_what_to_do_next(tmp_path, loop):
    (tmp_path / "mera.toml").touch()
    steps = {
        "/": "ingest PATH",
        "/candidates": "Run a cycle",
        "/release": "Run a cycle",
        "/release/rollback": "nothing to roll back",
        "/tapes": "ingest PATH",
        "/tapes?q=refund&show=failed": "No conversation matches",
        "/quarantine": "Quarantine is empty",
        "/skills": "Start a cycle",
    }
    with in_process(loop, tmp_path) as ui:
        for path, step in steps.items():
            page = ui.get(path)
            assert (page.status_code, step in words(page), 'troubles" data-live><p' in page.text.replace("\n", "")) == (
                200,
                True,
                False,
            )
    assert not (tmp_path / ".mera" / "mlflow.db").exists()


@pytest.mark.parametrize(
    "headers",
    [
        {"Origin": "https://example.org"},
        {"Origin": "null"},
        {"Origin": ""},
        {"Origin": "http://127.0.0.1:1"},
        {"Sec-Fetch-Site": "same-site"},
        {"Origin": "https://example.org", "Sec-Fetch-Site": "same-origin"},
        {"X-Forwarded-For": "192.0.2.1"},
        {"Origin": "http://example.org", "Host": "example.org", "Sec-Fetch-Site": "same-origin"},
    ],
)
def test_an_action_from_anywhere_else_does_nothing(ui, workload, headers):
    assert ui.post("/release/rollback", data=ROLL_BACK, headers=headers).status_code == 403
    assert ui.get("/release/rollback", params=ROLL_BACK).status_code == 200
    assert champion(workload) == 1


def test_a_rollback_needs_a_reason_and_a_page_left_open_takes_back_nothing_newer(ui, workload):
    Releases(workload).promote("2")
    assert "Nothing changed" in words(ui.post("/release/rollback", data=ROLL_BACK))
    refused = ui.post("/release/rollback", data={"target": "2", "reason": " "})
    assert (refused.status_code, "Give a reason" in words(refused), champion(workload)) == (400, True, 2)
    first, second = (ui.post("/release/rollback", data={"target": "2", "reason": HOSTILE}) for _ in range(2))
    assert "Rolled back version 2. Version 1 is the champion." in words(first)
    assert (HOSTILE in words(first), "<img" in first.text) == (True, False)
    assert ("Nothing changed" in words(second), champion(workload)) == (True, 1)
    ui.post("/release/rollback", data={"target": "teacher", "reason": "Still wrong"})
    assert (champion(workload), "kill switch" in words(ui.get("/"))) == (None, True)


def test_promotion_keeps_the_commands_rules_and_what_was_typed(ui, workload):
    form = {"reason": "A drill", "revision": LiveRecord(workload.store).read().revision}
    refused = ui.post("/release/promote/4", data=form)
    assert (refused.status_code, "was not admitted" in words(refused), ">A drill<" in refused.text) == (400, True, True)
    assert "in shadow" in words(ui.post("/release/promote/2", data=form | {"how": "canary"}))
    late = ui.post("/release/promote/4", data=form | {"force": "yes"})
    assert ("changed while this page was open" in words(late), champion(workload)) == (True, 1)
    ui.post("/release/promote/4", data=form | {"force": "yes", "revision": LiveRecord(workload.store).read().revision})
    assert (champion(workload), LiveRecord(workload.store).history()[-1].reason) == (4, "A drill")


def test_another_user_of_the_machine_can_neither_read_nor_roll_back(ui, workload):
    url = str(ui.base_url)
    assert [status_for_another_user(url, path) for path in ("/tapes", "/healthz")] == [403, 200]
    assert status_for_another_user(url, "/release/rollback", "target=1&reason=x") == 403
    assert (champion(workload), ui.get("/tapes").status_code) == (1, 200)


def test_where_users_cannot_be_told_apart_a_password_is_required(monkeypatch):
    monkeypatch.setattr("mera.core.peers.NAMES_PEERS", False)
    with pytest.raises(InputError, match="MERA_UI_PASSWORD"):
        Login("127.0.0.1")


def test_beyond_loopback_every_page_needs_a_login(workload, loop, monkeypatch):
    refused = mera("-C", workload.root, "ui", "--host", "0.0.0.0")
    assert (refused.returncode, "MERA_UI_PASSWORD" in refused.stderr) == (2, True)
    monkeypatch.setenv("MERA_UI_PASSWORD", PASSWORD)
    Releases(workload).promote("1")
    with in_process(loop, workload.root) as ui:
        assert {ui.get(path).url.path for path in ("/", "/tapes", "/candidates/1")} == {"/login"}
        assert ui.post("/release/rollback", data=ROLL_BACK).status_code == 401
        assert ui.get("/", headers={"Cookie": "mera_session=99999999999.41.00"}).url.path == "/login"
        login = {"name": "Night shift", "password": PASSWORD}
        assert (
            ui.post("/login", data=login | {"next": "//example.org"}, follow_redirects=False).headers["location"] == "/"
        )
        ui.post("/release/rollback", data=ROLL_BACK)
        assert LiveRecord(workload.store).history()[-1].who == "Night shift, in the dashboard"
        assert (ui.post("/logout").url.path, ui.get("/").url.path) == ("/login", "/login")
        codes = [ui.post("/login", data=login | {"password": "wrong"}).status_code for _ in range(11)]
        assert (codes, ui.post("/login", data=login).status_code) == ([401] * 10 + [429], 429)


def test_with_services_down_and_files_damaged_it_says_so_and_still_rolls_back(ui, workload, monkeypatch):
    monkeypatch.setenv("MERA_SERVICES__MLFLOW_URI", f"http://me:sesame@127.0.0.1:{free_port()}")
    monkeypatch.setenv("MERA_UI__GATEWAY_URL", f"http://127.0.0.1:{free_port()}/v1")
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
    long_ago = datetime.now(UTC) - timedelta(hours=3)
    NextCycle(cron="0 3 * * *", timezone="UTC", starts=long_ago, written=long_ago).save(workload.timetable.path)
    said = words(ui.get("/"))
    for part in ("Version 1 is live", "MLflow does not", "gateway does not", "last running 3 hours ago"):
        assert part in said
    pages = [ui.get(path) for path in ("/candidates", "/candidates/1", "/skills", "/release", "/tapes")]
    assert [page.status_code for page in pages] == [503, 503, 503, 200, 200]
    next((workload.lake.root / "calls").iterdir()).write_bytes(b"")
    (workload.root / "mera.toml").write_text("[gate")
    pages += [ui.get(path) for path in ("/", "/release", "/tapes")]
    assert [page for page in pages if "Traceback" in page.text or "sesame" in page.text] == []
    assert ".parquet is cut short" in words(pages[-2])
    assert "Rolled back version 1" in words(ui.post("/release/rollback", data=ROLL_BACK))


@pytest.mark.parametrize(
    ("path", "status", "cause"),
    [
        ("/nowhere", 404, "no such page"),
        ("/candidates/9", 400, "no version '9'"),
        ("/candidates/1?teacher_output=nan", 400, "teacher_output"),
        ("/candidates/1?teacher_input=1e300", 400, "teacher_input"),
        ("/candidates?page=-1", 400, "whole number"),
        ("/?span=year", 400, "30d"),
        ("/tapes/absent", 400, "no such conversation"),
        ("/tapes/diff?old=1", 400, "conversations"),
        ("/tapes?q=" + "a" * 201, 400, "Shorten"),
        ("/tapes?q=%00%ff%5C'", 200, "No conversation matches"),
        ("/candidates/1", 200, "from an earlier mera"),
    ],
)
def test_a_wrong_address_gets_its_cause(ui, path, status, cause):
    page = ui.get(path)
    assert (page.status_code, cause in words(page)) == (status, True)


def test_thumbs_become_feedback_on_the_tape_or_the_call_with_secrets_replaced(ui, workload):
    ((id, tape),) = (row.values() for row in query(workload.lake.head(), "SELECT id, tape_id FROM slices LIMIT 1"))
    secret = "sk-" + "a1B2" * 12
    assert "thumbs up." in words(ui.post(f"/tapes/{tape[:10]}", data={"score": 1, "comment": f"It said {secret}"}))
    ui.post(f"/tapes/{tape}", data={"score": 0, "call": id})
    assert ui.post(f"/tapes/{tape}", data={"score": 0, "call": "another"}).status_code == 400
    rows = query(workload.lake.head(), "SELECT slice_id, tape_id, name, score, comment FROM feedback ORDER BY score")
    assert [list(row.values())[:4] for row in rows] == [[id, tape, "thumbs", 0], [None, tape, "thumbs", 1]]
    assert (rows[1]["comment"][:11], secret in rows[1]["comment"]) == ("It said sk-", False)
    assert ui.get("/tapes?show=disliked").text.count('href="/tapes/') == 1


def test_a_report_is_written_as_one_file(workload, tmp_path):
    written = mera_json("-C", workload.root, "report", 2, "--html", cwd=tmp_path)
    page = (tmp_path / "report-2.html").read_text()
    assert (written["version"], "With 95% confidence" in page, "<style>" in page) == (2, True, True)
    assert [part for part in ("<script", "<link", "<form", 'href="/') if part in page] == []
