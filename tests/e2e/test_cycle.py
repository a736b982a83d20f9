"""A tiny cycle in process, with MLflow and a model that is really trained, driven through the command."""

import json
import shutil
import subprocess
import sys

import pytest

from tests.e2e.conftest import SYSTEM, traffic
from tests.helpers import mera, mera_json, stages_in, write_log

pytestmark = pytest.mark.slow


def test_a_student_that_learned_is_admitted_and_one_that_did_not_is_rejected(world):
    first, second = world.first.result, world.second
    assert (first["version"], first["verdict"]) == (1, "admitted")
    assert first["report"]["student_share"] > 0.5
    assert first["report"]["quality"] > 0.9
    assert (second["version"], second["verdict"], second["report"]["parent"]) == (2, "rejected", 1)
    assert "over the champion" in second["reason"]
    assert [r["report"]["gate"]["look"] for r in (first, second)] == [1, 2]


def test_report_is_the_cycles_own_object(world):
    assert mera_json("-C", world.folder, "report", "champion") == world.first.result["report"]
    text = mera("-C", world.folder, "report").stdout
    assert text.startswith("Version 2: rejected.")
    assert "agreement, not accuracy" in text


def test_progress_has_our_stages_and_no_library_noise(world):
    stages = stages_in(world.first.progress)
    assert stages - {"Replaying the skills arm", "Replaying the both arm"} == {
        "Reading traces",
        "Ingesting",
        "Writing the SkillBook",
        "Training the adapter",
        "Calibrating the decoder tier",
        "Replaying the gate split",
        "Scoring the report split",
        "Replaying the baselines",
        "Replaying the base arm",
        "Replaying the adapter arm",
        "Registering in MLflow",
    }


def test_it_started_no_service(world):
    assert not (world.folder / ".mera" / "prefect" / "prefect.db").exists()
    assert not (world.folder / ".mera" / "training").exists()


def test_every_candidate_is_a_tagged_version_with_its_report(world):
    from mlflow import MlflowClient

    client = MlflowClient(world.before["mlflow_uri"], world.before["mlflow_uri"])
    for result, parent in ((world.first.result, "none"), (world.second, "1")):
        version, report = client.get_model_version("desk", result["version"]), result["report"]
        tags = {key: report[key] for key in ("verdict", "reason", "content_hash")}
        assert version.tags.items() >= (tags | {"parent": parent, "data_snapshot": report["snapshot"]}).items()
        assert {"report.json", "report.html"} <= {artifact.path for artifact in client.list_artifacts(version.run_id)}
        assert client.get_run(version.run_id).data.metrics["cost_ratio"] == report["cost_ratio"]


LOAD = """
import json, sys, mlflow, pandas
mlflow.set_tracking_uri(sys.argv[1])
bodies = json.load(sys.stdin)
one, two = (mlflow.pyfunc.load_model(f"models:/desk{name}") for name in ("@champion", "/2"))
print(json.dumps([one.predict(bodies), one.predict(pandas.DataFrame(bodies)), two.predict(bodies[0])]))
"""


def test_mlflow_loads_and_runs_both_versions_from_anywhere(world, tmp_path):
    bodies = [r["request"] for r in traffic(range(3000, 3060, 3)) + traffic([3000], "Another job.")]
    command = [sys.executable, "-c", LOAD, world.before["mlflow_uri"]]
    output = subprocess.check_output(command, input=json.dumps(bodies), text=True, cwd=tmp_path)
    champion, from_frame, refused = json.loads(output.splitlines()[-1])
    served = [result["message"]["tool_calls"][0]["function"] for result in champion if result["message"]]
    assert {"name": "escalate", "arguments": '{"team":"billing"}'} in served
    assert champion[-1] == {"served_by": "teacher", "tier": None, "reason": "unknown signature", "message": None}
    assert [result["served_by"] for result in from_frame] == [result["served_by"] for result in champion]
    assert refused[0]["served_by"] == "teacher"


def test_replay_stores_nothing_and_one_changed_number_sends_every_call_to_the_teacher(world, tmp_path):
    log = write_log(
        tmp_path / "new.jsonl", traffic(range(900, 960)) + traffic(range(960, 1000), SYSTEM.replace("50", "60"))
    )
    scores = mera_json("-C", world.folder, "replay", 1, log)
    assert (scores["slices"], scores["teacher_reasons"]["unknown signature"]) == (100, 40)
    assert scores["signatures"]["unknown"]["student_share"] == 0
    assert scores["in_train"] == 0
    assert mera_json("-C", world.folder, "replay", 1, write_log(log, traffic(range(30))))["in_train"] > 10
    assert 0.3 < scores["student_share"] <= 0.6
    assert mera_json("-C", world.folder, "sql", "SELECT count(*) AS n FROM slices") == [{"n": 900}]


def test_promotion_needs_admission_or_a_reason_and_always_a_whole_state(world, tmp_path):
    folder = shutil.copytree(world.folder, tmp_path / "copy", ignore=shutil.ignore_patterns("training"))
    assert (world.before["champion"], world.before["canary"], world.before["previous"]) == (None, None, None)
    for version, cause in ((2, "was not admitted"), (9, "no version '9'")):
        refused = mera("-C", folder, "promote", version)
        assert refused.returncode == 2
        assert cause in refused.stderr
    forced = mera_json("-C", folder, "promote", 2, "--force", "--reason", "a drill")
    assert forced == {"champion": 2, "canary": None, "previous": 1}
    state = folder / ".mera" / "states" / world.first.result["report"]["content_hash"]
    (state / "adapter" / "adapter_model.safetensors").write_bytes(b"")
    damaged = mera("-C", folder, "promote", 1, "--force", "--reason", "anyway")
    assert damaged.returncode == 1
    assert "corrupted" in damaged.stderr


def test_forgetting_names_the_versions_that_learned_from_the_tape(world, tmp_path):
    folder = shutil.copytree(world.folder, tmp_path / "copy", ignore=shutil.ignore_patterns("training"))
    tapes = mera_json("-C", folder, "sql", "SELECT min(tape_id) AS id FROM slices GROUP BY split ORDER BY split")
    _, gate, _, train = (row["id"] for row in tapes)
    assert mera_json("-C", folder, "forget", gate)["states"] == []
    forgotten = mera_json("-C", folder, "forget", train)
    assert [(state["version"], state["aliases"]) for state in forgotten["states"]] == [(1, ["champion"]), (2, [])]
    assert mera_json("-C", folder, "sql", "SELECT count(*) AS n FROM slices") == [{"n": 898}]
