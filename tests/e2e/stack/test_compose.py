import json
import os
import re
import subprocess

import pytest

from infra import compose
from infra.preparing import on_this_machine, prepare
from tests.helpers import program


def config(values, *options):
    command = [program("docker-compose", "conda-forge's docker-compose"), "--file", compose.FILE, *options]
    command += ["--env-file", os.devnull, "config", "--format", "json"]
    done = subprocess.run(command, env=values, capture_output=True, text=True, check=False)
    # It prints a literal dollar sign doubled.
    return json.loads(done.stdout.replace("$$", "$"))["services"] if done.returncode == 0 else done.stderr


@pytest.fixture
def secrets(tmp_path):
    return prepare(tmp_path / ".env", tmp_path / "workloads")


@pytest.mark.parametrize("as_processes", [False, True])
def test_the_plain_processes_get_the_commands_and_settings_that_compose_would_give(secrets, tmp_path, as_processes):
    values = secrets | (on_this_machine(tmp_path, tmp_path / "workloads") if as_processes else {})
    values |= {"MERA_GATEWAY__HOLDOUT": "1"} if as_processes else {}
    theirs, ours = config(values), compose.services(values)
    assert theirs.keys() - ours.keys() == {"grafana"}
    for name, service in ours.items():
        given = theirs[name]
        assert [*given["entrypoint"], *(given["command"] or ())] == service.command
        environment = {key: value for key, value in given.get("environment", {}).items() if value is not None}
        assert (environment, given.get("working_dir")) == (service.environment, service.working_dir)
        assert set(given.get("depends_on", ())) == set(service.needs)
        assert given.get("healthcheck", {}).get("test", [None])[1:] == (service.health or [])


def test_each_service_is_pinned_watched_unprivileged_and_on_loopback(secrets):
    services = config(secrets, "--profile", "gpu")
    assert {name for name, one in services.items() if one.get("profiles")} == {"ray-gpu-worker", "vllm"}
    written, base_image = [], re.search("FROM (.*)", (compose.ROOT / "infra" / "Dockerfile").read_text())[1]
    for name, service in services.items():
        assert re.search(r":v?\d+\.\d+", service.get("image") or base_image), name
        assert int(service["user"].partition(":")[0]) > 0, name
        assert "healthcheck" in service or service["restart"] == "no", name
        assert {port["host_ip"] for port in service.get("ports", ())} <= {"127.0.0.1"}, name
        written += [volume["source"] for volume in service.get("volumes", ()) if not volume.get("read_only")]
    assert len(written) == len(set(written))


def test_provider_keys_reach_only_who_asks_a_provider_and_downloaded_models_are_kept(secrets):
    keys = {name: f"key of {name}" for name in ("OPENAI_API_KEY", "ANTHROPIC_API_KEY", "HOSTED_API_KEY")}
    services = config(secrets | keys, "--profile", "gpu")
    for key, value in keys.items():
        holders = {name for name, one in services.items() if one.get("environment", {}).get(key) == value}
        assert holders == {"dashboard", "gateway", "prefect-worker", "schedule"}, key
    cache = re.search("ENV HF_HOME=(.*)", (compose.ROOT / "infra" / "Dockerfile").read_text())[1]
    for name in ("dashboard", "gateway", "prefect-worker", "ray-worker", "ray-gpu-worker"):
        kept = [one["target"] for one in services[name]["volumes"] if one["type"] == "volume"]
        assert any(cache.startswith(f"{target}/") for target in kept), name


def test_secrets_are_generated_once_and_none_has_a_default(secrets, tmp_path):
    assert len(set(secrets.values())) == len(secrets) >= 8
    assert prepare(tmp_path / ".env", tmp_path / "workloads") == secrets != prepare(tmp_path / "other", tmp_path)
    assert (tmp_path / ".env").stat().st_mode & 0o077 == 0
    assert "required variable" in config({})
    assert [name for name, default in compose.variables() if default and re.search("KEY|PASS|SECRET|TOKEN", name)] == []
