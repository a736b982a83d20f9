"""What one call costs: a teacher's by its own model, and a student's by its time. No price is ever guessed."""

import json
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Protocol

from mera.core.errors import InputError
from mera.core.machines import Machine
from mera.core.slices import Usage
from mera.gate.speed import Speed
from mera.providers.prices import ListPrice, ModelPrices, Prices, list_price
from mera.runtime.attempts import Attempt
from mera.tiers.kinds import backend_of
from mera.tiers.protocol import TierSpec

ANY_CALL = Usage(1, 1)
"""Needs a price for input and for output."""
_NAMED_MODELS = 10
"""The most that a message lists."""


class TokenCounts(Protocol):
    """A call's, or a mean over calls. Cached and written tokens are part of the input."""

    @property
    def input_tokens(self) -> float: ...
    @property
    def cached_tokens(self) -> float: ...
    @property
    def cache_write_tokens(self) -> float: ...
    @property
    def output_tokens(self) -> float: ...


class UnknownPriceError(InputError):
    """Its text names the lines to add to the settings."""


@dataclass(frozen=True)
class Pricing:
    """The user's prices, then list prices, and for each local student its speed."""

    prices: Prices
    recorded: str | None = None
    """The model that answers most calls. `prices.teacher_*` stand for it, and for any with no price of its own."""
    named: str | None = None
    """`teacher.model`. They stand for it too, and it stands for calls that name no model."""
    base_url: str | None = None
    speeds: Mapping[str, Speed] = field(default_factory=dict)
    """By tier."""
    specs: tuple[TierSpec, ...] = ()
    """The tiers that are priced. Any other is taken for a local student."""
    aliases: Mapping[str, str] = field(default_factory=dict)
    """For a name that requests use, such as an Azure deployment's, the model that answers them."""
    _cards: dict[str | None, tuple[dict[str, float], ListPrice | None]] = field(
        default_factory=dict, init=False, repr=False, compare=False
    )

    def __post_init__(self) -> None:
        lacks_rates = not {"input", "output"} <= self.prices.teachers.keys()
        if (model := self.prices.model) and lacks_rates and not (self._listed(model) or model in self.prices.models):
            raise InputError(
                f"prices.model is {model!r}, which has no list price. Correct it, or set the teacher's prices."
            )

    def of(self, specs: Iterable[TierSpec], speeds: Mapping[str, Speed | None]) -> "Pricing":
        """For one state's tiers."""
        return replace(self, specs=tuple(specs), speeds={name: speed for name, speed in speeds.items() if speed})

    def rates(self, model: str | None, input_tokens: float = 0) -> dict[str, float]:
        """Those that are known, by kind of token, for a prompt of that length."""
        given, listed = self._card(model)
        if listed is None:
            return given
        rates = listed.rates(input_tokens) | given
        # The list has no price for the cache where the provider bills it as plain input.
        return {"cached_input": rates["input"], "cache_write": rates["input"]} | rates

    def teacher(self, usage: TokenCounts, model: str | None = None) -> float:
        """In dollars. Raises UnknownPriceError."""
        if (dollars := self.teacher_if_known(usage, model)) is None:
            raise UnknownPriceError(self.question([(model, usage)]))
        return dollars

    def teacher_if_known(self, usage: TokenCounts, model: str | None = None) -> float | None:
        return _dollars(usage, self.rates(model, usage.input_tokens))

    def attempt(self, tier: str, usage: Usage) -> float:
        """In dollars. Raises UnknownPriceError."""
        if (dollars := self.attempt_if_known(tier, usage)) is None:
            raise UnknownPriceError(
                f"The {tier} tier finished no call, so its cost could not be measured. Check the log for its error, "
                "or set prices.student_input and prices.student_output."
            )
        return dollars

    def attempt_if_known(self, tier: str, usage: Usage) -> float | None:
        own = self._kinds_costs[tier](usage, self) if tier in self._kinds_costs else None
        return _dollars(usage, self._student_rates(tier)) if own is None else own

    def attempts_if_known(self, attempts: Iterable[Attempt]) -> float | None:
        costs = [self.attempt_if_known(attempt.tier, attempt.usage) for attempt in attempts if attempt.usage]
        return None if None in costs else sum(filter(None, costs))

    def student_tokens(self, tokens: TokenCounts) -> float:
        """In dollars, at the prices that are set for every local student. Raises UnknownPriceError."""
        if (dollars := _dollars(tokens, self._student_rates(""))) is None:
            raise UnknownPriceError("Set prices.student_input and prices.student_output.")
        return dollars

    @property
    def per_hour(self) -> float:
        """Of the dearest machine that a student was timed on, or else of this one's cores."""
        return max(map(self._per_hour, [speed.machine for speed in self.speeds.values()] or [Machine()]))

    def _per_hour(self, machine: Machine) -> float:
        return machine.dollars_per_hour if self.prices.student_per_hour is None else self.prices.student_per_hour

    @property
    def training_per_hour(self) -> float:
        return self.per_hour if self.prices.training_per_hour is None else self.prices.training_per_hour

    @property
    def needs_speed(self) -> bool:
        return self.prices.student_input is None or self.prices.student_output is None

    def as_used(self) -> Prices:
        """For a report: the settings, with all that is known of what they left unset."""
        used: dict[str, float] = {f"teacher_{kind}": rate for kind, rate in self.rates(self.recorded).items()}
        if len(self.speeds) == 1:  # Several students have no one price.
            used |= {f"student_{kind}": rate for kind, rate in self._student_rates(*self.speeds).items()}
        used |= {"student_per_hour": self.per_hour, "training_per_hour": self.training_per_hour}
        return self.prices.model_copy(update=used)

    def question(self, calls: Iterable[tuple[str | None, TokenCounts]]) -> str:
        """Asks for the prices that these calls need and that nobody has set. Empty if there is none."""
        lacking: dict[str | None, set[str]] = defaultdict(set)
        for model, usage in calls:
            if kinds := {kind for kind, count in _counts(usage).items() if count > 0} - self.rates(model).keys():
                lacking[model or self.named or self.recorded] |= kinds
        if not lacking:
            return ""
        models, lines = sorted(lacking, key=lambda model: model or "")[:_NAMED_MODELS], []
        for model in models:
            table = f"[prices.models.{json.dumps(model, ensure_ascii=False)}]"
            lines.append(table if model else "# Under [prices], which `mera init` has already written:")
            kinds_in_order = (kind for kind in ModelPrices.model_fields if kind in lacking[model])
            lines += [f"{'' if model else 'teacher_'}{kind} = DOLLARS" for kind in kinds_in_order]
        names = ", ".join(repr(model) if model else "calls that name no model" for model in models)
        more = f" and {len(lacking) - len(models):,} more" if len(lacking) > len(models) else ""
        if not self.recorded or self.recorded in lacking:  # `prices.model` would reprice a teacher that has a price.
            lines.append('Or, for the list prices of another model, name it under [prices], as in model = "gpt-4o".')
        asked = f"The price of {names}{more} is unknown. Add these lines to mera.toml, with what a million tokens cost:"
        return "\n".join([asked, *lines])

    def require(self, calls: Iterable[tuple[str | None, TokenCounts]], reason: str) -> None:
        if question := self.question(calls):
            raise UnknownPriceError(f"{reason} {question}")

    def notes(self, models: Iterable[str | None]) -> list[str]:
        """Where the prices come from, for these models and the students."""
        sources: dict[str, list[str]] = defaultdict(list)
        for model in sorted(set(models), key=lambda model: model or ""):
            given, listed = self._card(model)
            parts = ["your prices"] * bool(given) + ([f"the list prices of {listed.source}"] if listed else [])
            if parts:
                sources[" and otherwise ".join(parts)].append(model or "the teacher")
        notes = [
            f"Calls to {' and '.join(names[:_NAMED_MODELS])} are at {source}."
            for source, names in list(sources.items())[:_NAMED_MODELS]
        ]
        for tier, speed in self.speeds.items() if self.needs_speed else ():
            whose = "a cloud's rate; set yours as" if self.prices.student_per_hour is None else "your"
            notes.append(
                f"The {tier} tier costs its measured {speed.seconds_per_token * 1000:.3g} seconds per 1,000 tokens on "
                f"{speed.machine.text}, at ${self._per_hour(speed.machine):.3g} an hour "
                f"({whose} prices.student_per_hour)."
            )
        return notes

    @cached_property
    def _kinds_costs(self) -> dict[str, Callable[[Usage, "Pricing"], float | None]]:
        return {spec.name: partial(backend_of(spec).cost, spec) for spec in self.specs}

    def _student_rates(self, tier: str) -> dict[str, float]:
        speed, given = self.speeds.get(tier), {"input": self.prices.student_input, "output": self.prices.student_output}
        timed = speed.seconds_per_token * 1e6 / 3600 * self._per_hour(speed.machine) if speed else None
        rates = {kind: timed if rate is None else rate for kind, rate in given.items()}
        return {kind: rate for kind, rate in rates.items() if rate is not None}

    def _card(self, model: str | None) -> tuple[dict[str, float], ListPrice | None]:
        """What the user set for the model, and the list price that fills in the rest."""
        if model not in self._cards:
            name = model or self.named or self.recorded
            if name and name not in self.prices.models:
                name = self.aliases.get(name, name)
            given, listed, like = self._table(name), self._listed(name), self.prices.model
            is_own = any(self._is_same(name, own) for own in (self.recorded or self.named or name, self.named, like))
            if is_own or not (given or listed):
                given = self._table(like) | self.prices.teachers | given
                listed = self._listed(like) or listed
            self._cards[model] = given, listed
        return self._cards[model]

    def _table(self, model: str | None) -> dict[str, float]:
        tables = self.prices.models
        name = model if model in tables else next((name for name in tables if self._is_same(name, model)), None)
        return tables[name].given if name is not None else {}

    def _listed(self, model: str | None) -> ListPrice | None:
        return list_price(model, self.base_url) if model else None

    def _is_same(self, one: str | None, other: str | None) -> bool:
        listed = self._listed(one)
        return one == other or (listed is not None and listed == self._listed(other))


def _counts(usage: TokenCounts) -> dict[str, float]:
    cached, written = usage.cached_tokens, usage.cache_write_tokens
    fresh = usage.input_tokens - cached - written
    return {"input": fresh, "cached_input": cached, "cache_write": written, "output": usage.output_tokens}


def _dollars(usage: TokenCounts, rates: Mapping[str, float]) -> float | None:
    total = 0.0
    for kind, count in _counts(usage).items():
        if count > 0:
            if kind not in rates:
                return None
            total += count * rates[kind]
    return total / 1e6
