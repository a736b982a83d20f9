"""A cycle's stages as Prefect tasks, with their retries, and the choice of executor."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from functools import partial

from prefect.runtime import flow_run

from mera.chain import gate as solo_gate
from mera.cycle import draft, leftovers, preparation, trigger, verdict
from mera.cycle.executor import Executor
from mera.cycle.inputs import Plan
from mera.dashboards.candidate import run_pages
from mera.maintenance import tidying
from mera.programs import gate as programs_gate
from mera.programs import induction
from mera.report.schema import Report
from mera.tasks.task import task
from mera.workload.folder import Workload

ingest_paths = task(preparation.ingest_paths, retries=1)
pull_sources = task(trigger.pull_sources, retries=1)
tidy_lake = task(tidying.tidy_lake, retries=1)
plan_cycle = task(preparation.plan_cycle, retries=1)
plan_if_due = task(preparation.plan_if_due, retries=1)
replay_teacher = task(preparation.replay_teacher)
mine_experiences = task(preparation.mine_experiences)
induce_programs = task(induction.induce_programs)
draft_state = task(draft.draft_state)
fit_tier = task(draft.fit_tier)
find_leftovers = task(leftovers.find_leftovers)
replay_gate = task(verdict.replay_gate)
gate_programs = task(programs_gate.gate_programs)
gate_solo = task(solo_gate.gate_solo)
write_report = task(verdict.write_report, retries=1)
offer_candidate = task(verdict.offer_candidate, retries=2)


@task
def distil_team(plan: Plan, executor: Executor) -> solo_gate.DistilledSolo | None:
    if not plan.workload.settings.chain.enabled:
        return None
    from mera.chain import distillation  # It imports torch, which a quick cycle does without.

    return distillation.distil_team(plan, executor)


@contextmanager
def executor_for(workload: Workload) -> Iterator[Executor]:
    """A cycle that runs in process still has Ray where its settings ask for what only Ray can do."""
    settings, services = workload.settings, workload.settings.services
    needs_ray = settings.tune.trials > 1 or services.workers > 1 or services.needs_gpu or services.ray_address
    kind = Executor
    if needs_ray or (workload.trains_a_decoder and not services.in_process):
        from mera.tasks.executor import RayExecutor

        kind = RayExecutor
    with closing(kind(workload)) as executor:
        yield executor


@partial(task, retries=2)
def register_candidate(plan: Plan, report: Report) -> int:
    pages_of = partial(run_pages, plan.workload)
    return verdict.register_candidate(plan.workload, report, {"prefect_run": str(flow_run.id or "")}, pages_of)
