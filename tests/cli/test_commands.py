import json
import os
import subprocess
import sys

import pytest

from tests.helpers import mera, mera_json, order_log, record, request, write_log

pytestmark = pytest.mark.slow


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "mera.toml").write_text("")
    return tmp_path


def test_init_ingest_and_sql(tmp_path):
    log = write_log(tmp_path / "may.jsonl", [*order_log(2), record(request("\x1b[2J"), "ok"), {"oops": 1}])
    assert mera("init", "agent", cwd=tmp_path).stdout.endswith("Next: mera -C agent cycle YOUR_LOG.jsonl\n")
    done = mera("-C", "agent", "ingest", log.name, cwd=tmp_path)
    assert "may.jsonl line 4: neither a log record" in done.stdout
    again = mera("-C", tmp_path / "agent", "ingest", log, "--json")
    assert json.loads(again.stdout).items() >= {"slices": 0, "tapes": 0, "duplicates": 3, "quarantined": 1}.items()
    query = "SELECT sum(cached_tokens + 1) AS n, max(timestamp) AS t FROM slices"
    assert mera_json("sql", query, cwd=tmp_path / "agent") == [{"n": 3, "t": "1970-01-01T00:00:02"}]
    assert "\\x1b[2J" in mera("sql", "SELECT content FROM steps", cwd=tmp_path / "agent").stdout


@pytest.mark.parametrize(
    ("arguments", "environment", "message"),
    [
        (["cycle"], {}, "The lake has no traces. Run `mera ingest PATH`"),
        (["cycle", "nope.jsonl"], {}, "No trace files at nope.jsonl"),
        (["cycle"], {"MERA_TRAIN__MINUTES": "1"}, "Did you mean train.max_minutes?"),
        (["sql", "SELECT nope FROM slices"], {}, "The tables are"),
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
        ("x", "0.02", "more slices in the gate split"),
        ("./nope", "0.5", "does not exist"),
        ("no/such", "0.5", "can't be found"),
    ],
)
def test_too_few_traces_or_a_missing_model_stop_the_cycle_before_any_service_starts(folder, model, margin, message):
    mera_json("ingest", write_log(folder / "log.jsonl", order_log(200)), cwd=folder)
    settings = {"MERA_STUDENT__MODEL": model, "MERA_GATE__MAX_QUALITY_DROP": margin, "HF_HUB_OFFLINE": "1"}
    done = mera("cycle", cwd=folder, env=os.environ | settings)
    assert done.returncode == 2
    assert message in done.stderr
    assert not (folder / ".mera" / "prefect").exists()


def test_light_commands_import_nothing_heavy():
    heavy = {"torch", "prefect", "ray", "mlflow"}
    code = f"import sys, mera.cli.main, mera.workload.folder; print(*{heavy} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == ""
