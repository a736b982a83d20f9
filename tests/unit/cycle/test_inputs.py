"""What a cycle resumes and when it skips, with no service running."""

from contextlib import suppress

import pytest

from mera.cycle.inputs import Plan, TooLittleTrafficError
from mera.cycle.preparation import plan_cycle, planned_ahead
from mera.cycle.trigger import pull_sources
from mera.lake.forget import Selection
from mera.maintenance.forgetting import forget_in
from mera.routing.router import Router
from mera.workload.folder import Workload
from tests.e2e.conftest import traffic
from tests.helpers import write_log

pytestmark = pytest.mark.slow


@pytest.fixture
def workload(tiny, tmp_path):
    (tmp_path / "mera.toml").write_text(
        f"[student]\nmodel = '{tiny('llama')}'\n[gate]\nmax_quality_drop = 0.2\n"
        "[schedule]\nsources = ['missing', 'logs']\n"
    )
    (tmp_path / "logs").mkdir()
    return Workload.open(tmp_path)


def arrive(workload, numbers):
    write_log(workload.root / "logs" / f"{numbers.start}.jsonl", traffic(numbers))
    pull_sources(workload)


def kill_in_the_gate(plan):
    with suppress(KeyboardInterrupt), plan.underway():
        plan.cycle.once("router", Router, lambda: Router(bias=0.3))
        plan.workload.ledger.record(plan.look, 0.1, plan.cycle.id)
        raise KeyboardInterrupt


def test_a_resumed_cycle_keeps_its_snapshot_stages_and_look_until_what_decides_them_changes(workload, monkeypatch):
    arrive(workload, range(900))
    kill_in_the_gate(first := Plan(workload))
    arrive(workload, range(900, 910))
    monkeypatch.setenv("MERA_GATEWAY__HOLDOUT", "0.5")
    again = Plan(Workload.open(workload.root), min_new_slices=10**6)
    assert again.data.snapshot == first.data.snapshot != workload.snapshot().manifest.id
    assert (again.look.level.number, [s.id for s in again.look.slices]) == (1, [s.id for s in first.look.slices])
    assert again.cycle.once("router", Router, pytest.fail).bias == 0.3
    kill_in_the_gate(again)
    assert set(workload.ledger.counts().values()) == {1}

    monkeypatch.setenv("MERA_TRAIN__RANK", "8")
    changed = Plan(Workload.open(workload.root))
    assert (changed.resumed, changed.cycle.stages, changed.look.level.number) == (False, [], 2)
    assert Plan(workload).resumed
    forget_in(workload, Selection((first.data.splits["train"][0].tape_id,)), dry_run=False)
    assert not first.cycle.folder.exists()


def test_a_scheduled_cycle_needs_evidence_and_slices_that_no_finished_cycle_had(workload):
    pull_sources(workload)
    with pytest.raises(TooLittleTrafficError, match="no traces"):
        Plan(workload)
    arrive(workload, range(900))
    with Plan(workload, min_new_slices=900).underway():
        pass
    arrive(workload, range(900, 910))
    with pytest.raises(TooLittleTrafficError, match=r"answered 10 calls .* is 11"):
        Plan(workload, min_new_slices=11)
    assert not Plan(workload, min_new_slices=10).resumed


def test_a_plan_that_was_made_ahead_is_the_cycles_unless_files_are_still_to_be_ingested(workload):
    arrive(workload, range(900))
    first = workload.snapshot().manifest.id
    with planned_ahead(workload, []):
        arrive(workload, range(900, 910))
        assert plan_cycle(workload).data.snapshot == first
    with planned_ahead(workload, [str(workload.root / "logs")]):
        arrive(workload, range(910, 920))
        assert plan_cycle(workload).data.snapshot == workload.snapshot().manifest.id != first
