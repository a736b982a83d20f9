"""The teacher that a workload may ask: capped, cached, and priced by the model that each call goes to."""

from functools import lru_cache

from mera.gate.cost import Prices
from mera.gate.price_list import with_list_prices
from mera.models.teacher import Teacher
from mera.models.teacher_budget import Price, Tariff
from mera.models.teacher_cache import cache_in
from mera.traces.dataset import commonest_teacher
from mera.workload.folder import Workload

_RATES = ("teacher_input", "teacher_cached_input", "teacher_output")


def teacher_for(workload: Workload) -> Teacher | None:
    settings = workload.settings.teacher
    if not settings.enabled:
        return None
    return Teacher(settings, cache_in(workload.store), tariff_for(workload), workload.root)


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
