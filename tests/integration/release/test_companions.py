"""The library and the solo on the release path, from the registry to a running agent."""

import asyncio
import json
import shutil
import tarfile
import time
from contextlib import contextmanager
from dataclasses import replace
from unittest.mock import Mock

import pytest

from mera.core.artifacts import ARTIFACTS, COMPANIONS
from mera.core.errors import MeraError
from mera.core.values import digest, file_digest
from mera.episodes import Agent, Endpoint, Library, LiveLibrary, live_library, run, run_async
from mera.gateway.supervisor import copy_what_is_live
from mera.lake.forget import Selection, forget
from mera.release import changes
from mera.release.controller import Releases
from mera.release.live import Live, LiveRecord, Released
from mera.release.versions import open_registry
from mera.runtime.state import open_state
from mera.workload.folder import Workload
from tests.helpers import ROOT, ScriptedModel, loader_of, mera, mera_json, write_log
from tests.integration.gateway.rig import command, in_process
from tests.integration.release.companions import DONE, LIBRARIES, ON, SOLO, able, chain_report, make_companions
from tests.unit.chain.lamps import SWITCH, Lamp
from tests.unit.episodes.shop import calling, saying

pytestmark = pytest.mark.slow
AGENT = Agent("a", "Do.", [SWITCH])
LIT = {"name": "lit", "tool": "switch", "must": "args.on"}
RUN = ("chain", "run", "--environment", "tests.unit.chain.lamps:scenario")
TASK = [{"role": "system", "content": SOLO.instructions}, {"role": "user", "content": "7 light"}]
ASKED = {"model": "mera-solo", "messages": TASK, "tools": SOLO.tools}


@pytest.fixture(scope="module")
def registered(tmp_path_factory):
    return make_companions(tmp_path_factory.mktemp("registered"))


@pytest.fixture
def workload(registered, tmp_path):
    return Workload.open(shutil.copytree(registered, tmp_path / "workload"))


def do(workload, *arguments):
    return mera_json("-C", workload.root, *arguments)


def refusal(workload, *arguments):
    done = mera("-C", workload.root, *arguments)
    assert done.returncode == 2, done.stdout + done.stderr
    return done.stderr


def champions(workload):
    return [LiveRecord.of(workload.store, artifact).read().aliases["champion"] for artifact in ARTIFACTS]


def promote(workload, *artifacts, version="1"):
    for artifact in artifacts:
        Releases(workload, artifact=artifact).promote(version)


def handing_over(artifact, file, version):
    return ("skills", "library", file, "--version", version) if artifact == "programs" else (*RUN, version)


def add_rule(workload, name, tool, must):
    with (workload.root / "mera.toml").open("a") as settings:
        settings.write(f"[[safety.rules]]\nname = '{name}'\ntool = '{tool}'\nmust = '{must}'\n")


@pytest.mark.parametrize("artifact", COMPANIONS)
def test_each_has_its_own_verdict_promotion_history_and_rollback(workload, tmp_path, artifact):
    of, file = ("--of", artifact), tmp_path / "library.json"
    assert "was not admitted" in refusal(workload, "promote", 3, *of)
    assert "was not admitted" in refusal(workload, *handing_over(artifact, file, 3))
    assert "has no champion" in refusal(workload, *handing_over(artifact, file, "champion"))
    assert "so it has none" in refusal(workload, "canary", "start", 1, *of)
    assert [do(workload, "promote", number, *of)["champion"] for number in (1, 2)] == [1, 2]
    assert champions(workload) == [2 if one == artifact else None for one in ARTIFACTS]
    assert not LiveRecord(workload.store).exists
    assert do(workload, "report", "champion", *of)["verdict"] == "admitted"

    assert do(workload, "rollback", "--reason", "It did harm.", *of)["champion"] == 1
    assert [event["action"] for event in do(workload, "history", *of)] == ["promote", "promote", "rollback"]
    assert open_registry(workload, artifact).aliases()["champion"] == 1
    shown = do(workload, "status")[artifact]
    assert (shown["champion"], shown["newest"], shown["model_name"]) == (1, 3, f"workload-{artifact}")
    assert "was rolled back" in refusal(workload, "promote", 2, *of)
    assert ("was rolled back" in refusal(workload, *handing_over(artifact, file, 2)), file.exists()) == (True, False)


def test_a_report_suggests_a_promotion_only_for_an_admitted_version_that_waits(workload):
    promote(workload, "solo")
    steps = [mera("report", n, "--of", "solo", cwd=workload.root).stdout.splitlines()[-1] for n in (1, 2, 3)]
    assert steps == ["Next: mera status", "Next: mera promote 2 --of solo", "Next: mera status"]


def test_an_alias_in_mlflow_is_a_request_and_the_webhook_hears_of_it(workload, teacher, monkeypatch):
    monkeypatch.setenv("MERA_RELEASE__WEBHOOK_URL", teacher.url)
    registry, releases = open_registry(workload, "solo"), Releases(Workload.open(workload.root))
    for alias, number in (("champion", 2), ("champion", 3), ("canary", 1)):
        registry.set_alias(alias, number)
        releases.sync()
    assert (champions(workload), registry.aliases()) == ([None, None, 2], Live().aliases | {"champion": 2})
    releases.notify()
    posts = [json.loads(one.raw) for one in teacher.seen]
    assert [(post["of"], post["action"]) for post in posts] == [("solo", "promote"), *[("solo", "refuse")] * 2]


@pytest.mark.parametrize("damaged", ["", "live.json", "releases/programs/live.json", "mlflow.db", "../mera.toml"])
def test_the_kill_switch_stops_all_three_whatever_is_damaged(workload, tmp_path, damaged):
    promote(workload, *ARTIFACTS)
    if damaged:
        (workload.local / damaged).write_text("{")
    assert "solo: Rolled back version 1. No solo" in do(workload, "rollback", "--to-teacher", "--reason", "Why")["text"]
    assert champions(workload) == [None] * 3
    if not damaged:
        for artifact in COMPANIONS:
            assert "kill switch was used" in refusal(workload, *handing_over(artifact, tmp_path / "library.json", 2))
        assert "can't name one" in refusal(workload, "rollback", "--to-teacher", "--of", "solo", "--reason", "Why")


def test_the_kill_switch_leaves_no_record_for_what_a_workload_never_had(tmp_path):
    (tmp_path / "mera.toml").write_text("")
    do(workload := Workload.open(tmp_path), "rollback", "--to-teacher", "--reason", "Why")
    assert list(workload.local.glob("releases/**/*.json")) == []


def test_on_s3_a_gateways_copy_follows_and_an_outage_does_not_stop_the_kill_switch(s3, tmp_path, monkeypatch):
    s3.create_bucket(Bucket="companions")
    for name in "ab":
        (tmp_path / name).mkdir()
        (tmp_path / name / "mera.toml").write_text('[services]\nstore = "s3://companions"')
    a, b = (Workload.open(tmp_path / name) for name in "ab")
    released, copy = Released(version=1, content_hash="x", report_id="r"), LiveRecord.of(a.store, "solo").copy
    LiveRecord.of(b.store, "solo").update(lambda live: changes.promotion(live, released), "someone", "Why")
    copy_what_is_live(a)
    assert copy.read().champion == released
    with monkeypatch.context() as outage:
        outage.setattr("mera.storage.bucket.Objects", Mock(side_effect=OSError("down")))
        assert not Releases(a).rollback("Why", to_teacher=True).is_everywhere
    assert (copy.read().champion, champions(b)) == (None, [None, None, 1])
    Releases(a).settle_pending(asks_mlflow=False)
    assert (champions(b), LiveRecord.of(b.store, "programs").is_used) == ([None] * 3, False)


def test_repair_backup_and_restore_cover_them(workload, tmp_path):
    promote(workload, *COMPANIONS, version="2")
    do(workload, "backup", tmp_path / "backup")
    for pattern in ("solo/live.json", "programs/history.jsonl", "*/versions/*/*.json"):
        for path in workload.local.glob(f"releases/{pattern}"):
            path.write_text("{")
    assert "No backup was made" in mera("-C", workload.root, "backup", tmp_path / "other").stderr
    assert len(do(workload, "repair")["repaired"]) == 8
    workload = Workload.open(shutil.copytree(workload.root, tmp_path / "copy"))  # This process has the database open.
    (workload.local / "mlflow.db").write_text("lost")
    do(workload, "repair", "--accept-loss")
    assert (champions(workload), do(workload, "repair")["repaired"]) == ([None, 2, 2], [])
    assert open_registry(workload, "programs").version("champion").content_hash == LIBRARIES[1].version

    workload = Workload.open(shutil.copytree(workload.root, tmp_path / "new", ignore=shutil.ignore_patterns(".mera")))
    do(workload, "restore", tmp_path / "backup")
    do(workload, "skills", "library", file := tmp_path / "library.json")
    assert (champions(workload), Library.load(file)) == ([None, 2, 2], LIBRARIES[1])


def test_a_rule_that_is_newer_than_the_version_binds_the_library_that_is_written(workload, tmp_path):
    def switched():
        do(workload, "skills", "library", file := tmp_path / "library.json", "--version", 1)
        run(replace(AGENT, library=Library.load(file)), lamp := Lamp(), saying(calling("blink"), "So."))
        return lamp.calls

    assert switched() == [{"on": False}, {"on": True}]
    add_rule(workload, **LIT)
    assert switched() == []
    add_rule(workload, "ask", "doer", "false")
    assert "would never bind" in refusal(workload, "promote", 1, "--of", "solo")


@pytest.fixture
def serve(workload, loop, teacher, monkeypatch, bwrap):
    monkeypatch.setattr(live_library, "_FRESH_SECONDS", -1)

    @contextmanager
    def serving(model=None, **sections):
        with in_process(loop, workload.root, teacher.url, **sections) as gateway:
            companions = gateway.services.companions
            companions.loader = loader_of(model or ScriptedModel(able), companions.loader.exclusions)

            def tick():
                companions.poll()
                loop.run(companions.load_library())
                loop.run(companions.load_solo())

            gateway.tick, gateway.live = tick, LiveLibrary(f"{gateway.url}/v1")
            tick()
            yield gateway

    return serving


def blinking(request):
    return calling("blink") if len(request.conversation) == 1 and "blink" in request.tools else saying("So.")(request)


def test_a_rollback_stops_a_running_program_before_its_next_action_and_the_lake_has_the_rest(workload, serve, tmp_path):
    promote(workload, "programs")
    with serve() as gateway:
        whole = run(AGENT, Lamp("mail"), blinking, follow=gateway.live, id="whole")
        assert (whole.success, whole.library) == (True, LIBRARIES[0].version)

        class Harmed(Lamp):
            def call(self, tool, arguments):
                Releases(workload, artifact="programs").rollback("It did harm.", catches_up=False)
                gateway.tick()
                return super().call(tool, arguments)

        cut = run(AGENT, lamp := Harmed(), saying(calling("blink"), calling("blink"), "So."), follow=gateway.live)
        assert (lamp.calls, "out of service" in cut.calls[1].request.messages[-1]["content"]) == ([{"on": False}], True)
        assert [list(call.request.tools) for call in cut.calls] == [["switch", "blink"], ["switch"], ["switch"]]
        assert run(AGENT, Lamp(), blinking, follow=gateway.live).library is None

        query = "SELECT step, program, tool, arguments, result FROM actions WHERE result = 'mail' ORDER BY step"
        taken = [(2, "blink", "switch", '{"on":false}', "mail"), (4, "blink", "switch", '{"on":true}', "mail")]
        assert gateway.sql(query) == taken
        bad = gateway.send({"tape_id": "t", "actions": [{"step": 1}]}, "/v1/actions")
        assert (bad.status, "no text as its library" in bad.text) == (400, True)
    whole.save(file := tmp_path / "whole.json")
    workload.ingest([str(file)])
    assert (gateway.sql(query), gateway.sql("SELECT count(*) FROM actions")) == (taken, [(3,)])
    forget(workload.lake, Selection(("whole",)))
    workload.ingest([str(file)])
    assert gateway.sql("SELECT result FROM _actions WHERE result IS NOT NULL") == [("ok",)]


def test_a_file_that_was_written_earlier_is_dropped_too_and_doubt_leaves_only_supplied_programs(
    workload, serve, monkeypatch
):
    exported, supplied = LIBRARIES[0].under(Library.of("", rules=[LIT]).rules), Library.of(LIBRARIES[0].source)

    def kept(live):
        return [live.equip(replace(AGENT, library=own)).library == own for own in (exported, LIBRARIES[1], supplied)]

    with serve() as gateway:
        assert kept(gateway.live) == [True, True, True]
        promote(workload, "programs")
        gateway.tick()
        assert gateway.live.equip(replace(AGENT, tools=[SWITCH, *LIBRARIES[0].tools])).library is None  # A clash.
        Releases(workload, artifact="programs").rollback("It did harm.", catches_up=False)
        gateway.tick()
        assert kept(gateway.live) == [False, True, True]
        with monkeypatch.context() as later:
            later.setattr(live_library, "_TRUSTED_SECONDS", -1)
            assert kept(gateway.live) == [False, False, True]
        assert kept(LiveLibrary(f"{gateway.url}/elsewhere")) == [False, False, True]
        (workload.local / "releases/programs/live.json").write_text("{")
        gateway.tick()
        assert kept(gateway.live) == [False, False, True]
        assert gateway.send(None, "/healthz").json["problems"] == ["not serving programs"]


def test_the_real_gateway_takes_a_library_from_a_running_agent_within_seconds(workload, teacher):
    async def model(request):
        return blinking(request)

    promote(workload, "programs")
    with command(workload.root, teacher.url) as gateway:
        live = LiveLibrary(f"{gateway.url}/v1")
        assert asyncio.run(run_async(AGENT, Lamp(), model, follow=live)).success
        Releases(workload).rollback("Why", to_teacher=True, catches_up=False)
        started = time.monotonic()
        while live.equip(AGENT).library:
            assert time.monotonic() - started < 10
            time.sleep(0.1)


def test_status_warns_when_reported_episodes_fall_below_the_gates(workload, tmp_path):
    promote(workload, "programs")
    tape = run(replace(AGENT, library=LIBRARIES[0]), Lamp(), blinking)
    for start, success, has_fallen in ((0, True, False), (40, False, True)):
        tapes = (tape.model_copy(update={"id": f"t{n}", "success": success}) for n in range(start, start + 40))
        workload.ingest([str(write_log(tmp_path / "log.jsonl", [r for one in tapes for r in one.log_records()]))])
        status = do(workload, "status")
        outcomes = status["programs"]["outcomes"]
        assert (outcomes["episodes"], outcomes["has_fallen"]) == (start + 40, has_fallen)
        assert any("rollback --of programs" in text for text in status["warnings"]) == has_fallen


def test_a_client_names_the_solo_until_it_is_rolled_back_and_the_teacher_never_hears_of_it(workload, serve, teacher):
    teacher.script = lambda body: {"object": "list", "data": [{"id": "big"}]}
    keys = workload.dataset(workload.snapshot()).splits

    def listed():
        return [one["id"] for one in gateway.send(None, "/v1/models").json["data"]]

    with serve(model := ScriptedModel(able)) as gateway:
        assert (listed(), gateway.send(ASKED).json["error"]["code"]) == (["big"], "model_not_found")
        promote(workload, "solo")
        gateway.services.companions.poll()
        assert gateway.send(ASKED).status == 503
        gateway.tick()
        assert (listed(), gateway.openai.models.retrieve("mera-solo").id) == (["big", "mera-solo"], "mera-solo")
        tape = run(SOLO, Lamp(), Endpoint(f"{gateway.url}/v1", "mera-solo"), seed=7)
        assert (tape.success, [turn.text for turn in model.chats[-1][1:]]) == (True, ["7 light", ON, "ok"])
        assert len(model.chats) == 2
        gateway.services.companions.solo.champion._turns.clear()  # As on another worker.
        again = gateway.send(ASKED | tape.calls[1].request.body)
        assert (again.json["model"], again.by, again.headers["x-mera-tier"]) == ("mera-solo-v1", "student", "solo")
        assert model.chats[-1] == model.chats[1]
        chunks = gateway.openai.chat.completions.create(**ASKED, stream=True)
        assert next(iter(chunks)).choices[0].delta.tool_calls[0].function.name == "switch"

        Releases(workload).rollback("Why", to_teacher=True, catches_up=False)
        gateway.services.companions.poll()
        assert (listed(), gateway.send(ASKED).status, gateway.send(None, "/v1/models/mera-solo").status) == (
            ["big"],
            404,
            404,
        )
        recorded = gateway.sql("SELECT served_by, route, version, key_chance FROM slices WHERE route IS NOT NULL")
    assert (recorded, {one.path for one in teacher.seen}) == ([("student", "solo", None, 0)] * 4, {"/v1/models"})
    assert workload.dataset(workload.snapshot()).splits == keys


FOREIGN = [*TASK, {"role": "assistant", "content": "Hm."}, {"role": "user", "content": "Go on."}]


@pytest.mark.parametrize(
    ("changed", "turn", "status", "cause"),
    [
        ({"tools": []}, ON, 400, "judged with other instructions or tools"),
        ({"n": 2}, ON, 422, "uses the parameter n"),
        ({"max_tokens": 1}, ON, 422, "turn too long"),
        ({"messages": TASK[:1]}, ON, 422, "unknown conversation"),
        ({"messages": FOREIGN[:3]}, ON, 422, "unknown conversation"),
        ({"messages": FOREIGN}, ON, 422, "not this version's own"),
        ({"messages": [*TASK, *FOREIGN[2:] * 4]}, ON, 422, "too many calls"),
        ({}, f"{ON}<observation>ok</observation>{DONE}", 422, "turn unreadable"),
        ({}, ON.replace("true", "3"), 422, "check failed"),
        ({}, ON.replace("true", "false"), 422, 'safety rule "lit" is broken'),
        ({}, None, 502, "student failed"),
    ],
)
def test_what_the_gate_did_not_judge_or_a_rule_forbids_gets_an_error(
    workload, serve, teacher, changed, turn, status, cause
):
    released = Released(version=1, content_hash=workload.report("c0").chain.solo, report_id="c0")
    LiveRecord.of(workload.store, "solo").update(lambda live: changes.promotion(live, released), "someone", "Why")
    with serve(ScriptedModel(lambda text: turn), safety={"rules": [LIT]}) as gateway:
        answer = gateway.send(ASKED | changed)
    assert (answer.status, cause in answer.json["error"]["message"], teacher.seen) == (status, True, []), answer.text


@pytest.mark.parametrize(("script", "status"), [(able, 200), (lambda text: DONE, 503)])
def test_on_another_back_end_the_solo_must_first_hold_on_the_gates_seeds(workload, serve, script, status):
    promote(workload, "solo")
    with serve(model := ScriptedModel(script, "other"), episodes={"environment": RUN[-1]}) as gateway:
        assert (len(model.chats) >= 16, gateway.send(ASKED).status) == (True, status)


def as_0_1_0_stored_them(folder):
    """Its one version, with a library in the state and a solo inside the state's folder, and named to match."""
    with tarfile.open(ROOT / "tests/releases/0.1.0.tar.xz") as file:
        file.extractall(folder, filter="data")
    local = folder / ".mera"
    ((old,), (report_path,)) = list(local.glob("states/*")), list(local.glob("reports/*.json"))
    state, report = (json.loads(path.read_text()) for path in (old / "state.json", report_path))
    solo = shutil.copytree(old, folder / "solo")
    state["skillbook"]["library"], state["solo"] = LIBRARIES[0].model_dump(mode="json"), old.name
    (old / "state.json").write_text(json.dumps(state))
    new = old.rename(old.with_name(digest(file_digest(old / "state.json"))))
    shutil.move(solo, new / "solo" / old.name)
    newer = {"solo": True, "delegated": True, "team": True, "speed": True, "episodes": {"tiers"}}
    report["chain"] = chain_report(None).model_dump(mode="json", exclude=newer)
    report["chain"]["training"] = {"turns": 1, "turns_seen": 1, "seconds": 1, "loss": 1}
    report["programs"] = {
        "verdict": "admitted",
        "reason": "",
        "library": LIBRARIES[0].version,
        "tests": [],
        "fresh": None,
    }
    report_path.write_text(json.dumps(report | {"content_hash": new.name}))
    (local / "live.json").write_text((local / "live.json").read_text().replace(old.name, new.name))
    open_registry(workload := Workload.open(folder)).tag(1, "content_hash", new.name)
    return workload, new


def test_a_state_of_0_1_0_opens_whole_and_its_library_and_solo_stay_usable(tmp_path):
    workload, folder = as_0_1_0_stored_them(tmp_path)
    assert open_state(folder).decoder.files
    assert do(workload, "skills", "show")["library"] == LIBRARIES[0].version
    do(workload, "skills", "library", file := tmp_path / "library.json")
    assert (Library.load(file), champions(workload)) == (LIBRARIES[0], [1, 1, None])
    (row,) = do(workload, *RUN, 1)
    assert row["output_tokens"] > 0  # Its adapter was trained for another task, so only that it ran is of note.
    assert do(workload, "promote", 1, "--of", "solo")["champion"] == 1
    (workload.local / "releases/adopted.json").unlink()
    assert [do(workload, "status")[artifact]["newest"] for artifact in COMPANIONS] == [1, 1]


def test_what_0_1_0_rolled_back_stays_so(tmp_path):
    workload, _ = as_0_1_0_stored_them(tmp_path)
    LiveRecord(workload.store).update(changes.rollback, "someone", "It did harm.")
    for artifact in COMPANIONS:
        with pytest.raises(MeraError, match="was rolled back"):
            Releases(workload, artifact=artifact).hand_over("1")
