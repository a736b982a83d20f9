"""Each extra in a new environment, with dependencies from a package index. Only `make test-install` runs these."""

import json
import os
import shutil
import subprocess

import pytest

from benchmarks.running import free_port, serving
from tests.e2e.test_encoder import cycled  # noqa: F401
from tests.installing import build_wheel, install_from_index, pip_git_url
from tests.integration.gateway.rig import Client, command
from tests.unit.tiers.encoder.test_fitting import sorting


@pytest.fixture(autouse=True)
def _without_the_checkout(monkeypatch):
    monkeypatch.delenv("PYTHONPATH", raising=False)


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    return build_wheel(tmp_path_factory.mktemp("wheel"))


@pytest.fixture
def environment(tmp_path):
    """With torch it takes gigabytes, and pytest would keep those of three runs."""
    yield tmp_path / "venv"
    shutil.rmtree(tmp_path / "venv", ignore_errors=True)


def run(scripts, folder, *arguments):
    """With the default settings, and not the suite's."""
    variables = {name: value for name, value in os.environ.items() if not name.startswith("MERA_")}
    folder.mkdir(exist_ok=True)
    line = [scripts / "mera", "--json", *arguments]
    done = subprocess.run(line, cwd=folder, env=variables, capture_output=True, text=True, timeout=3600, check=False)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def has(scripts, package):
    return any(scripts.parent.glob(f"lib/*/site-packages/{package}"))


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_with_no_extra_an_agent_records_and_ingests_tapes(source, wheel, environment, tmp_path):
    scripts = install_from_index(wheel if source == "wheel" else pip_git_url(tmp_path), environment)
    assert (has(scripts, "duckdb"), has(scripts, "mlflow"), has(scripts, "torch")) == (True, False, False)
    run(scripts, folder := tmp_path / "agent", "init")
    run(scripts, folder, "tape", "record", "--environment", "help-desk", "--episodes", "3")
    assert run(scripts, folder, "ingest", "tapes")["tapes"] == 3
    assert run(scripts, folder, "doctor")["ok"]


def test_gateway_serves_an_encoder_state_and_the_dashboard_with_no_torch(cycled, wheel, environment, teacher):  # noqa: F811
    scripts = install_from_index(f"{wheel}[gateway]", environment)
    assert (has(scripts, "onnxruntime"), has(scripts, "torch")) == (True, False)
    with command(cycled.folder, teacher.url, program=[scripts / "mera"], MERA_GATEWAY__HOLDOUT="0") as gateway:
        records = [sorting(n)[0] for n in range(9)]
        answers = [(gateway.send(one["request"]), one["response"]) for one in records]
    served = [(ours.json, theirs) for ours, theirs in answers if ours.headers["x-mera-tier"] == "encoder"]
    assert len(served) > 4
    for ours, theirs in served:
        assert ours["choices"][0]["message"]["content"] == theirs["choices"][0]["message"]["content"]

    assert run(scripts, cycled.folder, "report", "champion")["content_hash"] == cycled.report["content_hash"]
    with serving([scripts / "mera", "-C", cycled.folder, "ui", "--port", port := free_port()], port, "/healthz"):
        assert Client(port).send(None, "/").status == 200


def test_all_runs_the_demo(wheel, environment, tmp_path):
    scripts = install_from_index(f"{wheel}[all]", environment)
    assert run(scripts, tmp_path, "demo", "demo")["report"]["verdict"] == "admitted"
    assert run(scripts, tmp_path / "demo", "report", "champion")["served_share"] > 0.5
