"""The router and the operating points."""

from mera.gate.candidate import Calibration, calibrate
from mera.tasks.stage import stage
from mera.workload.course import Course, Trained


@stage(retries=1)
def fit_router(course: Course, trained: Trained) -> Calibration:
    plan, candidate = course.plan, course.contender(trained)
    return course.once(
        "router after GRPO" if trained.grpo else "router",
        Calibration,
        lambda: calibrate(
            candidate, plan.data.splits["calibrate"], course.settings.gate, plan.embedder[0], plan.grading
        ),
    )
