"""The teacher that a workload may ask: capped, cached, and priced by the model that each call goes to."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import lru_cache

from mera.core.chat import Reply, Request
from mera.core.errors import InputError, MeraError
from mera.core.verdict import Grade, Verdict
from mera.gate.cost import Prices
from mera.gate.price_list import with_list_prices
from mera.models.teacher import Teacher
from mera.models.teacher_budget import Price, Tariff
from mera.models.teacher_cache import cache_in
from mera.traces.dataset import commonest_teacher
from mera.verify.judge import UNREACHED
from mera.verify.verifiers import Verifiers
from mera.workload.folder import Workload

_RATES = ("teacher_input", "teacher_cached_input", "teacher_output")


def teacher_for(workload: Workload) -> Teacher | None:
    settings = workload.settings.teacher
    if not settings.enabled:
        return None
    return Teacher(settings, cache_in(workload.local), tariff_for(workload), workload.root)


@contextmanager
def replay_grade(verifiers: Verifiers, get_teacher: Callable[[], Teacher | None]) -> Iterator[Grade]:
    """A grade that raises where the judge gives no answer, so that an outage is never scored."""
    teacher = get_teacher() if verifiers.judge else None
    if verifiers.judge and not (teacher or verifiers.judge.where.local_root):
        raise InputError("This version is graded by a judge. To ask it, set teacher.base_url and teacher.max_dollars.")
    grade = verifiers.grade(teacher)

    def reached(request: Request, reply: Reply, key: Reply, /) -> Verdict:
        if (verdict := grade(request, reply, key)).reason == UNREACHED:
            raise MeraError(
                "The judge gave no answer, so the replay has no result. Check the teacher and teacher.max_dollars, "
                "and try again: the judgements so far are kept."
            )
        return verdict

    try:
        yield reached
    finally:
        if teacher:
            teacher.close()


def tariff_for(workload: Workload) -> Tariff:
    settings = workload.settings
    return tariff(settings.prices, settings.teacher.model or commonest_teacher(workload.lake.head()))


def tariff(set_prices: Prices, own_model: str | None) -> Tariff:
    """The user's prices are for `own_model`. Another costs at least those, and at least its list price."""
    own = with_list_prices(set_prices, own_model).prices
    least = {name: getattr(set_prices, name) for name in _RATES if name in set_prices.model_fields_set}

    @lru_cache(maxsize=256)
    def price_of(model: str | None) -> Price:
        if model in (None, own_model, set_prices.model):
            return own.teacher
        listed = with_list_prices(Prices(), model).prices
        if not listed.model_fields_set:
            return own.teacher
        return own.model_copy(update={name: max(getattr(listed, name), least.get(name, 0)) for name in _RATES}).teacher

    return Tariff(price_of)
