"""The report: arms, baselines and break-even for the state that the gate judged."""

from mera.gate.report import Report
from mera.tasks.search import Search
from mera.tasks.stage import stage
from mera.workload.course import Course
from mera.workload.reporting import Judged, build_report


@stage(retries=1)
def write_report(course: Course, judged: Judged, search: Search) -> Report:
    plan = course.plan
    return plan.once("report", Report, lambda: build_report(course, judged, search.trials, [plan.embedder[1]]))
