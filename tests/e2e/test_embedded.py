"""One cycle on the embedded Prefect and Ray, which is stopped, then killed, and then runs to its end."""

import ipaddress
import json
import os
import re
import signal
import sqlite3
import subprocess
import sys
from contextlib import closing, suppress
from types import SimpleNamespace

import psutil
import pytest

from tests.e2e.conftest import traffic, write_workload
from tests.helpers import mera_json, stages_in, write_log

pytestmark = pytest.mark.slow
ENDLESS = {"MAX_MINUTES": "0.25", "EPOCHS": "1000", "CHECKPOINT_SECONDS": "1"}


def left_after(seconds, children):
    return [p.name() for p in psutil.wait_procs(children, timeout=seconds)[1] if p.status() != "zombie"]


@pytest.fixture(scope="module")
def runs(tiny, tmp_path_factory):
    from mera.tiers.decoder.train.checkpoint import Checkpoint

    (folder := tmp_path_factory.mktemp("embedded") / "my agent's 100%").mkdir()
    write_workload(folder, tiny("llama"))
    command = [sys.executable, "-m", "mera", "--json", "-C", folder, "cycle", "log.jsonl"]
    environment = os.environ | {f"MERA_TRAIN__{key}": value for key, value in ENDLESS.items()}
    environment["MERA_SERVICES__IN_PROCESS"] = "false"
    checkpoint = Checkpoint(folder / ".mera" / "cycle" / "checkpoint.safetensors")

    def run(ending=None, when=lambda now: False):
        """Notes the processes that it starts and, if it runs to its end, the addresses that they use."""
        seen, addresses, now = {}, set(), None
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        with psutil.Popen(command, env=environment, **pipes) as process:
            while process.poll() is None and not ((now := checkpoint.position()) and when(now)):
                with suppress(psutil.Error):
                    for child in [process, *process.children(recursive=True)]:
                        seen[child] = " ".join(child.cmdline()) or seen.get(child, "")
                        connections = () if ending else child.net_connections("tcp")
                        addresses |= {end.ip for c in connections for end in (c.laddr, c.raddr) if end}
                with suppress(subprocess.TimeoutExpired):
                    process.communicate(timeout=0.5)
            if ending:
                assert process.poll() is None, process.communicate()[1]
                process.send_signal(ending)
            out, said = process.communicate(timeout=90)
        return SimpleNamespace(code=process.returncode, out=out, said=said, saved=now, seen=seen, addresses=addresses)

    stopped = run(signal.SIGTERM, lambda now: now.done > 0.2)
    stopped.left, stopped.looked = left_after(20, stopped.seen), (folder / ".mera" / "looks").exists()
    stopped.saved, (snapshot,) = checkpoint.position(), (folder / ".mera" / "lake" / "snapshots").iterdir()
    mera_json("-C", folder, "ingest", write_log(folder / "since.jsonl", traffic(range(900, 910))))
    killed = run(signal.SIGKILL, lambda now: now != stopped.saved)
    last = run()
    assert last.code == 0, last.said
    return SimpleNamespace(folder=folder, snapshot=snapshot.stem, stopped=stopped, killed=killed, last=last)


def test_stopped_in_training_it_leaves_nothing_running_and_spends_no_look(runs):
    stopped = runs.stopped
    assert (stopped.code, stopped.said.endswith("Stopped.\n"), stopped.left, stopped.looked) == (130, True, [], False)


def test_it_resumes_from_its_checkpoint_and_on_its_own_snapshot(runs):
    assert re.search("finished stages: .*SkillBook", runs.killed.said)
    assert runs.killed.saved.steps > runs.stopped.saved.steps
    report = json.loads(runs.last.out)["report"]
    assert (report["snapshot"], report["gate"]["look"]) == (runs.snapshot, 1)
    assert not (runs.folder / ".mera" / "cycle").exists()


def test_progress_has_our_stages_and_no_library_noise(runs):
    stages = stages_in(runs.last.said)
    assert stages - {"Replaying the skills arm", "Replaying the both arm", "Reading traces"} == {
        "Starting Prefect",
        "Ingesting",
        "Resuming",
        "Training the adapter",
        "Calibrating the decoder tier",
        "Replaying the gate split",
        "Scoring the report split",
        "Replaying the baselines",
        "Replaying the base arm",
        "Replaying the adapter arm",
        "Registering in MLflow",
    }


def test_the_services_are_real_stay_on_loopback_and_are_stopped(runs):
    from mlflow import MlflowClient

    commands = " ".join(runs.last.seen.values())
    assert "raylet" in commands
    assert "mera.flows.server" in commands
    assert "dashboard.py" not in commands  # It would probe the clouds' metadata addresses.
    addresses = [ipaddress.ip_address(address.removeprefix("::ffff:")) for address in runs.last.addresses]
    assert addresses
    assert [address for address in addresses if not address.is_loopback] == []
    assert left_after(1, runs.last.seen) == []
    with closing(sqlite3.connect(runs.folder / ".mera" / "prefect" / "prefect.db")) as db:
        *earlier, (id, state) = db.execute("SELECT id, state_type FROM flow_run ORDER BY created").fetchall()
    assert (len(earlier), state) == (2, "COMPLETED")
    uri = mera_json("-C", runs.folder, "status")["mlflow_uri"]
    assert MlflowClient(uri, uri).get_model_version("desk", 1).tags["prefect_run"] == id


def test_killed_it_leaves_nothing_running(runs):
    assert left_after(70, runs.killed.seen) == []  # Two of Ray's agents try for a minute to report the death.
