import random
import re

import pytest

from mera.demo.agent import AGENT, refund_for
from mera.demo.customer import customer_of
from mera.demo.help_desk import HelpDeskEnvironment, teacher
from mera.demo.scenarios import find_scenario
from mera.episodes import Reply, ToolCall, fork, replay, run
from tests.helpers import ROOT
from tests.unit.episodes.shop import calling

pytestmark = pytest.mark.slow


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


@pytest.mark.parametrize(
    ("usual", "right", "wrong"),
    [
        (
            "not made a refund",
            ["No problem, nothing has been refunded.", "OK, I won't issue a refund."],
            ["No problem, your refund is on its way.", "No worries!", "No refund is due. I have refunded you."],
        ),
        (
            "as shipped",
            ["{order} has shipped, but is not delivered yet.", "It has shipped and will be delivered soon."],
            ["It is placed, shipped or delivered.", "It hasn't been shipped.", "Z1234 has shipped.", "Has it shipped?"],
        ),
        (
            "is cancelled",
            ["No problem, I canceled {order}. You won't be charged."],
            ["{order} has not been cancelled.", "It is cancelled. I sent the invoice, and a reset link."],
        ),
        (
            "the invoice",
            ["The receipt is on its way. If you don't get the receipt, tell me."],
            ["I couldn't send the invoice.", "About the invoice: I couldn't send it.", "I sent Z1234's invoice."],
        ),
        (
            "reset link",
            ["For your security, I sent a link to the address on file."],
            ["The reset link was not sent.", "A reset link is on its way to nobody12."],
        ),
        (
            "returns team",
            ["{order} can't be cancelled, so I have passed it to returns."],
            ["I passed it to billing, returns or security.", "It is cancelled, and with returns.", "No returns."],
        ),
        (
            "way back",
            ["I refunded ${number}.00, after a 10% fee. It takes 3-5 business days."],
            ["I couldn't refund {number} dollars.", "I refunded 999 or {number} dollars."],
        ),
        (
            "can't find",
            ["I could not locate {order}, could you check it?"],
            ["I can't find it. It has shipped.", "I can't find Z1234."],
        ),
    ],
)
def test_a_closing_must_say_what_happened_and_nothing_else(usual, right, wrong):
    tape = next(tape for tape in map(play, range(600)) if usual in tape.steps[-1].text)
    number = re.search(r"\d+|$", tape.steps[-1].text)[0]
    for closing in (*right, *wrong):
        words = closing.format(order=customer_of(tape.seed).need.order, number=number)
        forked = fork(tape, AGENT, HelpDeskEnvironment(), None, at=len(tape.steps) - 1, edit=words)
        assert forked.success == (closing in right), words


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
    manual = (ROOT / "docs/how-to/record-an-agent.md").read_text()
    monkeypatch.chdir(tmp_path)
    names = {}
    exec("\n".join(re.findall(r"```python\n(.*?)```", manual, re.DOTALL)), names)
    names["test_the_agent_still_does_what_it_did"]()
    assert (names["tape"].success, names["resumed"].success, names["forked"].success) == (True, True, False)
