"""Stage 4: the router and the operating points."""

from mera.gate.candidate import calibrate
from mera.routing.calibrate import Routing
from mera.tasks.stage import stage
from mera.tasks.train import Trained
from mera.workload.plan import Plan


@stage(retries=1)
def fit_router(plan: Plan, trained: Trained) -> Routing:
    slices, settings = plan.data.splits["calibrate"], plan.workload.settings.gate
    return plan.cycle.once("router", Routing, lambda: calibrate(trained.contender, slices, settings))
