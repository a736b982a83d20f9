"""The teacher's list prices, from the data that ships with the genai-prices package. Nothing is fetched."""

from dataclasses import dataclass

from mera.core.errors import InputError
from mera.gate.cost import Prices

_TOKENS = 1000
"""Few enough for the lowest tier, where a price rises with the prompt's length."""
_PROBES = {
    "teacher_input": {"input_tokens": _TOKENS},
    "teacher_cached_input": {"input_tokens": _TOKENS, "cache_read_tokens": _TOKENS},
    "teacher_output": {"output_tokens": _TOKENS},
}


@dataclass(frozen=True)
class Priced:
    prices: Prices
    note: str
    """Where they come from, unless the user set them all."""


def with_list_prices(prices: Prices, teacher: str | None) -> Priced:
    """A price that the user set always stands."""
    unset = [name for name in _PROBES if name not in prices.model_fields_set]
    model = prices.model or teacher
    if unset and model and (found := _list_prices(model)):
        listed, source = found
        note = f"The teacher's prices are the list prices of {source}. Set your own under [prices] in mera.toml."
        return Priced(prices.model_copy(update={name: listed[name] for name in unset}), note)
    if unset and prices.model:
        raise InputError(
            f"prices.model is {model!r}, which has no list price. Correct it, or set the teacher's prices."
        )
    # Old settings files spell the placeholders out.
    is_placeholder = all(getattr(prices, name) == getattr(Prices(), name) for name in _PROBES)
    note = "Dollars use placeholder prices. Set yours under [prices] in mera.toml." if is_placeholder else ""
    return Priced(prices, note)


def _list_prices(model: str) -> tuple[dict[str, float], str] | None:
    import genai_prices

    provider, _, bare = model.rpartition("/")
    for name, provider_id in ((model, None), (bare, provider or None), (bare, None)):
        try:
            found = {
                key: genai_prices.calc_price(genai_prices.Usage(**tokens), name, provider_id=provider_id)
                for key, tokens in _PROBES.items()
            }
        except (LookupError, ValueError):
            continue
        listed = {key: float(price.total_price) * 1e6 / _TOKENS for key, price in found.items()}
        if listed["teacher_output"] > 0:
            one = found["teacher_output"]
            return listed, f"{one.provider.name}'s {one.model.id}, from genai-prices {genai_prices.__version__}"
    return None
