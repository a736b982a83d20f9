"""A model that is loaded from MLflow heeds what its workload has ruled out since it was judged."""

import json
import shutil
from dataclasses import replace
from importlib import metadata

import mlflow
import mlflow.data
import pandas
import pytest

from mera.core.curves import thinned
from mera.dashboards.candidate import run_pages
from mera.gate.cycles import CycleFacts
from mera.release import pyfunc
from mera.release.packaging import requirements_of
from mera.release.versions import open_registry, open_version
from mera.report.analysis import analyse
from mera.report.break_even import Upkeep, break_even
from mera.report.schema import SplitFacts
from mera.runtime.state import save_state
from mera.tiers.protocol import EXPERIENCES, TierSpec
from tests.helpers import TOOLS, Traces, experienced, files_of, mera_json, point, request, scoped
from tests.unit.report.test_analysis import PRICES, replayed

pytestmark = pytest.mark.slow
BODY = request("Where is A222?", tools=TOOLS).body
RULE = '[[safety.rules]]\nname = "no look-ups"\ntool = "find_order"\nmust = "false"\n'


@pytest.fixture
def load(workload, monkeypatch):
    monkeypatch.setattr(pyfunc, "_POLL_SECONDS", 0)
    monkeypatch.setattr(pyfunc, "wait", lambda futures, _: futures[0].result())
    mlflow.set_tracking_uri(workload.mlflow_uri)
    yield lambda version, **options: mlflow.pyfunc.load_model(f"models:/workload/{version}", **options)
    mlflow.set_tracking_uri(None)


def run(workload, *arguments):
    return mera_json("-C", workload.root, *arguments)


def outcome(model, body=BODY):
    (result,) = model.predict([body])
    return result["reason"] or result["served_by"]


def test_a_disabled_experience_stops_in_a_loaded_model_and_in_a_downloaded_one(workload, load, tmp_path):
    _, state, report = open_version(workload, "2")
    state = scoped(experienced(state.at(point()), data := Traces(workload.local).dataset()), data)
    state = state.model_copy(update={"tiers": (TierSpec(name=EXPERIENCES, limits_novelty=False), state.decoder)})
    (experience,) = (e for skill in state.skillbook.skills.values() for e in skill.experiences)
    (tmp_path / "copy").mkdir()
    folder = save_state(files_of(state), workload.states)
    version = open_registry(workload).register(
        folder, [], report.model_copy(update={"content_hash": folder.name}), "r9", {}
    )
    shutil.copy(workload.report_path("r1"), workload.report_path("r9"))
    run(workload, "status")
    models = [load(version), load(version, dst_path=str(tmp_path / "copy"))]
    assert [*map(outcome, models)] == ["skill", "skill"]
    run(workload, "skills", "disable", experience.id)
    assert {*map(outcome, [*models, load(version)])} == {"experience disabled"}
    run(workload, "skills", "enable", experience.id)
    assert [*map(outcome, models)] == ["skill", "skill"]


def test_a_newer_rule_and_a_rollback_reach_it(workload, load):
    run(workload, "promote", "2")
    model = load(2)
    assert (outcome(model), outcome(model, BODY | {"model": "unseen"})) == ("student", "uses another model")
    with (workload.root / "mera.toml").open("a") as file:
        file.write(RULE)
    run(workload, "status")
    assert outcome(model) == 'check failed: safety rule "no look-ups" is broken'
    run(workload, "rollback", "--reason", "A drill")
    assert outcome(model) == "rolled back"


def test_restrictions_that_are_damaged_mean_the_teacher(workload, load):
    run(workload, "promote", "2")
    model = load(2)
    for path in workload.local.rglob("restrictions.json"):
        path.write_text("{")
    assert outcome(model) == "restrictions can't be read"


def test_an_export_leaves_out_what_breaks_a_rule(workload, tmp_path):
    with (workload.root / "mera.toml").open("a") as file:
        file.write(RULE.replace('"false"', "'args.order_id != \"A7\"'"))
    result = run(workload, "export", str(tmp_path / "out.jsonl"), "--split", "all")
    assert (result["examples"], result["left_out"]) == (899, {"flagged by a safety rule": 1})


def test_a_version_with_no_scope_of_its_own_gets_one_before_it_is_released(workload, load):
    run(workload, "status")
    model = load(2)
    assert (outcome(model), outcome(model, BODY | {"model": "unseen"})) == ("student", "uses another model")


def test_the_signature_passes_every_field_on_to_the_state(workload, load, monkeypatch):
    run(workload, "status")
    model, seen, request_of = load(2), [], pyfunc.request_of
    monkeypatch.setattr(pyfunc, "request_of", lambda body: seen.append(body) or request_of(body))
    bodies = [BODY, BODY | {"response_format": {"type": "json_object"}, "n": 2, "a_new_field": [1, "a"]}]
    for given in (bodies, pandas.DataFrame(bodies), [{"request": body} for body in bodies]):
        seen.clear()
        assert [result["served_by"] for result in model.predict(given)] == ["student", "teacher"]
        assert seen == bodies
    assert model.metadata.get_input_schema().required_input_names() == ["messages"]
    (result,) = model.predict(model.input_example)
    assert [*result] == model.metadata.get_output_schema().input_names()


def test_the_chart_of_quality_against_cost_names_the_policies_that_it_numbers(workload):
    outcomes, report = {slice.id: outcome for slice, outcome in replayed(range(20))}, open_version(workload, "2")[2]
    own = [*outcomes.values()]
    analysis = analyse(outcomes, (), {"exact_cache": own}, {}, PRICES, break_even(own, PRICES, 0, 0, Upkeep()))
    report.model_copy(update={"analysis": analysis, "signatures": {}}).save(workload.report_path("r9"))
    registry = open_registry(workload)
    pages = run_pages(workload, registry, replace(registry.version("2"), report_id="r9"))
    assert '<span class="index">1</span>Exact cache' in pages["charts/quality-against-cost.html"]


def test_a_version_gives_its_verdict_requirements_curves_and_splits(workload):
    _, state, report = open_version(workload, "2")
    curve, split = (
        thinned([(n, 1 / n) for n in range(1, 301)]),
        SplitFacts(digest="d", calls=7, conversations=3, snapshot="s"),
    )
    training = report.training.model_copy(update={"curve": ((1, 2.0), (2, 1.0))})
    cycle = CycleFacts(cycle=1, after="sft", accuracy=1, cost=0, forgotten=None, training=training, chosen=True)
    report = report.model_copy(
        update={"curves": {"encoder.tagger_loss": curve}, "splits": {"train": split}, "cycles": (cycle,)}
    )
    report.save(workload.report_path("r9"))
    (registry := open_registry(workload)).register(workload.state_folder(report.content_hash), [], report, "r9", {})
    client = mlflow.MlflowClient(workload.mlflow_uri, workload.mlflow_uri)
    version = client.get_model_version("workload", "5")
    assert version.description.startswith(f"Verdict: admitted. {report.reason}")
    steps = [
        sorted(m.step for m in client.get_metric_history(version.run_id, key))
        for key in ("encoder.tagger_loss", "decoder.train_loss")
    ]
    assert (len(steps[0]), steps[0][-1], steps[1]) == (100, 300, [1, 2])
    (logged,) = client.get_run(version.run_id).inputs.dataset_inputs
    assert (logged.dataset.name, logged.dataset.digest, json.loads(logged.dataset.profile)["num_rows"]) == (
        "train",
        "d",
        7,
    )
    assert mlflow.data.get_source(logged).uri == str(workload.lake.root)
    with registry.artifacts_of(registry.latest()) as folder:
        assert f"peft=={metadata.version('peft')}" in (folder / "model/requirements.txt").read_text().splitlines()
        assert not [*folder.rglob("*.pkl")]
    assert not [one for one in requirements_of(state.at(None)) if one.startswith(("torch", "ray")) or "==" not in one]
    pages = run_pages(workload, registry, registry.latest())
    assert "Saving against margin. The table" in pages["charts/saving-against-margin.html"]
