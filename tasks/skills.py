"""The SkillBook."""

from mera.tasks.stage import stage
from mera.workload.course import Course
from mera.workload.skilling import Revised, revise_skillbook


@stage()
def update_skillbook(course: Course) -> Revised:
    return course.once("SkillBook", Revised, lambda: revise_skillbook(course))
