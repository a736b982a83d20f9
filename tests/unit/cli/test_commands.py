import json
import os
import random
import shlex
import subprocess
import sys

import pytest

from tests.helpers import TOOLS, calls, mera, mera_json, mera_process, order_log, record, request, write_log

pytestmark = pytest.mark.slow


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "mera.toml").write_text("")
    return tmp_path


def test_init_ingest_and_sql(tmp_path):
    log = write_log(tmp_path / "may.jsonl", [*order_log(2), record(request("\x1b[2J"), "ok"), {"oops": 1}])
    assert mera("init", "agent", cwd=tmp_path).stdout.endswith("Next: mera -C agent ingest YOUR_TRACES\n")
    done = mera("-C", "agent", "ingest", log.name, cwd=tmp_path)
    assert "may.jsonl line 4: not a record of any known format" in done.stdout
    again = mera("-C", tmp_path / "agent", "ingest", log, "--json")
    assert json.loads(again.stdout).items() >= {"slices": 0, "tapes": 0, "duplicates": 3, "quarantined": 1}.items()
    query = "SELECT sum(cached_tokens + 1) AS n, max(timestamp) AS t FROM slices"
    assert mera_json("sql", query, cwd=tmp_path / "agent") == [{"n": 3, "t": "1970-01-01T00:00:02"}]
    assert "\\x1b[2J" in mera("sql", "SELECT content FROM steps", cwd=tmp_path / "agent").stdout


def test_the_encoders_cache_and_a_reviews_marker_are_not_taken_for_damage(folder):
    mera_json("-C", folder, "ingest", write_log(folder / "log.jsonl", order_log(2)))
    (exported := folder / ".mera/replays/encoder-1-2").mkdir(parents=True)
    for path in (exported / "frozen.onnx", exported / "tokenizer.json", exported.parent / "vectors.sqlite"):
        path.write_text("{}")
    (review := exported.parent / "review").mkdir()
    (review / "1.started").touch()
    assert mera_json("-C", folder, "backup", folder / "backup")["files"]
    (answers := exported.parent / "answers.json").write_text("{")
    (repaired,) = mera_json("-C", folder, "repair")["repaired"]
    assert repaired.startswith(str(answers))


def test_ingest_and_forget_end_with_a_next_step_that_works_from_where_the_user_is(tmp_path):
    def run(*arguments):
        done = mera(*arguments, cwd=tmp_path)
        assert done.returncode == 0, done.stderr
        return done.stdout.splitlines()

    run("init", "agent")
    bad = write_log(tmp_path / "bad.jsonl", [{"prompt": "", "answer": "billing"}])
    *_, listing, _, step = run("-C", "agent", "ingest", bad)
    assert "the prompt is missing" in run(*shlex.split(listing.removeprefix("To list them all: mera ")))[-1]
    assert step == "Next: mera -C agent ingest YOUR_TRACES"

    rows = [{"prompt": f"Hello {name}", "answer": "hi", "conversation_id": name} for name in ("chat 1", "-2", "3")]
    assert run("-C", "agent", "ingest", write_log(tmp_path / "log.jsonl", rows))[-1] == "Next: mera -C agent inspect"
    assert run("-C", "agent", "forget", "--until", "2001-01-01", "--dry-run")[-1] == "Next: mera -C agent tape list"
    chosen = ("chat 1", "--tape", "-2", "--until", "2001-01-01 10:00", "--quarantine")
    would, *_, step = run("-C", "agent", "forget", *chosen, "--dry-run")
    did, *_, step = run(*shlex.split(step.removeprefix("Next: mera ")))
    assert did == would.replace("Would remove", "Removed")
    assert did.startswith("Removed 2 calls of 2 conversations, 1 quarantined record")
    assert step == "Next: mera -C agent inspect"


@pytest.mark.parametrize(
    ("arguments", "environment", "message"),
    [
        (["cycle"], {}, "The lake has no traces. Run `mera ingest PATH`"),
        (["cycle", "nope.jsonl"], {}, "No trace files at nope.jsonl"),
        (["cycle"], {"MERA_TRAIN__MINUTES": "1"}, "Did you mean train.max_minutes?"),
        (["sql", "SELECT nope FROM slices"], {}, "The tables are"),
        (["forget"], {}, "Name a conversation"),
        (["forget", "nope"], {}, "There is no conversation 'nope'"),
        (["forget", "--since", "2026"], {}, "'2026' is not a time"),
        (["export", "out.jsonl"], {}, "No complete answer"),
        (["promote", "1", "--force"], {}, "needs --reason"),
        (["-C", "elsewhere", "status"], {}, "has no mera.toml. Run `mera init"),
        (["demo", "."], {}, "is a workload of yours"),
    ],
)
def test_wrong_input_exits_2_with_the_cause_and_the_next_step(folder, arguments, environment, message):
    done = mera("--json", *arguments, cwd=folder, env=os.environ | environment)
    assert done.returncode == 2
    assert message in done.stderr
    assert message in json.loads(done.stdout)["error"]


@pytest.mark.parametrize(
    ("model", "margin", "message"),
    [
        ("x", "1e-9", "No amount of traffic"),
        ("./nope", "0.5", "does not exist"),
        ("no/such", "0.5", "can't be found"),
    ],
)
def test_a_hopeless_margin_or_a_missing_model_stops_the_cycle_before_any_service_starts(folder, model, margin, message):
    mera_json("ingest", write_log(folder / "log.jsonl", order_log(200)), cwd=folder)
    settings = {"MERA_STUDENT__MODEL": model, "MERA_GATE__MAX_QUALITY_DROP": margin, "HF_HUB_OFFLINE": "1"}
    done = mera_process("cycle", cwd=folder, env=os.environ | settings | {"MERA_SERVICES__IN_PROCESS": "false"})
    assert done.returncode == 2
    assert message in done.stderr
    assert not (folder / ".mera" / "prefect").exists()


def test_light_commands_import_nothing_heavy():
    heavy = {"torch", "prefect", "ray", "mlflow"}
    code = f"import sys, mera.cli.main, mera.workload.folder; print(*{heavy} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == ""


def test_inspect_says_what_can_be_learned_and_export_writes_it(folder):
    chat = [record(request(f"Hello {n}", system="Chat."), "Well, hello there. How are you?") for n in range(40)]
    cut = record(request("a", "b", "c"), "d", finish_reason="length")
    mera_json("-C", folder, "ingest", write_log(folder / "log.jsonl", [*order_log(300), *chat, cut, {"request": 1}]))
    environment = os.environ | {"MERA_STUDENT__MODEL": "not/downloaded", "MERA_GATE__MAX_QUALITY_DROP": "0.3"}
    found = mera_json("-C", folder, "inspect", env=environment)
    orders, chats, _ = found["signatures"]
    assert (orders["calls"], orders["shapes"], orders["gradable_share"], orders["enough"]) == (
        300,
        {"tool call": 300},
        1,
        True,
    )
    assert (chats["shapes"], chats["examples"], chats["lacks"]) == ({"free text": 40}, 0, "needs a grade")
    assert (found["ready"], sum(found["quarantined"].values())) == (True, 1)
    assert found["no_example"]["can't be graded: free text"] == sum(chats["no_example"].values()) > 0
    assert (
        "points at best"
        in mera("-C", folder, "inspect", env=environment | {"MERA_GATE__MAX_QUALITY_DROP": "0.02"}).stdout
    )

    train = mera_json("-C", folder, "export", folder / "train.jsonl", "--signature", orders["signature"])
    assert train["examples"] == orders["examples"] == len((folder / "train.jsonl").read_text().splitlines())
    whole = mera_json("-C", folder, "export", folder / "all.jsonl", "--split", "all")
    assert (whole["examples"], whole["left_out"]) == (340, {"cut off at the token limit": 1})
    assert mera_json("init", folder / "copy")
    assert mera_json("-C", folder / "copy", "ingest", folder / "all.jsonl")["slices"] == 340


def test_inspect_says_what_each_prompt_costs_what_could_be_saved_and_what_to_do(folder, monkeypatch):
    monkeypatch.delenv("MERA_CASCADE__TIERS")

    def call(n, system, answer, **fields):
        usage = {"prompt_tokens": 1000, "completion_tokens": 100}
        return record(
            request(f"Case {n} {['red', 'blue'][n % 2]}", system=system, **fields),
            answer,
            usage=usage,
            timestamp=1 + n * 432,
        )

    def think(n):
        return json.dumps({"reasoning": f"It is so, by the rule numbered {n}.", "confidence": n / 400, "colour": n % 2})

    dice = random.Random(0)
    log = [call(n, "You sort requests by colour.", think(n), model="gpt-4o") for n in range(401)]
    log += [
        call(
            n,
            "Act for the customer now.",
            calls(dice.choice(["refund", "find_order"]), order_id="A1"),
            tools=TOOLS,
            model="gpt-4o",
        )
        for n in range(300)
    ]
    mera_json("-C", folder, "ingest", write_log(folder / "log.jsonl", log))
    environment = os.environ | {"MERA_STUDENT__MODEL": "not/downloaded"}
    found = mera_json("-C", folder, "inspect", env=environment)
    sorting, acting = found["signatures"]
    assert (sorting["name"], sorting["dollars_a_month"]) == (
        "You sort requests by colour",
        pytest.approx(401 * 0.0035 * 15),
    )
    assert (sorting["tier"], sorting["most_saved_share"], sorting["ignore_fields"]) == (
        None,
        0,
        ["confidence", "reasoning"],
    )
    assert (acting["tier"], acting["most_saved_share"], acting["predictability"]["sure"] < 0.1) == ("encoder", 1, True)
    text = mera(
        "-C", folder, "inspect", env=environment | {"MERA_VERIFY__IGNORE_FIELDS": "confidence,reasoning"}
    ).stdout
    assert all(part in text for part in ("by the hosted tier", 'models = ["gpt-4o-mini"]', "expect little"))
    assert text.endswith("cycle --quick\n")
