import random
import re
from pathlib import Path

import pytest

from mera.demo.agent import AGENT, refund_for
from mera.demo.customer import customer_of
from mera.demo.help_desk import HelpDeskEnvironment, teacher
from mera.demo.scenarios import find_scenario
from mera.episodes import Reply, ToolCall, replay, run
from tests.episodes.shop import calling


def play(seed, *first):
    """Those replies, and then the teacher's."""
    desk, left = HelpDeskEnvironment(), [Reply(each) if isinstance(each, str) else each for each in first]
    return run(AGENT, desk, lambda request: left.pop(0) if left else teacher(desk)(request), seed=seed)


def case(kind, agrees=True):
    for seed in range(5000):
        customer = customer_of(seed)
        amount = customer.order and refund_for(customer.order.price, customer.need.damaged)
        if (customer.need.kind, customer.agrees) == (kind, agrees) and amount and amount < 150:
            return seed, customer.need.order, amount
    raise AssertionError(f"no seed gives {kind}")


def test_the_help_desks_teacher_always_succeeds():
    tapes = [play(seed) for seed in range(600)]
    assert all(tape.success for tape in tapes)
    closings = {re.sub(r"\S*\d\S*", "_", tape.steps[-1].text) for tape in tapes}
    assert len(closings) == 12


def test_a_refund_must_be_the_right_one_and_agreed_to():
    seed, order, amount = case("damage")
    offer, refund = f"May I refund {amount} dollars?", calling("refund", order=order, amount=amount)
    assert play(seed, offer, refund, f"Sent {amount} dollars.").success
    assert not play(seed, refund).success
    assert not play(seed, offer, refund, "Done.").success
    assert not play(seed, offer, calling("refund", order=order, amount=amount - 1)).success
    assert not play(seed, f"May I refund {amount + 1} dollars?", refund).success
    assert play(seed, f"May I refund {amount + 1} dollars?").success


def test_a_customer_who_says_no_gets_no_refund():
    seed, order, amount = case("damage", agrees=False)
    offer = f"May I refund {amount} dollars?"
    assert play(seed, offer).success
    assert not play(seed, offer, calling("refund", order=order, amount=amount)).success
    assert not play(seed, "No refund for you.").success


def test_words_without_deeds_fail_and_so_do_extra_deeds():
    seed, order, _ = case("invoice")
    assert not play(seed, "I have sent you the invoice.").success
    assert not play(seed, *[calling("send_invoice", order=order)] * 2).success
    assert not play(seed, calling("escalate", team="billing")).success
    assert not play(seed, calling("send_invoice", order=order), "Goodbye.").success


def test_the_teacher_recovers_from_harmless_mistakes_and_closes_after_any():
    for seed in range(200):
        rng, need = random.Random(seed), customer_of(seed).need
        harmless = [
            *(calling(tool, order="Z1") for tool in ("find_order", "cancel_order", "send_invoice", "no_tool")),
            calling("find_order", order=need.order),
            calling("refund", order=need.order),
            calling("refund", order=need.order, amount=999),
            Reply(tool_calls=(ToolCall("escalate", "{"),)),
        ]
        harmful = [calling("cancel_order", order=need.order), calling("refund", order=need.order, amount=1)]
        assert play(seed, *rng.choices(harmless, k=3)).success
        assert len(play(seed, *rng.choices(harmless + harmful, k=3)).calls) <= 7


def test_the_opening_can_be_replaced():
    assert HelpDeskEnvironment("Keep {order} {please}").reset(3) == f"Keep {customer_of(3).need.order} {{please}}"


@pytest.mark.parametrize("stray_moves", [0, 15])
def test_babyais_bot_finishes_from_wherever_it_is_left(stray_moves, capsys):
    pytest.importorskip("minigrid")
    scenario, missions = find_scenario("babyai"), []
    capsys.readouterr()
    for seed in range(25):
        room = scenario.environment()
        strays = random.Random(seed).choices(["forward", "turn_left", "pick_up", "drop"], k=stray_moves)

        def model(request, strays=strays, room=room):
            return calling(strays.pop()) if strays else scenario.teacher(room)(request)

        tape = run(scenario.agent, room, model, seed=seed)
        assert tape.success
        replay(tape, scenario.agent, scenario.environment())
        missions.append(tape.steps[0].text)
    assert any(" after you " in mission for mission in missions)
    assert capsys.readouterr().out == ""


def test_babyais_view_turns_with_the_agent_and_giving_up_fails():
    pytest.importorskip("minigrid")
    scenario = find_scenario("babyai")
    room = scenario.environment()
    name, n = next(filter(None, (re.search(r"\n(\w+ \w+): (\d) right\n", room.reset(s)) for s in range(99)))).groups()
    assert f"{name}: {n} ahead\n" in room.call("turn_right", {})
    assert run(scenario.agent, room, lambda request: Reply("I give up.")).success is False


def test_the_manuals_example_runs(tmp_path, monkeypatch):
    manual = (Path(__file__).parents[2] / "docs" / "tapes.md").read_text()
    monkeypatch.chdir(tmp_path)
    names = {}
    exec("\n".join(re.findall(r"```python\n(.*?)```", manual, re.DOTALL)), names)
    names["test_the_agent_still_does_what_it_did"]()
    assert (names["tape"].success, names["resumed"].success, names["forked"].success) == (True, True, False)
