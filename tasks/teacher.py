"""Teacher replay, for the train slices that have no verified answer."""

from mera.tasks.stage import stage
from mera.teaching.replay import Taught, teach
from mera.workload.plan import Plan


@stage()
def replay_teacher(plan: Plan) -> Taught:
    if (teacher := plan.teacher) is None:
        return Taught()
    check, grade = plan.verifiers.check(), plan.grading.grade
    redacted = {*plan.workload.settings.privacy.kinds, *plan.data.redacted}
    return plan.once("teacher", Taught, lambda: teach(plan.train, teacher, check, grade, redacted))
