"""Stage 5: the joint replay gate."""

from pathlib import Path

from mera.core.errors import BrokenStateError
from mera.gate.candidate import Contender, judge
from mera.gate.looks import alpha_of
from mera.gate.report import GateEvidence, Report, break_even_calls, notes_on, score
from mera.routing.calibrate import Routing
from mera.runtime.state import adapter_of, open_state, save_state
from mera.tasks.stage import stage
from mera.tasks.train import Trained
from mera.workload.plan import Plan


@stage()  # Never retried: a second try would be a second look at the gate tapes.
def replay_gate(plan: Plan, trained: Trained, routing: Routing) -> Report:
    workload, settings, prices = plan.workload, plan.workload.settings.gate, plan.workload.settings.prices
    registry = workload.registry()
    parent = registry.aliases()["champion"]
    champion = _contender(workload.states / registry.version(str(parent)).content_hash) if parent else None
    if routing.points:  # With none, nothing can be admitted, so the look is free.
        workload.ledger.record(plan.look)
    judged = judge(trained.contender, routing, champion, plan.look, plan.data.splits["report"], settings, prices)
    scores = score(judged.report_outcomes, prices)
    content_hash = save_state(judged.state, trained.adapter, workload.states).name
    workload.lineage.record(content_hash, plan.data, plan.look)
    return Report(
        **dict(scores),
        verdict=judged.decision.verdict,
        reason=judged.decision.reason,
        content_hash=content_hash,
        snapshot=plan.data.snapshot,
        parent=parent,
        break_even_calls=break_even_calls(scores, trained.facts, prices),
        prices=prices,
        gate=GateEvidence(
            settings=settings,
            slices=len(plan.look.slices),
            look=plan.look.number,
            alpha=alpha_of(plan.look.number, settings.budget),
            decision=judged.decision,
        ),
        training=trained.facts,
        notes=notes_on(scores, plan.data, trained.facts, prices),
    )


def _contender(folder: Path) -> Contender | None:
    try:
        state = open_state(folder)
    except BrokenStateError:
        return None
    return Contender(state, lambda: state.load_model(adapter_of(folder)))
