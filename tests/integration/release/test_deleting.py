"""What someone deletes or moves in MLflow is noticed, and described as it is."""

from pathlib import Path

import pytest
from mlflow import MlflowClient

from mera.api import InProcess
from mera.core.errors import InputError
from mera.release.controller import Releases
from mera.release.live import LiveRecord
from mera.release.restrictions import RESTRICTIONS_FILE, Restrictions
from mera.release.salvage import salvage
from mera.release.versions import open_registry
from tests.helpers import mera, mera_json
from tests.integration.release.test_releasing import live

pytestmark = pytest.mark.slow


@pytest.fixture
def client(workload):
    """Version 2 is the champion, 3 the canary and 1 the previous champion."""
    releases = Releases(workload)
    releases.promote("1")
    releases.promote("2", "A test", force=True)
    releases.start_canary("3", "A test", force=True)
    return MlflowClient(workload.mlflow_uri, workload.mlflow_uri)


def alarms(workload):
    return " ".join(alarm["text"] for alarm in mera_json("-C", workload.root, "status")["alarms"])


def last(workload):
    event = LiveRecord(workload.store).history()[-1]
    return f"{event.text} {event.reason}"


def test_a_deleted_version_leaves_service_and_is_called_deleted(workload, client):
    releases = Releases(workload)
    for number, role, left in (
        (3, "canary", (2, None, 1)),
        (2, "champion", (None, None, 1)),
        (1, "previous champion", (None, None, None)),
    ):
        client.delete_model_version("workload", str(number))
        releases.sync()  # As a gateway does.
        assert live(workload) == left
        assert last(workload) == f"Version {number} is no longer the {role}. It was deleted in MLflow."
    assert "Version 2 is no longer the champion. It was deleted in MLflow." in alarms(workload)
    with pytest.raises(InputError, match="no version '9'"):
        releases.promote("9")
    client.delete_model_version("workload", "4")
    for act in (releases.promote, releases.start_canary, releases.version):
        with pytest.raises(InputError, match="Version 4 was deleted in MLflow"):
            act("4")
    with pytest.raises(InputError, match="Every version was deleted"):
        releases.version(None)


def test_a_rollback_to_a_deleted_version_says_that_the_teacher_answers(workload, client):
    for number in "31":
        client.delete_model_version("workload", number)
    outcome = Releases(workload).rollback("A drill", version=2)
    assert "Version 1 is no longer the champion. It was deleted in MLflow." in outcome.warnings
    assert (live(workload), outcome.live.champion) == ((None, None, None), None)


def test_the_previous_alias_is_put_back_and_a_report_goes_by_what_is_live(workload, client):
    for number, what in ((4, "moved to version 4"), (None, "removed")):
        open_registry(workload).set_alias("previous", number)
        assert f"The alias `previous` was {what}, and has been put back." in alarms(workload)
        assert live(workload) == (2, 3, 1)
    open_registry(workload).set_alias("champion", 4)
    assert mera_json("-C", workload.root, "report", "champion")["verdict"] == "admitted"


def test_a_deleted_model_stops_neither_serving_nor_a_rollback_and_a_new_one_takes_over(workload, client):
    releases = Releases(workload)
    client.delete_registered_model("workload")
    assert "was deleted or renamed" in alarms(workload)
    assert "Rolled back version 3" in mera("-C", workload.root, "rollback", "--reason", "A drill").stdout
    assert LiveRecord(workload.store).read().aliases["champion"] == 2
    report = workload.report("r3")
    open_registry(workload).register(workload.state_folder(report.content_hash), [], report, "r3", {})
    releases.promote("1", "A test", force=True)
    assert live(workload) == (1, None, None)
    assert "was deleted or renamed" not in alarms(workload)


def test_an_older_backup_of_mlflow_withdraws_nothing_and_promotes_nothing(workload, client):
    run_id = client.get_model_version("workload", "2").run_id
    client.delete_model_version("workload", "2")
    client.delete_tag(run_id, "content_hash")  # As if it had never been made.
    client.set_registered_model_alias("workload", "champion", "1")
    assert "restored from an older backup" in alarms(workload)
    assert LiveRecord(workload.store).read().aliases == {"champion": 2, "canary": 3, "previous": 1}


@pytest.mark.parametrize("number", ["1", "2"])
def test_a_deletion_is_replayed_from_the_history(workload, client, number):
    record = LiveRecord(workload.store)
    before = (replica := workload.store.replica(record.path)).read_bytes()
    client.delete_model_version("workload", number)
    Releases(workload).sync()
    replica.write_bytes(before)
    rebuilt, is_sure = salvage(record, {})
    assert (rebuilt.aliases, is_sure) == (record.read().aliases, True)


def test_a_rollback_by_a_number_in_text_reaches_the_copies_of_a_renamed_model(workload, client):
    run_id = client.get_model_version("workload", "2").run_id
    client.rename_registered_model("workload", "other")
    with pytest.raises(InputError, match="is no number"):
        InProcess(workload.root).rollback("A drill", version="champion")
    assert InProcess(workload.root).rollback("A drill", version="2").champion == 1
    assert Restrictions.load(Path(client.download_artifacts(run_id, RESTRICTIONS_FILE))).rolled_back


def test_a_new_models_version_is_not_taken_for_the_one_that_is_live(workload, client):
    client.delete_registered_model("workload")
    report = workload.report("r3")
    open_registry(workload).register(workload.state_folder(report.content_hash), [], report, "r3", {})
    assert [(one.number, one.aliases) for one in InProcess(workload.root).versions()] == [(1, ())]
    with pytest.raises(InputError, match="is another one"):
        Releases(workload).version("previous")
