"""Stage 2: the SkillBook."""

from mera.core import progress
from mera.models.tokens import ChatTokenizer
from mera.skills.book import SkillBook
from mera.skills.mining import build_skillbook
from mera.tasks.stage import stage
from mera.workload.plan import Plan


@stage()
def update_skillbook(plan: Plan) -> SkillBook:
    return plan.cycle.once("SkillBook", SkillBook, lambda: _write(plan))


def _write(plan: Plan) -> SkillBook:
    progress.report("Writing the SkillBook", 0)
    tokenizer = ChatTokenizer(plan.base.folder())
    book = build_skillbook(plan.train, plan.data, plan.workload.settings.skills, tokenizer.count)
    progress.report("Writing the SkillBook", 1, f"{len(book.skills)} of {len(plan.data.signatures)} signatures")
    return book
