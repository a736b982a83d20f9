import os
import time
from pathlib import Path

import pytest

from benchmarks.running import free_port
from mera.gateway.supervisor import copy_what_is_live
from mera.lake.forget import Selection, forget
from mera.lake.queries import query
from mera.maintenance.backup import back_up, restore
from mera.maintenance.repair import repair
from mera.release import changes
from mera.release.controller import Releases
from mera.release.live import Change, LiveRecord, Released
from mera.storage import leases
from mera.storage.s3 import Objects
from mera.storage.store import BusyError, DamagedError, Store, StoreError
from mera.tiers.experiences.store import Disabled
from mera.workload.folder import Workload
from tests.helpers import Traces, mera, order_log
from tests.unit.lake.test_forget import PRIVATE
from tests.unit.privacy.test_redaction import everything_stored

pytestmark = pytest.mark.slow


def place(store, path):
    bucket, key = store.address(path).split("/", 3)[2:]
    return {"Bucket": bucket, "Key": key}


def traces_on(workload):
    return Traces(workload.root, workload.store)


def count(snapshot):
    return query(snapshot, "SELECT count(*) AS n FROM slices")[0]["n"]


def test_a_large_file_goes_in_parts_and_a_damaged_one_is_refused(machine, s3):
    a, b, data = machine("a").store, machine("b").store, os.urandom(9 * 2**20)
    (a.root / "big").write_bytes(data)
    a.publish(a.root / "big")
    head = s3.head_object(**place(a, a.root / "big"))
    assert (head["ETag"][-3:], b.fetch(b.root / "big").read_bytes()) == ('-2"', data)
    s3.put_object(**place(a, a.root / "bad"), Body=data[:9], Metadata=head["Metadata"])
    for reading in (b.fetch, b.read):
        with pytest.raises(DamagedError, match="checksum"):
            reading(b.root / "bad")
    assert not (b.root / "bad").exists()


def test_a_listing_goes_past_one_page_and_not_past_its_folder(machine, s3):
    store = machine("a").store
    for name in [*(f"looks/{n}" for n in range(1003)), "looks-old/1", "looks/../../outside"]:
        s3.put_object(**place(store, store.root / name))
    assert len(store.listing(store.root / "looks")) == 1003


def test_a_write_whose_reply_was_lost_counts_once(machine, monkeypatch):
    store, put = machine("a").store, Objects.put
    monkeypatch.setattr(Objects, "put", lambda *given, **named: [put(*given, **named) for _ in range(2)])
    store.append(store.root / "log", b"one")
    assert store.read(store.root / "log") == b"one\n"


def test_a_lock_holds_between_machines_until_its_holder_goes_quiet(machine, monkeypatch):
    a, b = machine("a"), machine("b")
    monkeypatch.setattr(leases, "STALE_SECONDS", 1.5)
    monkeypatch.setattr(leases, "RENEW_SECONDS", 0.1)
    with a.lock("cycle"), pytest.raises(BusyError), b.lock("cycle", wait=3):
        pass
    monkeypatch.setattr(leases, "RENEW_SECONDS", 60)
    with a.lock("cycle", wait=False), b.lock("cycle", wait=30), pytest.raises(StoreError, match="machine took"):
        a.store.write(a.store.root / "anything", b"")


def test_a_machine_takes_back_its_own_dead_lock_at_once(machine, monkeypatch):
    a, b = machine("a"), machine("b")
    monkeypatch.setattr(leases.Lease, "release", lambda lease: lease._ended.set())
    with a.lock("cycle"):
        pass
    with pytest.raises(BusyError), b.lock("cycle", wait=False):
        pass
    with a.lock("cycle", wait=False):
        pass


def test_machines_share_one_lake_and_a_stale_commit_loses_nothing(machine):
    a, b = (traces_on(machine(name)) for name in "ab")
    a.add(order_log(6))
    stale = a.lake.head()
    assert (b.add(order_log(9)).slices, a.lake.redaction_key()) == (3, b.lake.redaction_key())
    with pytest.raises(StoreError, match="Another machine wrote"):
        a.lake.commit(stale.noting(unmined=True))
    assert count(a.lake.head()) == 9
    assert count(machine("c", "[workload]\nname = 'other'").lake.head()) == 0


def test_what_one_machine_forgets_leaves_the_store_and_the_others_copies(machine):
    a, b = (traces_on(machine(name)) for name in "ab")
    a.add([*order_log(3), *PRIVATE])
    a.lake.pin(pinned := a.lake.head())
    forget(b.lake, Selection(("z",)))
    assert count(a.lake.at(pinned.manifest)) == 3
    (fresh := machine("c")).store.refresh(fresh.lake.root)
    assert ["Zebedee" in everything_stored(lake.root) for lake in (a.lake, b.lake, fresh.lake)] == [False] * 3


def test_a_tape_that_a_restore_brought_back_can_be_forgotten_again(machine, tmp_path):
    traces = traces_on(a := machine("a"))
    traces.add(PRIVATE)
    back_up(a, tmp_path / "backup")
    forget(a.lake, Selection(("z",)))
    machine("b").store.remove(machine("b").store.root / "lake")
    restore(a, tmp_path / "backup", traces_only=False)
    assert len(forget(a.lake, Selection(("z",))).slice_ids) == 2


def test_a_gateway_that_cannot_copy_a_rollback_stops_serving_what_it_had(machine, monkeypatch):
    a, copy = machine("a"), LiveRecord(Store(machine("a").store.root))
    LiveRecord(a.store).update(lambda _: Change("promote", 1, "", {}), "a", "")
    copy_what_is_live(a)
    assert copy.read().revision == 1
    LiveRecord(a.store).update(lambda _: Change("rollback", 1, "", {}), "a", "")
    monkeypatch.setattr(Store, "write", lambda *_: Path("/dev/full").write_bytes(b"x"))
    with pytest.raises(OSError, match="No space"):
        copy_what_is_live(a)
    assert not copy.exists


def test_a_change_is_decided_again_if_another_machine_came_first(machine):
    a, b, seen = LiveRecord(machine("a").store), LiveRecord(machine("b").store), []

    def decide(live):
        if not seen:
            b.update(lambda _: Change("rollback", None, "First.", {"halted": True}), "b", "")
        seen.append(live.halted)
        return Change("refuse", None, "Second.", {})

    assert a.update(decide, "a", "").halted
    assert (seen, [event.who for event in b.history()]) == ([False, True], ["b", "a"])


def test_a_rollback_finds_the_store_when_the_settings_cannot_be_read(machine):
    LiveRecord((a := machine("a", "[workload]\nname = 'desk'")).store).update(
        lambda _: Change("refuse", 1, "", {}), "a", ""
    )
    (a.root / "mera.toml").write_text("[broken")
    assert LiveRecord(Workload.open_in_emergency(a.root).store).read().revision == 1


def serving_one(workload):
    released = Released(version=1, content_hash="one", report_id="r")
    LiveRecord(workload.store).update(lambda live: changes.promotion(live, released), "a", "")
    copy_what_is_live(workload)
    return workload


@pytest.mark.parametrize("which", [["--to-teacher"], []])
def test_with_s3_down_a_rollback_holds_here_and_is_stored_when_it_returns(machine, which):
    a, b = serving_one(machine("a")), machine("b")
    down = os.environ | {"AWS_ENDPOINT_URL": f"http://127.0.0.1:{free_port()}"}
    done = mera("-C", a.root, "rollback", *which, "--reason", "Stop", env=down)
    assert (
        done.returncode,
        a.store.address(LiveRecord(a.store).path) in done.stdout,
        "other machines" in done.stdout,
    ) == (1, 1, 1)
    copy_what_is_live(a)
    assert (LiveRecord(a.store).copy.read().champion, LiveRecord(b.store).read().champion.version) == (None, 1)
    Releases(a).settle_pending()
    assert (
        LiveRecord(a.store).pending(),
        LiveRecord(a.store).copy.read().champion,
        LiveRecord(b.store).read().champion,
    ) == ({}, None, None)
    assert (LiveRecord(b.store).history()[-1].reason, LiveRecord(b.store).read().halted) == ("Stop", bool(which))


def test_a_rollback_waits_for_a_slow_store_on_a_machine_that_has_no_copy_to_act_on(machine, monkeypatch):
    a, b, read = serving_one(machine("a")), machine("b"), LiveRecord.read

    def slowly(record):
        time.sleep(1.5 * record.store.is_remote)
        return read(record)

    monkeypatch.setattr("mera.release.patience.STORE_SECONDS", 1)
    monkeypatch.setattr(LiveRecord, "read", slowly)
    assert Releases(b).rollback("Stop", catches_up=False).is_everywhere
    assert read(LiveRecord(a.store)).champion is None


def test_emptied_settings_do_not_hide_the_gateways_from_the_kill_switch(machine):
    a = serving_one(machine("a"))
    (a.root / "mera.toml").write_text("")
    outcome = Releases(Workload.open_in_emergency(a.root)).rollback("Stop", to_teacher=True)
    assert (LiveRecord(a.store).copy.read().champion, outcome.is_everywhere) == (None, False)


def test_damaged_objects_are_not_served_and_are_repaired(machine, s3):
    a, b = serving_one(machine("a")), machine("b")
    traces_on(a).add(order_log(6))
    a.disabled.write(["wrong"])
    s3.put_object(**place(a.store, LiveRecord(a.store).path), Body=b"{", Metadata={"sha256": "0"})
    for path in (a.disabled.path, a.lake.head_path, a.store.replica(a.lake.head_path)):
        s3.delete_object(**place(a.store, path))
    copy_what_is_live(a)
    for copy in (LiveRecord(a.store).copy, Disabled(LiveRecord(a.store).copy.store)):
        with pytest.raises(DamagedError):
            copy.read()
    assert Releases(b).rollback("Stop", to_teacher=True).live.rolled_back[0].content_hash == "one"
    assert (len(repair(b).repaired), a.disabled.read(), count(a.lake.head())) == (2, {"wrong"}, 6)
    Path(a.lake.head().paths("calls")[0]).write_bytes(b"")
    assert count(a.lake.head()) == 6
