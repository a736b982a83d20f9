"""The stack as plain processes, from an installed wheel. No two of its services share a folder that they write to."""

import json
from contextlib import suppress

import psutil
import pytest

from infra.stack import PROGRAMS, search_path
from tests.e2e.stack.rig import right_team, running, until
from tests.helpers import program
from tests.installing import build_wheel, install

pytestmark = pytest.mark.slow
FLOWS = "prefect-worker"


@pytest.fixture(scope="module")
def rig(tiny, loop, tmp_path_factory):
    from tests.integration.gateway.rig import ScriptedTeacher

    for name, package in PROGRAMS.items():
        program(name, package, search_path())
    folder, teacher = tmp_path_factory.mktemp("installed"), ScriptedTeacher()
    path, teacher.script = search_path(install(build_wheel(folder), folder / "venv", "stack")), right_team
    with pytest.MonkeyPatch.context() as patch, loop.serving(teacher) as port:
        patch.delenv("PYTHONPATH", raising=False)
        url = f"http://127.0.0.1:{port}/v1"
        # The worker only says that it has a GPU. torch finds none, and uses the CPU.
        with running(tiny("llama"), url, path, ("main", "other"), STACK_WORKER_GPUS="1") as rig:
            yield rig
            started = processes(rig)
    assert [p for p in psutil.wait_procs(started, timeout=70)[1] if p.status() != "zombie"] == []


def processes(rig):
    tops = [psutil.Process(process.pid) for process in rig.stack.processes.values() if process.poll() is None]
    return [one for top in tops for one in (top, *top.children(recursive=True))]


def test_a_cycle_a_promotion_a_served_request_and_a_rollback(rig):
    ended = rig.run_deployment("mera-scheduled-cycle/main")
    assert "Version 1: admitted" in ended["message"]
    assert rig.served_by() == "teacher"
    rig.mlflow.post("/registered-models/alias", json={"name": "main", "alias": "champion", "version": "1"})
    until(lambda: rig.served_by() == "student")

    (report,) = rig.s3.list_objects_v2(Bucket="mera", Prefix="workloads/main/reports/")["Contents"]
    assert json.load(rig.s3.get_object(Bucket="mera", Key=report["Key"])["Body"])["training"]["worker"] == "ray-worker"
    assert not list(rig.folder.rglob(".mera"))
    until(lambda: rig.mera("dashboard", "sql", "FROM slices WHERE served_by = 'student'"))
    assert rig.mera("dashboard", "-C", "../other", "sql", "FROM slices") == []
    for flow in ("cycle", "judge", "rollback"):
        assert rig.prefect.get(f"/deployments/name/mera-{flow}/other").status_code == 200

    with rig.stack.down("s3"):
        until(lambda: "not polling" in rig.gateway.get("/healthz").json()["problems"])
        assert rig.served_by() == "student"
    until(lambda: rig.gateway.get("/healthz").json()["status"] == "ok")

    rig.mera("dashboard", "rollback", "--reason", "A drill")
    until(lambda: rig.served_by() == "teacher", 5)


def test_the_doctor_finds_it_well_and_says_what_is_not(rig):
    def statuses(found):
        return {check["name"]: check["status"] for check in found["checks"] if check["status"] != "skipped"}

    names = ["disk", "store", "lake", "live versions", "MLflow", "Prefect", "Ray", "student", "teacher", "gateway"]
    assert statuses(rig.mera(FLOWS, "doctor", MERA_SERVICES__NEEDS_GPU="true")) == dict.fromkeys(names, "ok")
    wrong = {"AWS_SECRET_ACCESS_KEY": "x", "PREFECT_API_AUTH_STRING": "x:y", "MERA_SERVICES__RAY_ADDRESS": ""}
    ill = rig.run(FLOWS, "mera", "--json", "doctor", **wrong)
    failed = {name for name, status in statuses(json.loads(ill.stdout)).items() if status == "failed"}
    assert (ill.returncode, failed) == (1, {"store", "lake", "live versions", "Prefect"})


def test_the_documented_dump_restores_mlflow(rig, tmp_path):
    rig.mlflow.post("/registered-models/create", json={"name": "kept"}).raise_for_status()
    assert rig.run("postgres", "pg_dump", "--clean", "--file", tmp_path / "mlflow.sql", "mlflow").returncode == 0
    rig.mlflow.request("DELETE", "/registered-models/delete", json={"name": "kept"}).raise_for_status()
    assert rig.run("postgres", "psql", "-1", "--file", tmp_path / "mlflow.sql", "mlflow").returncode == 0
    assert rig.mlflow.get("/registered-models/get", params={"name": "kept"}).status_code == 200


def test_it_stays_on_loopback_wants_its_secrets_and_is_watched(rig):
    addresses = set()
    for process in processes(rig):
        with suppress(psutil.Error):
            addresses |= {end.ip for c in process.net_connections("tcp") for end in (c.laddr, c.raddr) if end}
            assert "dashboard/dashboard.py" not in " ".join(process.cmdline())
    assert {address.removeprefix("::ffff:") for address in addresses} <= {"127.0.0.1", "::1"}
    assert rig.anonymous_s3.get("/mera").status_code == 403
    assert rig.gateway.get("/v1/models", headers={"Authorization": ""}).status_code == 401
    assert "login" in rig.dashboard.get("/").headers["location"]
    assert until(lambda: rig.prometheus.get("/api/v1/query", params={"query": "up == 1"}).json()["data"]["result"])
