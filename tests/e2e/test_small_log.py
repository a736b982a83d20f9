"""From a log that is too small or too noisy for the margin to an admission: by a wider one, by labels, or in shadow."""

import csv
import json
import os
import shutil
from pathlib import Path

import pytest

from mera.workload.folder import Workload
from tests.e2e.conftest import SYSTEM, TEAMS, traffic
from tests.helpers import calls, mera, mera_json, record, request, tool, write_log
from tests.integration.gateway.rig import in_process

pytestmark = pytest.mark.slow
SETTINGS = '[cascade]\ntiers = ["lookup_tier:Lookup"]\n[gate]\nshare = 0.4\nmax_quality_drop = {}\n'


def cycled(folder, records, margin):
    (folder / "mera.toml").write_text(SETTINGS.format(margin))
    shutil.copy(Path(__file__).with_name("lookup_tier.py"), folder)
    write_log(folder / "log.jsonl", [one | {"session_id": f"s{n}"} for n, one in enumerate(records)])
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("MERA_GATE__SHARE")
        done = mera("-C", folder, "cycle", "log.jsonl")
    assert done.returncode == 0, done.stderr
    return folder, done.stdout


@pytest.fixture(scope="module")
def small(own_tiers, tmp_path_factory):
    return cycled(tmp_path_factory.mktemp("small"), traffic(range(100)), 0.05)


@pytest.fixture(scope="module")
def noisy(own_tiers, tmp_path_factory):
    """The teacher sends a quarter of the messages to the wrong team."""
    records, tools = traffic(range(400)), [tool("escalate", ["team"], team="string")]
    for n in range(0, 400, 4):
        asked = request(records[n]["request"]["messages"][1]["content"], system=SYSTEM, tools=tools)
        records[n] = record(asked, calls("escalate", team=list(TEAMS.values())[(n + 1) % 3]))
    return cycled(tmp_path_factory.mktemp("noisy"), records, 0.05)


def copy(fixture, tmp_path):
    return shutil.copytree(fixture[0], tmp_path / "copy")


def test_a_small_log_gets_a_verdict_and_the_margin_that_it_proves_can_be_accepted(small, tmp_path):
    folder, printed = copy(small, tmp_path), " ".join(small[1].split())
    report = mera_json("-C", folder, "report")
    proven, slices = report["proven_margin"], report["gate"]["slices"]
    assert (report["verdict"], proven) == ("insufficient_evidence", pytest.approx(1 - 0.0315 ** (1 / slices)))
    assert f"about {report['more_conversations']} more conversations" in printed
    assert "canary start 1" in printed
    assert "not admitted" in mera("-C", folder, "promote", 1).stderr

    looks, margin = Workload.open(folder).ledger.spent(), printed.split("--margin ")[1].split()[0]
    assert mera_json("-C", folder, "judge", "--margin", proven - 0.001)["verdict"] == "insufficient_evidence"
    again = mera_json("-C", folder, "judge", 2, "--margin", margin)
    assert (again["version"], again["verdict"], again["proven_margin"]) == (3, "admitted", proven)
    assert Workload.open(folder).ledger.spent() == looks
    assert mera_json("-C", folder, "promote", 3)["champion"] == 3
    assert "Write 2% or 2 points as 0.02" in mera("-C", folder, "judge", "--margin", 5).stderr

    ((tape,),) = (
        row.values() for row in mera_json("-C", folder, "sql", "SELECT min(tape_id) FROM slices WHERE split = 'gate'")
    )
    narrowed = mera("-C", folder, "judge", 1, env=os.environ | {"MERA_GATEWAY__STUDENT_MODELS": "big"})
    assert "would take a new look" in narrowed.stderr
    mera_json("-C", folder, "forget", tape)
    assert "calls that judged version 1 are gone" in mera("-C", folder, "judge", 1).stderr


@pytest.mark.parametrize(
    ("option", "value", "code"),
    [("--min-served", 0.75, 0), ("--min-served", 0.76, 1), ("--max-drop", 0.25, 0), ("--max-drop", 0.24, 1)],
)
def test_replay_exits_1_when_a_limit_is_missed(small, tmp_path, option, value, code):
    right, wrong, unknown = traffic([500, 501]), traffic([502]), traffic([503], system="Another job.")
    wrong[0]["response"] = right[0]["response"]
    done = mera(
        "--json", "-C", small[0], "replay", 1, write_log(tmp_path / "new.jsonl", right + wrong + unknown), option, value
    )
    assert (done.returncode, len(json.loads(done.stdout)["missed"])) == (code, code)


def shadowed(gateway, loop, teacher, numbers, team=None):
    """Sends each call through, with the teacher's answer to it, and waits until the shadow has had its turn."""
    Workload.open(gateway.workload.root)  # It puts the tier's module on the path.
    loop.run(gateway.services.students.load_what_is_live())
    for one in traffic(numbers):
        teacher.script = lambda body, one=one: (record(request(), calls("escalate", team=team)) if team else one)[
            "response"
        ]
        assert gateway.send(one["request"]).by == "teacher"
    loop.run(gateway.services.auditor.close(10))
    return mera_json("-C", gateway.workload.root, "canary", "check")


def test_live_traffic_finishes_the_proof_at_no_cost_and_old_requests_do_not(small, loop, teacher, tmp_path):
    folder = copy(small, tmp_path)
    assert mera_json("-C", folder, "canary", "start", 1)["canary_share"] == 0
    with in_process(loop, folder, teacher.url) as gateway:
        assert "on 0 calls" in shadowed(gateway, loop, teacher, range(100))["text"]
        assert "more conversations" in shadowed(gateway, loop, teacher, range(1000, 1060))["text"]
        assert mera_json("-C", folder, "status")["evidence"]["canary"]["proof"]["conversations"] == 60
        assert "not admitted" in mera("-C", folder, "promote", 1).stderr
        assert "Version 1 is admitted" in shadowed(gateway, loop, teacher, range(1060, 1120))["text"]
    assert len(teacher.seen) == 220

    proof = mera_json("-C", folder, "history")[-1]["evidence"]["proof"]
    assert (proof["conversations"], proof["wrong"], proof["alpha"]) == (120, 0, pytest.approx(0.01))
    report = mera_json("-C", folder, "report", 1)
    assert (report["verdict"], report["proven_margin"], "In shadow" in report["reason"]) == ("admitted", 0.05, True)
    assert mera_json("-C", folder, "promote", 1)["champion"] == 1
    looks = Workload.open(folder).ledger.counts()
    assert sorted(looks.values()) == [1] * 120 + [2] * report["gate"]["slices"]


def test_a_shadow_that_disagrees_is_ended_without_having_served(small, loop, teacher, tmp_path):
    mera_json("-C", folder := copy(small, tmp_path), "canary", "start", 1)
    with in_process(loop, folder, teacher.url) as gateway:
        ended = shadowed(gateway, loop, teacher, range(1000, 1030), team="billing")
    assert (ended["canary"], "clearly outside" in ended["text"]) == (None, True)
    assert "was rolled back" in mera("-C", folder, "canary", "start", 1).stderr


def test_labels_on_the_disagreements_admit_a_state_that_the_teachers_errors_kept_out(noisy, tmp_path):
    folder, table = copy(noisy, tmp_path), tmp_path / "todo.csv"
    assert ("Version 1: rejected" in noisy[1], "labels todo" in noisy[1]) == (True, True)
    assert "not admitted" in mera("-C", folder, "canary", "start", 1).stderr
    todo = mera_json("-C", folder, "labels", "todo", table)
    assert "may hold answers" in mera("-C", folder, "labels", "todo", table).stderr
    assert "fill in the `answer` column" in mera("-C", folder, "labels", "import", table).stderr
    rows = list(csv.DictReader(table.read_text("utf-8-sig").splitlines()))
    assert all(int(row["request"].split()[1]) % 4 == 0 and row["teacher"] != row["state"] for row in rows)
    with table.open("w", newline="") as file:
        csv.writer(file).writerows([("call_id", "answer"), *((row["call_id"], row["state"]) for row in rows)])
    assert mera_json("-C", folder, "labels", "import", table)["labels"] == todo["calls"]

    report = mera_json("-C", folder, "judge")["report"]
    assert (report["verdict"], report["gate"]["labels"], report["accuracy"]) == ("admitted", todo["gate_calls"], None)
    assert report["quality"] > report["teacher_quality"]
    assert "Accuracy" not in mera("-C", folder, "report").stdout
    mera_json("-C", folder, "promote", 2)
    allowed = mera_json("-C", folder, "status")["evidence"]["champion"]["allowed"]
    assert 0.05 + todo["gate_calls"] / report["gate"]["slices"] < allowed < 0.45

    mera_json("-C", folder, "labels", "export", saved := tmp_path / "saved.jsonl")
    assert mera_json("-C", folder, "labels", "withdraw", "--source", "todo.csv") == {"withdrawn": len(rows)}
    assert (mera_json("-C", folder, "labels", "list"), mera_json("-C", folder, "judge", 1)["verdict"]) == (
        [],
        "rejected",
    )
    assert mera_json("-C", folder, "labels", "import", saved)["labels"] == len(rows)

    from mera.flows.labels import judge

    mera_json("-C", folder, "labels", "withdraw", "--source", saved.name)
    assert mera_json("-C", folder, "labels", "list") == []
    assert ": admitted." in judge.fn(folder, 1, [str(saved)]).message


def test_a_report_says_accuracy_where_every_call_has_a_label(noisy, tmp_path):
    folder, teams = copy(noisy, tmp_path), list(TEAMS.values())
    truth = [
        {"tape_id": f"s{n}", "answer": {"name": "escalate", "arguments": {"team": teams[n % 3]}}} for n in range(400)
    ]
    mera_json("-C", folder, "labels", "import", write_log(tmp_path / "truth.jsonl", truth))
    report = mera_json("-C", folder, "cycle")["report"]
    assert (report["verdict"], report["accuracy"], report["teacher_accuracy"] < 0.95) == ("admitted", 1, True)
    assert "Accuracy" in mera("-C", folder, "report").stdout
