"""What each release stored opens whole."""

import json
import tarfile
from pathlib import Path

import pytest

from mera.core.chat import Reply
from mera.core.errors import InputError
from mera.release.controller import Releases
from mera.release.versions import open_registry
from mera.workload.folder import Workload
from tests.helpers import mera, mera_json, write_log
from tests.integration.gateway.rig import in_process
from tests.releases.make import TIERS, contents, provider
from tests.unit.ingest.producers import chat_response

pytestmark = pytest.mark.slow


def known(found, expected):
    """Less the fields that were added since."""
    if isinstance(found, dict) and isinstance(expected, dict):
        return {key: known(found[key], value) for key, value in expected.items() if key in found}
    if isinstance(found, list) and isinstance(expected, list) and len(found) == len(expected):
        return list(map(known, found, expected))
    return found


def as_format_1(found):
    """Puts back what the upgrades moved, so that every stored value can be compared."""

    def point(now):
        decoder = now["thresholds"].get("decoder")
        return (decoder or {"min_router_score": 0, "min_confidence": None}) | {"student": bool(decoder)}

    for state in found["states"]:
        decoder = state["tiers"][-1]
        state |= decoder | decoder["options"] | {"adapter_files": decoder["files"], "format_version": 1}
        state["solo"] = state["skillbook"]["library"] = None  # Each now has versions of its own.
        state["point"] = state["point"] and point(state["point"])
    for report in found["reports"]:
        report["format_version"], decision = 1, report["gate"]["decision"]
        for test in filter(None, [*decision["tests"], decision["chosen"]]):
            test["point"] = point(test["point"])
    return found


@pytest.fixture(params=sorted(path.name.removesuffix(".tar.xz") for path in Path(__file__).parent.glob("*.tar.xz")))
def release(request):
    return request.param


@pytest.fixture
def tiers(release):
    return {"decoder"} if release == "0.1.0" else set(TIERS)


@pytest.fixture
def workload(release, tmp_path, monkeypatch):
    for name in ("MERA_EXPERIENCES__ENABLED", "MERA_ROUTING__EMBEDDING_MODEL"):
        monkeypatch.delenv(name)
    with tarfile.open(Path(__file__).with_name(f"{release}.tar.xz")) as file:
        file.extractall(tmp_path, filter="data")
    return Workload.open(tmp_path)


def test_it_reads_the_same_and_keeps_its_names(release, tiers, workload):
    stored = {
        path: path.read_bytes() for kind in ("states", "reports") for path in (workload.local / kind).rglob("*.json")
    }
    expected = json.loads((workload.root / "expected.json").read_text())
    assert all(expected["tables"].values())
    found = contents(workload)
    assert known(as_format_1(found) if release == "0.1.0" else found, expected) == expected
    assert stored == {path: path.read_bytes() for path in stored}
    report = mera_json("-C", workload.root, "report", "champion")
    shares = {name: tier["share"] for name, tier in report["tiers"].items() if tier["share"]}
    assert (shares.keys(), sum(shares.values())) == (tiers, pytest.approx(report["served_share"]))
    assert report["student_share"] == pytest.approx(report["served_share"] - shares.get("experiences", 0))
    rows = mera_json("-C", workload.root, "sql", "SELECT DISTINCT tier FROM slices WHERE served_by <> 'teacher'")
    assert {row["tier"] for row in rows} == tiers
    assert len(mera_json("-C", workload.root, "labels", "list")) == (0 if release == "0.1.0" else 10)


def test_each_tier_serves_the_same_answers_and_it_takes_a_new_cycle_and_rolls_back(
    tiers, workload, loop, teacher, monkeypatch
):
    rows = json.loads((workload.root / "expected.json").read_text())["tables"]["slices"]
    served = {row.get("tier", "decoder"): row for row in rows if row["served_by"] not in (None, "teacher")}
    assert served.keys() == tiers
    body = json.loads(served["decoder"]["request"])
    withdrawn = body | {"messages": [*body["messages"][:-1], {"role": "user", "content": "5 cancel. No, don't."}]}
    teacher.script = provider
    sections = workload.settings.model_dump(include={"hosted", "prices"}) | {"gateway": {"holdout": 0}}
    with in_process(loop, workload.root, teacher.url, **sections) as gateway:
        loop.run(gateway.services.students.load_what_is_live())
        answers = {tier: gateway.send(json.loads(row["request"])) for tier, row in served.items()}
        teacher.script = lambda body: chat_response(4)
        declined = list(map(gateway.send, (body | {"model": "another"}, withdrawn)))
    for tier, answer in answers.items():
        assert (answer.by, answer.headers["x-mera-tier"]) == (served[tier]["served_by"], tier)
        then, now = json.loads(served[tier]["output"]), answer.json["choices"][0]["message"]
        assert Reply.from_message(now) == Reply.from_message(then)
    reasons = [one.headers["x-mera-reason"].partition(":")[0] for one in declined]
    assert reasons == ["uses another model", "unlike its training"]

    assert workload.ingest([str(workload.root / "log.jsonl")]).slices == 0
    champion = open_registry(workload).aliases()["champion"]
    monkeypatch.setenv("MERA_EXPERIENCES__ENABLED", "true")
    monkeypatch.setenv("MERA_TEACHER__BASE_URL", teacher.url)
    teacher.script = provider
    report = mera_json("-C", workload.root, "cycle", "--quick")["report"]
    assert (report["parent"], report["gate"]["decision"]["baseline_cost_ratio"] < 1) == (champion, True)

    assert Releases(workload).rollback("Again").live.champion is None
    assert open_registry(workload).aliases()["champion"] is None


def test_a_state_of_a_later_format_asks_for_an_upgrade_and_is_not_taken_for_damage(workload):
    state = workload.states / open_registry(workload).version("champion").content_hash / "state.json"
    state.write_text(json.dumps({"format_version": 99}))
    for command in (["skills", "show", "champion"], ["repair"]):
        done = mera("-C", workload.root, *command)
        assert (done.returncode, "Upgrade mera-ops" in " ".join(done.stderr.split())) == (1, True)
    assert json.loads(state.read_text()) == {"format_version": 99}


@pytest.mark.parametrize("release", ["0.2.0"])
def test_the_deployed_flow_imports_labels_and_judges_it_again(workload, teacher, monkeypatch):
    from mera.flows.labels import judge

    monkeypatch.setenv("MERA_TEACHER__BASE_URL", teacher.url)
    teacher.script = provider
    write_log(workload.root / "unknown.jsonl", [{"call_id": "none", "answer": "billing"}])
    with pytest.raises(InputError, match="No label was imported"):
        judge.fn(workload.root, 1, ["unknown.jsonl"])
    write_log(workload.root / "more.jsonl", [{"call_id": "encoder-3", "answer": "billing"}])
    assert judge.fn(workload.root, 1, ["more.jsonl"]).message.startswith("Version 3: admitted.")
    assert len(mera_json("-C", workload.root, "labels", "list")) == 11
