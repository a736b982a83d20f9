import asyncio
import re
import shlex
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from datetime import UTC, datetime
from unittest.mock import AsyncMock

import pytest
from aiohttp import web
from mlflow import MlflowClient

from benchmarks.running import free_port
from mera.core.errors import BrokenStateError, InputError
from mera.gateway.metrics import Metrics
from mera.gateway.students import Students
from mera.release import controller as releasing
from mera.release.controller import Releases
from mera.release.heartbeats import Heartbeat
from mera.release.live import ConflictError, LiveRecord
from mera.release.registry import Registry
from mera.release.versions import open_registry, open_version
from mera.tiers.experiences.store import Shared
from mera.workload.settings import ReleaseSettings
from tests.helpers import ROOT, mera, mera_json, mined, order_log, write_log

pytestmark = pytest.mark.slow


def live(workload):
    """Champion, canary and previous, on which the record and MLflow must agree."""
    assert LiveRecord(workload.store).read().aliases == open_registry(workload).aliases()
    return tuple(LiveRecord(workload.store).read().aliases.values())


def stages(workload):
    client = MlflowClient(workload.mlflow_uri, workload.mlflow_uri)
    return [client.get_model_version("workload", str(n)).tags["stage"] for n in range(1, 5)]


def with_settings(workload, **release):
    return Releases(
        replace(workload, settings=workload.settings.model_copy(update={"release": ReleaseSettings(**release)}))
    )


def test_a_verdict_won_against_an_older_champion_is_replayed_first(workload):
    releases = Releases(workload)
    releases.promote("1")
    for release in (releases.promote, releases.start_canary):
        with pytest.raises(InputError, match=r"Replayed beside it, it costs 0\.\d+ of the teacher against 0\.\d+"):
            release("3")
    assert releases.promote("2").live.event.evidence["replayed_against"] == 1
    assert (live(workload), stages(workload)) == ((2, None, 1), ["previous", "champion", "candidate", "not_admitted"])


def test_that_replay_counts_no_saving_on_calls_that_the_gateway_would_keep_back(workload, monkeypatch):
    Releases(workload).promote("1")
    monkeypatch.setenv("MERA_GATEWAY__STUDENT_MODELS", '["another"]')
    with pytest.raises(InputError, match=r"it costs 1\.000 of the teacher against 1\.000"):
        Releases(type(workload).open(workload.root)).promote("2")


def test_only_the_previous_champion_stands_in_for_one_that_cannot_be_loaded(workload, monkeypatch):
    async def load(self, released):
        if released.version != 1:
            raise BrokenStateError("Corrupted.")
        return AsyncMock(released=released)

    monkeypatch.setattr(Students, "_load", load)
    students, serving = Students(workload, Metrics.unshared()), []
    for version in "123":
        Releases(workload).promote(version, "A drill", force=True)
        asyncio.run(students.load_what_is_live())
        serving.append(students.champion and students.champion.released.version)
    assert serving == [1, 1, None]


def test_rollback_takes_the_canary_then_the_champion_then_the_previous_one(workload):
    releases = with_settings(workload, cooldown_minutes=0)
    releases.promote("1")
    releases.promote("2")
    releases.start_canary("3", "A drill", force=True)
    assert stages(workload)[2] == "shadow"
    seen = []
    for _ in range(4):
        seen.append((releases.rollback("Wrong refunds").changed, live(workload)))
    assert seen == [(True, (2, None, 1)), (True, (1, None, None)), (True, (None,) * 3), (False, (None,) * 3)]
    assert stages(workload)[:3] == ["rolled_back"] * 3


def test_two_people_reacting_to_one_alert_roll_back_once(workload):
    for version in "12":
        Releases(workload).promote(version)
    with ThreadPoolExecutor(2) as pool:
        outcomes = list(pool.map(lambda reason: Releases(workload).rollback(reason), ["Paged", "Paged too"]))
    second = next(outcome for outcome in outcomes if not outcome.changed)
    assert re.search(r"already rolled back.*add --version 1", second.text)
    assert (Releases(workload).rollback("Late", version=2).changed, live(workload)) == (False, (1, None, None))
    assert Releases(workload).rollback("That one too", version=1).changed


def test_a_rolled_back_version_never_returns_by_itself(workload):
    releases = with_settings(workload, mode="automatic")
    releases.promote("1")
    releases.rollback("Wrong refunds")
    assert "was rolled back" in releases.offer(1)
    with pytest.raises(InputError, match="was rolled back"):
        releases.promote("1")
    open_registry(workload).set_alias("champion", 1)
    releases.sync()
    assert (live(workload), LiveRecord(workload.store).history()[-1].action) == ((None,) * 3, "refuse")
    releases.promote("1", "It was the tool that was broken", force=True)
    assert live(workload) == (1, None, None)


def test_automatic_mode_starts_a_canary_but_not_after_the_kill_switch(workload):
    releases = with_settings(workload, mode="automatic")
    assert ("manual" in Releases(workload).offer(1), "not admitted" in releases.offer(4)) == (True, True)
    releases.promote("1")
    releases.offer(2)
    assert live(workload) == (1, 2, None)
    releases.rollback("Stop everything", to_teacher=True)
    assert ("kill switch" in releases.offer(3), live(workload)) == (True, (None,) * 3)


def test_moving_an_alias_is_a_request_that_only_an_admitted_version_wins(workload):
    releases, registry, seen = Releases(workload), open_registry(workload), []
    for alias, number in [
        ("champion", 1),
        ("champion", 4),
        ("canary", 4),
        ("champion", 3),
        ("canary", 2),
        ("canary", None),
    ]:
        registry.set_alias(alias, number)
        releases.sync()
        seen.append(live(workload)[:2])
    assert seen == [(1, None)] * 4 + [(1, 2), (1, None)]
    assert [event.action for event in LiveRecord(workload.store).history()] == [
        "promote",
        *["refuse"] * 3,
        "canary",
        "withdraw",
    ]


def test_a_rollback_wins_over_an_alias_and_over_a_promotion_under_way(workload, monkeypatch):
    releases = with_settings(workload, cooldown_minutes=0)
    releases.promote("1")
    open_registry(workload).set_alias("champion", 2)
    releases.rollback("Wrong refunds")
    assert live(workload) == (None,) * 3
    releases.promote("3")
    monkeypatch.setattr(releasing, "require_fit", lambda *_, **__: releases.rollback("Meanwhile") and {})
    with pytest.raises(ConflictError, match="Rolled back version 3"):
        releases.promote("2")
    assert live(workload) == (None,) * 3


def test_the_kill_switch_wins_over_a_second_alias_that_was_waiting(workload, monkeypatch):
    releases, require_fit = Releases(workload), releasing.require_fit
    releases.promote("1")
    open_registry(workload).set_alias("champion", 2)
    open_registry(workload).set_alias("canary", 3)

    def overtaken(*arguments, **options):
        monkeypatch.setattr(releasing, "require_fit", require_fit)
        LiveRecord(workload.store).update(
            lambda now: releasing.changes.rollback(now, to_teacher=True), "on call", "Stop"
        )
        return {}

    monkeypatch.setattr(releasing, "require_fit", overtaken)
    releases.sync()
    assert (live(workload), LiveRecord(workload.store).read().halted) == ((None,) * 3, True)


def test_an_empty_registry_takes_nothing_out_of_service(workload, monkeypatch):
    Releases(workload).promote("1")
    monkeypatch.setenv("MERA_WORKLOAD__NAME", "renamed")
    Releases(type(workload).open(workload.root)).sync()
    assert live(workload) == (1, None, None)


def test_the_previous_version_can_be_barred_even_if_the_history_cannot_be_written(workload):
    for version in "12":
        Releases(workload).promote(version)
    (workload.local / "history.jsonl").unlink()
    (workload.local / "history.jsonl").mkdir()
    assert Releases(workload).rollback("It stands in, and is wrong", version=1).changed
    assert live(workload) == (2, None, None)


def test_a_crash_between_two_alias_writes_is_repaired_and_is_no_request(workload, monkeypatch):
    Releases(workload).promote("1")
    set_alias = Registry.set_alias

    def crashes(registry, alias, number):
        if alias == "champion":
            raise SystemExit
        set_alias(registry, alias, number)

    with monkeypatch.context() as patch:
        patch.setattr(Registry, "set_alias", crashes)
        with pytest.raises(SystemExit):
            Releases(workload).promote("2")
    assert open_registry(workload).aliases() == {"champion": 1, "canary": None, "previous": 1}
    Releases(workload).sync()
    assert (live(workload), len(LiveRecord(workload.store).history())) == ((2, None, 1), 2)


def test_promotions_side_by_side_take_turns(workload):
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(lambda version: Releases(workload).promote(version, "A race", force=True), "123"))
    order = [event.version for event in LiveRecord(workload.store).history()]
    assert (sorted(order), live(workload)) == ([1, 2, 3], (order[2], None, order[1]))


def test_the_webhook_gets_each_change_in_order_even_after_an_outage(workload, teacher):
    releases = with_settings(workload, webhook_url=f"{teacher.url}/secret-path")
    teacher.script = lambda _: web.Response(status=503)
    (warning,) = releases.promote("1").warnings
    assert ("webhook" in warning, "secret-path" in warning) == (True, False)
    bodies = []
    teacher.script = lambda body: bodies.append(body) or {}
    releases.rollback("<!channel> look")
    releases.notify()
    assert [(body["action"], body["version"]) for body in bodies] == [("promote", 1), ("rollback", 1)]
    assert ("<" in bodies[1]["text"], bodies[1]["reason"]) == (False, "<!channel> look")


def test_the_history_is_whole_after_a_crash_in_mid_line(workload):
    Releases(workload).promote("1", "First")
    log = workload.local / "history.jsonl"
    log.write_bytes(log.read_bytes()[:-20])
    assert [event.reason for event in LiveRecord(workload.store).history()] == ["First"]
    Releases(workload).rollback("Second")
    assert [event.reason for event in LiveRecord(workload.store).history()] == ["First", "Second"]


def test_rollback_needs_neither_mlflow_nor_sound_settings(workload, monkeypatch):
    for version in "12":
        Releases(workload).promote(version)
    with monkeypatch.context() as patch:
        patch.setenv("MERA_SERVICES__MLFLOW_URI", f"http://127.0.0.1:{free_port()}")
        done = mera_json("-C", workload.root, "rollback", "--reason", "MLflow is down")
        assert (done["champion"], "MLflow can't be reached" in done["warnings"][0]) == (1, True)
        patch.setenv("MERA_GATE__TYPO", "1")
        assert mera_json("-C", workload.root, "rollback", "--to-teacher", "--reason", "Still wrong")["champion"] is None
    Releases(workload).sync()
    assert live(workload) == (None,) * 3


def test_a_rollback_is_said_before_mlflow_is_told(workload, monkeypatch):
    def unreachable(self):
        print("MLflow's turn")
        return ("MLflow is down.",)

    Releases(workload).promote("1")
    monkeypatch.setattr(Releases, "catch_up", unreachable)
    said = mera("-C", workload.root, "rollback", "--reason", "It did harm").stdout.splitlines()
    assert said[:3] == ["Rolled back version 1. The teacher answers everything.", "MLflow's turn", "MLflow is down."]
    assert said[3:] == [f"Next: mera -C {workload.root} status"]


def test_status_history_and_replay_end_with_a_next_step(workload, tmp_path):
    def last_line(*arguments):
        return mera(*arguments, cwd=workload.root).stdout.splitlines()[-1]

    MlflowClient(workload.mlflow_uri, workload.mlflow_uri).delete_model_version("workload", "4")
    assert mera_json("status", cwd=workload.root)["alarms"][0]["kind"] == "decision"
    assert last_line("status") == "Next: mera report 3"
    assert last_line("history") == "Next: mera status"
    assert last_line("replay", 2, write_log(tmp_path / "new.jsonl", order_log(3))).endswith(": mera report 2")


def test_a_release_suggests_a_gateway_only_while_none_is_running(workload):
    assert mera("canary", "start", 1, cwd=workload.root).stdout.endswith("Next: mera serve\n")
    Heartbeat(host="a", url="http://gateway", written=datetime.now(UTC)).save(workload.store.root / "gateways/a.json")
    assert mera("promote", 1, cwd=workload.root).stdout.endswith("Next: mera status\n")


def test_status_gives_each_warning_once(workload, monkeypatch):
    monkeypatch.setattr(Releases, "catch_up", lambda self: ("The webhook is down.",))
    Releases(workload).rollback("A drill", to_teacher=True)
    said, warnings = mera("-C", workload.root, "status").stdout, mera_json("-C", workload.root, "status")["warnings"]
    assert "The webhook is down." in warnings
    assert [(said.count(text), warnings.count(text)) for text in warnings] == [(1, 1)] * len(warnings)


def test_the_runbooks_commands_do_what_it_says(workload):
    for version in "12":
        Releases(workload).promote(version)
    found = mined(workload.dataset(workload.snapshot())).experiences
    Shared.of(found).save(workload.imported.path)
    wrong = next(experience.id for some in found.values() for experience in some)
    page = (ROOT / "docs/how-to/roll-back.md").read_text().replace("disable ID", f"disable {wrong}")
    commands = [shlex.split(line) for line in re.findall(r"^mera (.+)$", page, re.MULTILINE)]
    champions = []
    for arguments in commands:
        done = mera(*arguments, cwd=workload.root)
        assert done.returncode == 0, (arguments, done.stderr)
        champions.append(LiveRecord(workload.store).read().aliases["champion"])
    assert (champions, workload.disabled.read()) == ([1, *[None] * 9, 1], {wrong})
    assert LiveRecord(workload.store).read().aliases["canary"] is None


def test_a_version_is_registered_though_its_experiment_was_deleted(workload):
    client, (_, _, report) = MlflowClient(workload.mlflow_uri), open_version(workload, "1")
    client.delete_experiment(client.get_experiment_by_name("workload").experiment_id)
    assert open_registry(workload).register(workload.states / report.content_hash, [], report, "again", {}) == 5
