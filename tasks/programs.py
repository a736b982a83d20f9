"""The sleep stage. Programs come from the traces and the champion's library, so one run's cycles share them."""

from mera.gate.programs import Slept
from mera.tasks.stage import stage
from mera.workload.plan import Plan
from mera.workload.sleeping import sleep


@stage()
def induce_programs(plan: Plan) -> Slept | None:
    if plan.workload.settings.programs.inducer == "off":
        return None
    return plan.once("programs", Slept, lambda: sleep(plan))
