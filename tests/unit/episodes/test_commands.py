import json
import shlex
from types import SimpleNamespace

import pytest

from mera.cli.main import run as run_command
from mera.cli.session import Session
from mera.demo.traffic import write_traffic
from mera.storage.store import Store
from mera.tiers.experiences.store import Disabled
from tests.helpers import ScriptedModel, experienced, files_of, order_log, point, state_of, write_log

pytestmark = pytest.mark.slow
SHOP = "tests.unit.episodes.shop:scenario"


@pytest.fixture
def mera(tmp_path, capsys, monkeypatch):
    (tmp_path / "mera.toml").write_text("")
    monkeypatch.chdir(tmp_path)

    def command(*arguments, code=0, text=False):
        capsys.readouterr()
        done = run_command([*map(str, arguments), *["--json"] * (not text)], Session())
        output = capsys.readouterr().out
        assert done == code, output
        return output if text else json.loads(output)

    return command


def test_record_list_fork_and_diff(mera):
    (made,) = mera("tape", "record", "--environment", "help-desk", "--seed", 1)
    assert mera("tape", "list", "tapes") == [made]
    forked = mera("tape", "fork", made["tape"], "--at", 1, "--tool", "escalate", "--edit", '{"team":"security"}')
    assert (made["success"], forked["success"], forked["steps"][1]["served_by"]) == (True, False, "edit")
    assert [row["tape"] for row in mera("tape", "list", "tapes", "--failed")] == [forked["path"]]
    assert mera("tape", "diff", made["tape"], forked["path"])["first_difference"] == 1
    assert mera("tape", "diff", made["tape"], made["tape"])["first_difference"] is None
    assert '+   1  action escalate: {"team"' in mera("tape", "diff", made["tape"], forked["path"], text=True)
    assert "(help-desk, seed 1): failed" in mera("tape", "show", forked["path"], text=True)
    assert [row["same"] for row in mera("tape", "replay", "tapes")] == [True, True]


def test_a_listing_and_a_fork_each_end_with_a_command_that_works(mera):
    def then(*arguments):
        return shlex.split(mera(*arguments, text=True).splitlines()[-1].removeprefix("Next: mera "))

    assert then("tape", "list") == ["ingest", "YOUR_TRACES"]
    mera(*then("tape", "record", "--environment", "help-desk", "--out", "my tapes"))
    for files in ((), ("my tapes",)):
        assert "No conversation is known to have failed" in mera("tape", "list", "--failed", *files, text=True)
        show = then(*then("tape", "list", "--failed", *files))
        assert mera(*show)["success"]
        assert mera(*then("tape", "fork", show[-1], "--at", 1, "--tool", "escalate"))["first_difference"] == 1


def test_replay_fails_and_names_the_step(mera, tmp_path):
    path = tmp_path / mera("tape", "record", "--environment", "help-desk")[0]["tape"]
    path.write_text(path.read_text().replace("online shop", "online store"))
    assert mera("tape", "replay", path, code=1)[0]["difference"]["step"] == 1
    text = mera("tape", "replay", path, code=1, text=True)
    assert "Step 1 differs in its prompt's message 0" in text
    assert text.endswith(f"Next: mera tape show {path}\n")


def test_the_lakes_tapes_are_shown_replayed_and_forked(mera, tmp_path):
    write_traffic(tmp_path / "log.jsonl", 20)
    mera("ingest", "log.jsonl")
    rows = mera("tape", "list")
    assert [(row["scenario"], row["success"]) for row in rows] == [("help-desk", True)] * 20
    assert mera("tape", "list", "--failed") == []
    assert mera("tape", "show", rows[0]["tape"][:8]) == mera("tape", "show", "synthetic-0-19")
    longest = max(rows, key=lambda row: row["calls"])["tape"]
    assert [row["same"] for row in mera("tape", "replay", longest, rows[0]["tape"])] == [True, True]
    assert mera("tape", "diff", longest, mera("tape", "fork", longest, "--at", 3)["path"])["changes"] == []
    shared = next(c for c in "0123456789abcdef" if sum(row["tape"][0] == c for row in rows) > 1)
    assert "Give more of the id" in mera("tape", "show", shared, code=2)["error"]


def test_a_logged_conversation_is_shown_but_cannot_be_played(mera, tmp_path):
    mera("ingest", write_log(tmp_path / "log.jsonl", order_log(1)))
    (row,) = mera("tape", "list")
    assert [step["kind"] for step in mera("tape", "show", row["tape"])["steps"]][:2] == ["observation", "action"]
    assert "has no seed" in mera("tape", "replay", row["tape"], "--environment", "help-desk", code=2)["error"]


def test_a_tape_cannot_choose_code_to_run(mera):
    mera("tape", "record", "--environment", SHOP)
    assert "code to import" in mera("tape", "replay", "tapes", code=2)["error"]
    assert mera("tape", "replay", "tapes", "--environment", SHOP)[0]["same"]


def test_a_scenario_is_found_beside_the_settings(mera, tmp_path):
    (tmp_path / "my_shop.py").write_text("from tests.unit.episodes.shop import scenario as make")
    (tmp_path / "mera.toml").write_text('[episodes]\nenvironment = "my_shop:make"')
    assert mera("tape", "record", "--seed", 2)[0]["success"]
    mera("ingest", "tapes")
    assert "Give the tape's file" in mera("tape", "replay", mera("tape", "list")[0]["tape"], code=2)["error"]


def register(monkeypatch, state, script):
    monkeypatch.setattr("mera.cli.playing.open_registry", lambda _: SimpleNamespace(version=lambda name: None))
    monkeypatch.setattr("mera.cli.playing.fetch_state", lambda *_: None)
    monkeypatch.setattr("mera.runtime.loader.Loader.read", lambda *_: files_of(state))
    monkeypatch.setattr("mera.tiers.decoder.tier.load_model", lambda *_: ScriptedModel(script))


def forbid(tool, teacher="flag"):
    return f'[safety]\nteacher = "{teacher}"\nrules = [{{name = "never", tool = "{tool}", must = "false"}}]'


def test_a_version_answers_what_it_can_and_the_teacher_the_rest(mera, tmp_path, traces, monkeypatch):
    write_traffic(log := tmp_path / "log.jsonl", 80)
    traces.add_file(log)
    state = state_of(traces.dataset(), point=point(min_router_score=0, min_confidence=-1))
    answers = iter(["escalate\nteam: security"])
    register(monkeypatch, state, lambda _: next(answers, ""))
    (made,) = mera("tape", "record", "--environment", "help-desk", "--seed", 1)
    steps = mera("tape", "fork", made["tape"], "--version", 1)["steps"]
    assert [step["served_by"] for step in steps if step["kind"] == "action"] == ["student", "teacher", "teacher"]

    answers = iter(["escalate\nteam: security"])
    (tmp_path / "mera.toml").write_text(forbid("escalate"))
    assert mera("tape", "fork", made["tape"], "--version", 1)["steps"][1]["served_by"] == "teacher"


def test_a_disabled_experience_gives_way_to_the_teacher(mera, tmp_path, traces, monkeypatch):
    write_traffic(log := tmp_path / "log.jsonl", 600)
    traces.add_file(log)
    state = experienced(state_of(data := traces.dataset(), point=point(min_confidence=-1)), data)
    register(monkeypatch, state, lambda _: "")

    def only_the_teacher_answers():
        rows = mera("tape", "record", "--environment", "help-desk", "--episodes", 5, "--version", 1)
        return all(row["teacher_calls"] == row["calls"] for row in rows)

    assert not only_the_teacher_answers()
    ids = [each.id for skill in state.skillbook.skills.values() for each in skill.experiences]
    Disabled(Store(tmp_path / ".mera")).write(ids)
    assert only_the_teacher_answers()


@pytest.mark.parametrize(("teacher", "calls", "success"), [("flag", 6, True), ("block", 2, False)])
def test_the_teacher_is_held_to_the_safety_rules(mera, tmp_path, caplog, teacher, calls, success):
    (tmp_path / "mera.toml").write_text(forbid("add", teacher))
    (made,) = mera("tape", "record", "--environment", SHOP, "--seed", 2)
    assert (made["calls"], made["success"], '"never" is broken' in caplog.text) == (calls, success, True)
    assert mera("tape", "replay", "tapes", "--environment", SHOP)[0]["same"]


@pytest.mark.parametrize(
    ("arguments", "error"),
    [
        (["record"], "No environment is named"),
        (["record", "--environment", "helpdesk"], "Did you mean help-desk?"),
        (["record", "--environment", "nowhere:make"], "can't be loaded"),
        (["record", "--environment", "builtins:dict"], "returned dict, not a Scenario"),
        (["record", "--environment", "help-desk", "--model", "big"], "--url"),
        (["show", "mera.toml"], "is not a tape file"),
        (["show", "absent.json"], "no such conversation in the lake"),
        (["replay", "."], "no .json file"),
    ],
)
def test_wrong_input_is_explained(mera, arguments, error):
    assert error in mera("tape", *arguments, code=2)["error"]
