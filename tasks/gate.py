"""Stage 5: the joint replay gate."""

from mera.gate.candidate import Contender, judge
from mera.gate.looks import alpha_of
from mera.gate.report import GateEvidence, Report, break_even_calls, notes_on, score
from mera.routing.calibrate import Routing
from mera.runtime.state import save_state
from mera.tasks.stage import stage
from mera.tasks.train import Trained
from mera.workload.plan import Plan
from mera.workload.releasing import Releases


@stage()
def replay_gate(plan: Plan, trained: Trained, routing: Routing) -> Report:
    return plan.cycle.once("gate", Report, lambda: _judge(plan, trained, routing))


def _judge(plan: Plan, trained: Trained, routing: Routing) -> Report:
    workload, settings, prices = plan.workload, plan.workload.settings.gate, plan.workload.settings.prices
    Releases(workload).sync(may_replay=False)  # So that an alias just moved in MLflow counts.
    live = workload.live.read().champion
    champion = Contender.stored(workload.states / live.content_hash) if live else None
    if routing.points:  # With none, nothing can be admitted, so the look is free.
        workload.ledger.record(plan.look, plan.cycle.id)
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
        parent=live.version if live else None,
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
