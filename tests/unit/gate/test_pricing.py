"""Each call at its own model's price, and no guesses."""

import tomllib
from dataclasses import replace

import genai_prices
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mera.core.errors import InputError
from mera.core.machines import Machine
from mera.core.slices import Usage
from mera.gate.cost import cost_ratio
from mera.gate.cycles import cost_within
from mera.gate.pricing import Pricing, UnknownPriceError
from mera.gate.speed import Speed
from mera.providers.prices import Prices, list_price
from mera.report.break_even import Upkeep, break_even
from mera.report.schema import score
from mera.teacher.client import TeacherError
from mera.tiers.protocol import DECODER
from mera.workload.folder import settings_text
from mera.workload.teachers import tariff
from tests.unit.gate.priced import outcome_of

MILLION_OUT, SONNET = Usage(0, 10**6), "claude-sonnet-4-5-20250929"
FREE_STUDENT = Prices(student_input=0, student_output=0)


@pytest.mark.parametrize(
    ("model", "rates"),
    [
        ("gpt-4o-mini-2024-07-18", (0.15, 0.6)),
        ("gpt-4-0125-preview", (10, 30)),
        ("ft:gpt-4o-mini-2024-07-18:acme:desk:b7", (0.3, 1.2)),
        (f"us.anthropic.{SONNET}-v1:0", (3.3, 16.5)),
        (f"bedrock/converse/global.anthropic.{SONNET}-v1:0", (3, 15)),
        (f"arn:aws:bedrock:eu-west-1:1:inference-profile/eu.anthropic.{SONNET}-v1:0", (3.3, 16.5)),
        ("azure/gpt-4o", (2.5, 10)),
        ("claude-sonnet-4-5@20250929", (3, 15)),
        ("publishers/google/models/gemini-2.0-flash-001", (0.1, 0.4)),
        ("anthropic/claude-sonnet-4.5", (3, 15)),
        ("openrouter/meta-llama/llama-3.3-70b-instruct", (0.59, 0.79)),
    ],
)
def test_a_name_has_the_price_of_whoever_sells_it(model, rates):
    found = Pricing(Prices(), "gpt-4o").rates(model)
    assert (found["input"], found["output"]) == rates


@pytest.mark.parametrize(
    "model",
    [
        *("ft:gpt-4.1-mini-2025-04-14:acme::b7", "ft:gpt-4-0613:acme::b7", "gpt-4o-mini-2024-07-18.ft-0e2"),
        *("us.anthropic.claude-next-v1:0", "azure/production", "hosted_vllm/gpt-4o", "claude-3-haiku-acme"),
        *("deepseek-r1:70b", "deepseek-r1-distill-llama-70b", "meta-llama/llama-3.3-70b-instruct", "big", "1" * 999),
    ],
    ids=lambda model: model[:40],
)
def test_a_name_that_only_resembles_a_listed_one_has_no_price(model):
    for recorded in (model, "gpt-4o"):
        assert Pricing(Prices(), recorded, named="gpt-4o").teacher_if_known(Usage(10, 10), model) is None


def test_the_teachers_address_says_who_sells_an_open_model():
    assert list_price("meta-llama/llama-3.3-70b-instruct", "https://openrouter.ai/api/v1").id[0] == "openrouter"
    assert list_price("meta-llama/llama-3.3-70b-instruct", "http://127.0.0.1:8000/v1") is None


@given(
    st.sampled_from([SONNET, "gemini-1.5-pro", "gpt-4o", "gpt-4", "gpt-5-nano"]),
    st.tuples(*[st.integers(0, 150_000) | st.sampled_from([0, 128_000, 200_000])] * 4),
)
def test_list_prices_agree_with_the_library_at_any_length_of_prompt(model, counts):
    fresh, cached, written, output = counts
    sent = fresh + cached + written
    theirs = genai_prices.Usage(
        input_tokens=sent, cache_read_tokens=cached, cache_write_tokens=written, output_tokens=output
    )
    own = Pricing(Prices()).teacher(Usage(sent, output, cached, cache_write_tokens=written), model)
    assert own == pytest.approx(float(genai_prices.calc_price(theirs, model).total_price))


def test_the_users_prices_stand_for_their_teacher_and_for_models_with_none():
    tables = {"o1": {"output": 7}, "ours": {"output": 3}}
    pricing = Pricing(Prices(teacher_output=1, models=tables), "gpt-4o-2024-08-06", aliases={"desk": "gpt-4o-mini"})
    expected = {"gpt-4o": 1, None: 1, "unlisted": 1, "gpt-4o-mini": 0.6, "desk": 0.6, "o1-2024-12-17": 7, "ours": 3}
    assert {model: pricing.teacher(MILLION_OUT, model) for model in expected} == pytest.approx(expected)
    assert (pricing.rates("gpt-4o")["input"], pricing.rates("o1")["input"]) == (2.5, 15)
    assert Pricing(Prices(teacher_output=1), SONNET).teacher(Usage(10**6, 10**6), SONNET) == pytest.approx(6 + 1)


def test_prices_model_lends_its_list_prices_or_is_refused():
    assert Pricing(Prices(model="gpt-4o-mini"), "ours").teacher(MILLION_OUT, "ours") == pytest.approx(0.6)
    with pytest.raises(InputError, match="no list price"):
        Pricing(Prices(model="ours"), "gpt-4o")


@pytest.mark.parametrize("model", ['ft:x:"acme"\\::é\n', None])
def test_the_lines_that_are_asked_for_are_enough_and_no_more(model, tmp_path):
    calls = [(model, Usage(100, 10, cached_tokens=40))]
    asked = Pricing(Prices(), model).question(calls)
    lines = asked.splitlines()[1:-1]
    added = settings_text(tmp_path) + "\n".join(lines).replace("DOLLARS", "2")
    prices = Prices(**tomllib.loads(added)["prices"])
    assert len(lines) == 4
    assert Pricing(prices, model).teacher(calls[0][1], model) == pytest.approx(220 / 1e6)
    with pytest.raises(UnknownPriceError, match="cache_write = DOLLARS"):
        Pricing(prices, model).teacher(Usage(100, 10, cache_write_tokens=5), model)


def test_answering_a_cheap_models_calls_saves_little():
    usage = Usage(1000, 0)
    outcomes = [outcome_of("a", usage, model="gpt-4o")]
    outcomes += [outcome_of(n, usage, usage, 0.0, True, model="gpt-5-nano") for n in range(9)]
    pricing, expected = Pricing(FREE_STUDENT, "gpt-5-nano"), 2.5 / (2.5 + 9 * 0.05)
    assert (cost_ratio(outcomes, pricing), cost_within(outcomes, 0.02, pricing)) == pytest.approx((expected, expected))
    assert break_even(outcomes, pricing, 0, 0, Upkeep()).net_saving_per_1000_calls == pytest.approx(0.9 * 0.05)


def test_a_turn_that_the_student_took_has_to_be_written_to_the_cache_later():
    usages = [Usage(1000, 0, cache_write_tokens=1000), Usage(1500, 0, 1000, cache_write_tokens=500)]
    tape = [outcome_of("t", usage, confidence=None if n else 0.0, model=SONNET) for n, usage in enumerate(usages)]
    assert cost_ratio(tape, Pricing(FREE_STUDENT)) == pytest.approx(1500 * 3.75 / (1500 * 3.75 + 1000 * 0.3))


def test_an_unknown_price_shows_as_unknown():
    known = outcome_of("a", Usage(1000, 0), confidence=0.0, model="gpt-4o")
    unknown = replace(known, model="ours", attempts=())
    none, half = (score(outcomes, Pricing(FREE_STUDENT)) for outcomes in ([unknown], [known, unknown]))
    assert (none.cost_ratio, none.saving_per_1000_calls, none.unpriced_share) == (None, None, 1)
    assert (half.cost_ratio, half.unpriced_share) == (0, 0.5)


def test_a_student_costs_its_seconds_unless_the_user_has_priced_it():
    speed, usage = Speed(seconds_per_token=3.6, machine=Machine(cores=8)), Usage(900, 100)
    prices = (Prices(), Prices(student_per_hour=2), Prices(student_output=0), Prices(student_input=1, student_output=1))
    assert [Pricing(one).of((), {DECODER: speed}).attempt(DECODER, usage) for one in prices] == pytest.approx(
        [0.34, 2, 0.306, 0.001]
    )
    assert Pricing(Prices()).attempt_if_known(DECODER, usage) is None
    assert "8 CPU cores, at $0.34 an hour" in Pricing(Prices()).of((), {DECODER: speed}).notes([])[0]


def test_a_model_with_no_price_is_not_asked_under_a_cap():
    capped = tariff(Pricing(Prices(models={"ours": {"input": 2, "output": 1}}), "gpt-4o"))
    assert capped.of("ours")(Usage(10**6, 0, cached_tokens=10)) == 2
    with pytest.raises(TeacherError, match=r'prices\.models\."theirs"'):
        capped.of("theirs")
