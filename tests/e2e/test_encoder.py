"""The default tiers on traffic that the encoder takes: the cycle, MLflow, a gateway with no torch, and forgetting."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from mera.core.slices import Slice, Usage
from mera.core.verdict import PASS
from mera.cycle.encoder import _RESULT, encoder_job, encoder_of
from mera.cycle.leftovers import Leftovers
from mera.storage.store import Place
from mera.workload.folder import Workload
from tests.helpers import calls, mera, mera_json, request, write_log
from tests.installing import build_wheel, install
from tests.integration.gateway.rig import command
from tests.unit.tiers.encoder.test_fitting import data_of, sorting

pytestmark = pytest.mark.slow
SETTINGS = """
[workload]
name = "desk"
[encoder]
model = '{encoder}'
[student]
model = '{student}'
[gate]
max_quality_drop = 0.1
"""


@pytest.fixture(scope="module")
def cycled(own_tiers, tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("encoder")
    (folder / "mera.toml").write_text(SETTINGS.format(encoder=tiny("bert"), student=tiny("llama")))
    write_log(folder / "log.jsonl", [one | {"conversation_id": str(n)} for n in range(900) for one in sorting(n)])
    report = mera_json("-C", folder, "cycle", "log.jsonl")["report"]
    mera_json("-C", folder, "promote", 1)
    return SimpleNamespace(folder=folder, report=report)


def test_it_is_admitted_and_the_full_cycle_says_why_it_trained_no_decoder(cycled):
    report = cycled.report
    assert (report["verdict"], list(report["tiers"]), report["training"]) == ("admitted", ["encoder"], None)
    assert report["tiers"]["encoder"]["share"] > 0.9
    assert any("no decoder tier: the cheaper tiers leave it only" in note for note in report["notes"])
    state = json.loads((cycled.folder / ".mera/states" / report["content_hash"] / "state.json").read_text())
    assert len(state["tiers"][0]["base"]["revision"]) == 32


def test_a_gateway_with_no_torch_serves_what_replay_did_and_nothing_novel(cycled, teacher, tmp_path):
    rows = mera_json("-C", cycled.folder, "sql", "SELECT request, output FROM slices WHERE split = 'report'")
    folder = shutil.copytree(cycled.folder, tmp_path / "copy")
    scripts = install(build_wheel(tmp_path), tmp_path / "venv", "gateway")
    assert [path.name for path in tmp_path.glob("venv/lib/*/*/*") if path.name in ("torch", "mlflow")] == ["mlflow"]
    with (
        command(folder, teacher.url, program=[scripts / "mera"], MERA_GATEWAY__HOLDOUT="0", PYTHONPATH="") as gateway,
        ThreadPoolExecutor(8) as pool,
    ):
        replies = list(pool.map(gateway.send, (json.loads(row["request"]) for row in rows)))
        novel = gateway.send(request("invoice invoice 5 invoice. No, forget it.", system="Name the team.").body)
    served = [(reply, row) for reply, row in zip(replies, rows, strict=True) if reply.headers["x-mera-tier"]]
    assert len(served) == round(cycled.report["served_share"] * len(rows))
    wrong = sum(
        one.json["choices"][0]["message"]["content"] != json.loads(row["output"])["content"] for one, row in served
    )
    assert wrong == round(cycled.report["false_accept_rate"] * len(rows))
    assert novel.headers["x-mera-reason"].startswith("unlike its training")


def test_mlflow_loads_it(cycled):
    import mlflow

    mlflow.set_tracking_uri(Workload.open(cycled.folder).mlflow_uri)
    try:
        answers = mlflow.pyfunc.load_model("models:/desk@champion").predict(
            [sorting(n)[0]["request"] for n in range(9)]
        )
    finally:
        mlflow.set_tracking_uri(None)
    assert "encoder" in {answer["tier"] for answer in answers}


def test_forgetting_reaches_the_vectors_and_repair_leaves_the_cache_alone(cycled, tmp_path):
    folder = shutil.copytree(cycled.folder, tmp_path / "copy")
    assert mera("-C", folder, "repair").stdout == "Nothing is damaged.\n"
    assert mera_json("-C", folder, "backup", tmp_path / "backup")["files"]
    assert (folder / ".mera/replays/vectors.sqlite").exists()
    mera_json("-C", folder, "forget", "7")
    assert not list(folder.rglob("vectors.sqlite*"))


def test_a_workers_job_gives_what_the_cycles_own_process_does(cycled, tmp_path):
    workload = Workload.open(shutil.copytree(cycled.folder, tmp_path / "copy"))
    data, kind = data_of(tmp_path, [one for n in range(200) for one in sorting(n)]), encoder_of(workload)
    (tmp_path / "here").mkdir()
    there = Place(workload.store, workload.store.root / "cycle" / "encoder")
    metrics = encoder_job({}, lambda metrics: None, kind, data, there)
    theirs, ours = _RESULT.validate_json(metrics["result"]), kind.fit(data, tmp_path / "here")
    assert (theirs.spec, theirs.held_out) == (ours.spec, ours.held_out)
    assert {path.name for path in there.path.iterdir()} == {path.name for path in (tmp_path / "here").iterdir()}


def test_the_decoder_learns_all_that_is_left_and_a_few_of_each_signatures_other_calls():
    def call(id, signature):
        return Slice(id, id, signature, request("hello"), calls("a"), Usage(1, 1)), PASS

    train = [call(f"{signature}{n:03}", signature) for signature in "ab" for n in range(200)]
    taken = frozenset(slice.id for slice, _ in train[80:])
    kept = [slice.id for slice, _ in Leftovers(taken=taken).among(train, 5)]
    assert kept == [slice.id for slice, _ in (*train[:100], *train[200:205])]


def test_an_answer_longer_than_the_request_allows_is_left_to_the_teacher(cycled, tmp_path):
    records = [one for n in range(2000, 2020) for one in sorting(n)]
    capped = [one | {"request": one["request"] | {"max_tokens": 1}} for one in records]
    shares = [
        mera_json("-C", cycled.folder, "replay", 1, write_log(tmp_path / "log.jsonl", log))["served_share"]
        for log in (records, capped)
    ]
    assert shares[0] > shares[1] == 0
