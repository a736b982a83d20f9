"""A workload with a champion, a rolled-back version, a disabled experience and a forgotten tape is damaged."""

import shutil
from pathlib import Path

import pytest
from filelock import FileLock
from mlflow import MlflowClient

from benchmarks.damage import FORGOTTEN, HARMS, drill, named, prepare
from mera.core.errors import InputError, MeraError
from mera.gateway.metrics import Metrics
from mera.gateway.students import Students
from mera.lake.forget import Selection
from mera.lake.queries import query
from mera.maintenance.backup import back_up, restore
from mera.maintenance.forgetting import forget_in
from mera.maintenance.repair import repair
from mera.release import patience
from mera.release.controller import Releases
from mera.release.live import LiveRecord
from mera.release.versions import open_registry, open_version
from mera.workload.folder import Workload
from tests.helpers import mera, mera_json
from tests.integration.dashboards.rig import in_process, words

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def sound(tmp_path_factory):
    return prepare(tmp_path_factory.mktemp("sound")).root


@pytest.fixture
def workload(sound, tmp_path):
    return Workload.open(shutil.copytree(sound, tmp_path / "copy"))


@pytest.fixture
def older(workload):
    """As a release that kept no replicas left it."""
    shutil.rmtree(workload.local / "replicas")
    return workload


def gateway_of(workload):
    students = Students(workload, Metrics.unshared())

    def champion():
        students.poll()
        return students.live.aliases["champion"]

    assert champion() == 1
    return champion


def files(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_no_kind_of_file_is_deleted_in_silence_or_left_unrepaired():
    found = drill(harms=["deleted"])
    assert (found["damaged_files"] > 25, [*filter(None, found["what_failed"].values())]) == (True, [])


def test_the_kill_switch_works_with_everything_cut_short_and_forgets_no_rollback(older):
    champion, settings = gateway_of(older), (older.root / "mera.toml").read_text()
    for path in (
        LiveRecord(older.store).path,
        older.lake.head_path,
        older.local / "history.jsonl",
        older.local / "mlflow.db",
    ):
        HARMS["cut"](path)
    (older.root / "mera.toml").write_text("[workl")
    assert mera_json("-C", older.root, "rollback", "--to-teacher", "--reason", "Stop")["champion"] is None
    live = LiveRecord(older.store).read()
    assert (champion(), live.halted, sorted(one.version for one in live.rolled_back)) == (None, True, [1, 2])

    (older.root / "mera.toml").write_text(settings)
    assert mera("-C", older.root, "repair").returncode == 1
    assert mera_json("-C", older.root, "repair", "--from", older.root / "backup")["ok"]
    for version in "12":
        with pytest.raises(InputError, match="was rolled back"):
            Releases(older).promote(version)
    assert Releases(older).promote("1", "It was sound", force=True).live.champion.version == 1
    assert [one.version for one in LiveRecord(older.store).read().rolled_back] == [2]


def test_the_kill_switch_does_not_wait_for_a_lock_that_is_never_freed(workload, monkeypatch):
    champion = gateway_of(workload)
    monkeypatch.setattr(patience, "STORE_SECONDS", 0.2)
    with FileLock(workload.local / "live.lock"):
        outcome = Releases(workload).rollback("Stop", to_teacher=True)
        assert (champion(), "did not answer" in outcome.warnings[0]) == (None, True)
    Releases(workload).settle_pending()
    assert (LiveRecord(workload.store).pending(), LiveRecord(workload.store).history()[-1].reason, champion()) == (
        {},
        "Stop",
        None,
    )


@pytest.mark.parametrize("harm", HARMS)
def test_a_damaged_record_is_not_served_and_is_rebuilt_from_the_history(older, harm):
    champion, before = gateway_of(older), LiveRecord(older.store).read()
    HARMS[harm](LiveRecord(older.store).path)
    assert champion() is None
    with pytest.raises(MeraError, match=r"live\.json .* Run `mera repair`"):
        Releases(older).promote("2")
    assert "Version 1 is the champion. Rolled back: version 2." in repair(older).repaired[0]
    after = LiveRecord(older.store).read()
    assert (champion(), after.rolled_back, after.event) == (1, before.rolled_back, before.event)


def test_a_replica_that_missed_a_rollback_does_not_undo_it(workload):
    stale = (replica := workload.store.replica(LiveRecord(workload.store).path)).read_bytes()
    Releases(workload).rollback("Wrong", version=1)
    replica.write_bytes(stale)
    LiveRecord(workload.store).path.unlink()
    repair(workload)
    assert (LiveRecord(workload.store).read().champion, len(LiveRecord(workload.store).read().rolled_back)) == (None, 2)


def test_an_ordinary_rollback_rebuilds_the_record_first(older):
    HARMS["cut"](LiveRecord(older.store).path)
    outcome = Releases(older).rollback("Wrong", version=1)
    assert (outcome.changed, outcome.live.champion, "was damaged" in outcome.warnings[0]) == (True, None, True)


def test_the_dashboard_has_the_kill_switch_when_the_record_is_cut(workload, loop):
    HARMS["cut"](LiveRecord(workload.store).path)
    with in_process(loop, workload.root) as ui:
        assert "the kill switch" in words(ui.get("/release/rollback"))
        assert "Rolled back version 1" in words(
            ui.post("/release/rollback", data={"target": "teacher", "reason": "No"})
        )
    assert LiveRecord(workload.store).read().halted


def test_with_no_replica_a_lost_ledger_or_disabled_list_comes_back_no_looser(older):
    looks, disabled = older.ledger.counts(), older.disabled.read()
    for folder in ("looks", "experiences"):
        for path in (older.local / folder).iterdir():
            path.unlink()
    for read in (older.ledger.counts, older.disabled.read):
        with pytest.raises(MeraError, match="mera repair"):
            read()
    older.imported.path.write_bytes((older.root / "backup/store/experiences/imported.json").read_bytes())
    older.disabled.path.write_text("")
    assert not repair(older).damaged
    assert (looks - older.ledger.counts(), older.disabled.read() >= disabled) == ({}, True)


def test_any_command_gives_an_older_workload_its_replicas(older):
    disabled = older.disabled.read()
    assert mera("-C", older.root, "sql", "SELECT 1").returncode == 0
    older.disabled.path.unlink()
    with pytest.raises(MeraError, match=r"disabled\.json is missing"):
        older.disabled.read()
    assert (repair(older).damaged, older.disabled.read(), bool(disabled)) == ([], disabled, True)


def test_a_lost_key_is_never_replaced_unasked(older):
    older.lake.key_path.unlink()
    with pytest.raises(MeraError, match=r"redaction\.key is missing"):
        older.ingest([str(older.root / "log.jsonl")])
    assert (len(repair(older).damaged), older.lake.key_path.exists()) == (1, False)
    assert "another stand-in" in repair(older, accept_loss=True).lost[0]


def test_a_backup_of_a_cut_file_fails_and_names_it(workload, tmp_path):
    HARMS["cut"](cut := Path(workload.lake.head().paths("calls")[0]))
    done = mera("-C", workload.root, "backup", tmp_path / "new")
    assert (done.returncode, cut.name in done.stderr, (tmp_path / "new").exists()) == (1, True, False)


def test_a_repair_takes_no_forgotten_call_from_a_backup(workload):
    (call,) = query(workload.lake.head(), "SELECT id, tape_id FROM slices ORDER BY position LIMIT 1")
    forget_in(workload, Selection((call["tape_id"],)), dry_run=False)
    HARMS["cut"](cut := max(map(Path, workload.lake.head().paths("calls")), key=lambda path: path.stat().st_size))
    left = cut.read_bytes()
    assert cut.name in repair(workload, workload.root / "backup").damaged[0]
    assert not repair(workload, workload.root / "backup", accept_loss=True).damaged
    assert left in files(workload.local / "damaged").values()
    workload.ingest([str(workload.root / "log.jsonl")])
    assert not query(workload.lake.head(), f"FROM _calls WHERE id = '{call['id']}' OR request LIKE '%{FORGOTTEN}%'")
    forget_in(workload, Selection(quarantine=True), dry_run=False)
    assert not (workload.local / "damaged").exists()


def test_a_backup_with_no_artifacts_restores_them(workload, tmp_path):
    open_registry(workload)
    shutil.rmtree(workload.local / "artifacts")
    back_up(workload, tmp_path / "backup")
    restored = Workload.open(shutil.copytree(workload.root, tmp_path / "new", ignore=shutil.ignore_patterns(".mera")))
    assert open_registry(restored).versions() == []  # An empty database, which this process now has open.
    restore(restored, tmp_path / "backup", traces_only=False)
    assert [version.number for version in open_registry(restored).versions()] == [2, 1]
    assert (named(restored), len(list(restored.local.glob("artifacts/*/artifacts/model/MLmodel")))) == ([], 2)


@pytest.mark.parametrize("name", ["a copy", "100%_sure"])
def test_a_copy_reads_and_writes_only_its_own_artifacts(sound, tmp_path, name):
    before, copy = files(sound), Workload.open(shutil.copytree(sound, tmp_path / name))
    registry, (_, state, report) = open_registry(copy), open_version(copy, "1")
    assert registry.register(copy.states / report.content_hash, [], report, "again", {}) == 3
    registry.attach(registry.version("1"), "note.txt", "Hello")
    client = MlflowClient(copy.mlflow_uri, copy.mlflow_uri)
    sources = [Path(client.get_model_version_download_uri("desk", number)) for number in "123"]
    assert all(source.is_relative_to(copy.local) and (source / "MLmodel").exists() for source in sources)
    assert (files(sound) == before, state.decoder.base.folder()) == (True, copy.root / "student")
