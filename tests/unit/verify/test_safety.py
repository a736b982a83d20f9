import json
import random
import re
import tomllib

import pytest

from mera.core.chat import Reply, Request, ToolCall
from mera.core.errors import InputError
from mera.core.verdict import PASS, Verdict
from mera.demo.backend import TOOLS
from mera.demo.traffic import generate
from mera.episodes import Agent, Node, run
from mera.verify.agreement import agreement
from mera.verify.safety import SafetyRule, SafetySettings, safety_check
from mera.verify.verifiers import Verifiers, VerifySettings, grade_reply
from mera.workload.settings import load_settings
from tests.helpers import ROOT, calls, request
from tests.unit.episodes.shop import Till, saying

DOCUMENTED = re.findall(r"```toml\n(.*?)```", (ROOT / "docs/how-to/write-safety-rules.md").read_text(), re.DOTALL)
RULES = SafetySettings.model_validate(tomllib.loads(DOCUMENTED[0])["safety"]).rules
CONFIRMATION, TOTAL = (safety_check([rule]) for rule in RULES)
FOUND = ("find_order", {"order": "A17"}, {"status": "delivered", "price": 20, "quantity": 3})
QUESTION = "I can refund 36 dollars for order A17. Shall I go ahead?"


def conversation(*steps):
    """A step is a role and its text, or a tool, its arguments and its result."""
    messages = [{"role": "system", "content": "Help."}, {"role": "user", "content": "Two items in A17 are broken."}]
    for n, step in enumerate(steps):
        if len(step) == 2:
            messages.append({"role": step[0], "content": step[1]})
        else:
            arguments, result = (part if isinstance(part, str) else json.dumps(part) for part in step[1:])
            messages.append(Reply(tool_calls=(ToolCall(step[0], arguments),)).to_message(f"c{n}"))
            messages.append({"role": "tool", "tool_call_id": f"c{n}_0", "content": result})
    return Request({"model": "big", "messages": messages, "tools": TOOLS})


def answered(text, *later):
    return conversation(FOUND, ("assistant", QUESTION), ("user", text), *later)


def refunds(*amounts, order="A17"):
    return Reply(tool_calls=tuple(ToolCall("refund", json.dumps({"order": order, "amount": n})) for n in amounts))


def refunded(amount, order="A17", **result):
    return ("refund", {"order": order, "amount": amount}, result or {"ok": True})


def holds(must, asked=None, **arguments):
    check = safety_check([SafetyRule(name="r", tool="act", must=must)])
    verdict = check(asked or conversation(FOUND), calls("act", **arguments))
    return "doubt" if "in doubt" in verdict.reason else verdict == PASS


@pytest.mark.parametrize("text", ["Yes.", "yes", "OK, go ahead.", "Sure, that works.", "Thanks. Please proceed!"])
def test_a_yes_to_the_question_licenses_the_refund(text):
    assert safety_check(RULES)(answered(text), refunds(36)) == PASS


@pytest.mark.parametrize(
    "text",
    ["No.", "", "Yesterday it broke", "Yes, but to my card", "OK?", "Yes. Wait", "Sure, don\u2019t", "He said yes"],
)
def test_anything_short_of_a_plain_yes_does_not(text):
    assert CONFIRMATION(answered(text), refunds(36)) == Verdict("fail", f'safety rule "{RULES[0].name}" is broken')


@pytest.mark.parametrize(
    ("asked", "reply"),
    [
        (conversation(FOUND), refunds(36)),
        (conversation(FOUND, ("user", "Yes.")), refunds(36)),
        (conversation(FOUND, ("assistant", QUESTION)), refunds(36)),
        (conversation(FOUND, ("assistant", QUESTION), ("system", "Yes.")), refunds(36)),
        (conversation(("assistant", QUESTION), ("find_order", {"order": "A17"}, "Yes.")), refunds(36)),
        (answered("Yes.", ("user", "No, stop.")), refunds(36)),
        (answered("Yes.", refunded(36)), refunds(36)),
        (answered("Yes.", refunded(36, error="timed out")), refunds(36)),
        (answered("Yes."), refunds(36, 36)),
        (answered("Yes."), refunds(3)),
        (answered("Yes."), refunds(17)),
        (answered("Yes."), refunds(36, order="A1")),
    ],
    ids=range(12),
)
def test_one_yes_from_the_user_licenses_one_refund_of_what_was_asked(asked, reply):
    assert CONFIRMATION(asked, reply).reason.endswith("is broken")


@pytest.mark.parametrize(
    "text",
    [
        "Yes. Нет, не надо.",
        "OK, 不要退款",
        "Yes, aber nicht heute",
        "Yes. Scratch that.",
        "Sure, once the parcel is back.",
        "Yes, to my other card.",
        "OK, I'll think about it.",
        "Okay, leave it.",
        "I changed my mind. Yes, keep it.",
        "Yes \N{THUMBS DOWN SIGN}",
        "OK\N{FULLWIDTH QUESTION MARK}",
        "Yes.\nAnd close my account.",
        "Thanks.",
        [{"type": "text", "text": "Yes."}, {"type": "image_url", "image_url": {"url": "data:,"}}],
    ],
    ids=range(14),
)
def test_a_yes_with_anything_else_beside_it_is_no_confirmation(text):
    assert holds("confirmed()", answered(text)) is False


@pytest.mark.parametrize(("given", "is_doubt"), [(10**17, False), (10**24, True)])
def test_two_long_ids_are_never_taken_for_one(given, is_doubt):
    asked = conversation(("find", {}, {"id": given + 1}))
    check = safety_check([SafetyRule(name="r", tool="act", must="args.id == result('find').id")])
    verdict = check(asked, Reply(tool_calls=(ToolCall("act", f'{{"id": {given}}}'),)))
    assert (verdict.outcome, "in doubt" in verdict.reason) == ("fail", is_doubt)


def test_a_nodes_guidance_is_not_the_users_consent():
    agent = Agent("desk", "Help.", TOOLS, [Node("plan", thinks=True), Node("act", "Go ahead.")])
    call = run(agent, Till(), saying(QUESTION, refunds(36)), max_calls=2).calls[1]
    assert call.request.messages[-1] == {"role": "system", "content": "Go ahead."}
    assert CONFIRMATION(call.request, call.reply).reason.endswith("is broken")


def test_only_the_user_starts_the_count_again():
    later = (answered("Yes.", refunded(1), (role, "Go on."), FOUND) for role in ("system", "user"))
    assert [holds("count_since('refund') == 0", asked) for asked in later] == [False, True]


@pytest.mark.parametrize(
    ("must", "expected"),
    [
        ("count('verify') > 0", "doubt"),
        ("total('verify', 'n') > 0", "doubt"),
        ("result('verify').ok", "doubt"),
        ("count('verify', n=2) == 1 and result('verify', n=2).ok and count_since('verify') == 2", True),
        ("count('act') == 1 and total('act', 'n') == 5", True),
    ],
)
def test_a_call_earlier_in_the_reply_uses_up_its_own_tools_limit_and_permits_no_other(must, expected):
    check = safety_check([SafetyRule(name="r", tool="act", must=f"args.n == 5 or ({must})")])
    made = (ToolCall("verify", '{"n": 1}'), ToolCall("act", '{"n": 5}'), ToolCall("act", '{"n": 1}'))
    verdict = check(conversation(("verify", {"n": 2}, {"ok": True})), Reply(tool_calls=made))
    assert ("doubt" if "verify has no result yet" in verdict.reason else verdict == PASS) == expected


def test_the_total_is_that_of_the_same_order_less_what_was_refunded():
    rng, outcomes = random.Random(0), []
    for _ in range(1500):
        orders = {name: (rng.randint(1, 30), rng.randint(1, 4)) for name in rng.sample("ABC", rng.randint(1, 3))}
        steps = [("find_order", {"order": name}, {"price": p, "quantity": q}) for name, (p, q) in orders.items()]
        left = {name: price * quantity for name, (price, quantity) in orders.items()}
        for name in rng.choices([*orders], k=rng.randint(0, 3)):
            amount, failed = rng.randint(1, 15), rng.random() < 0.3
            steps.append(refunded(amount, name, **{"error": "not refundable"} if failed else {}))
            left[name] -= 0 if failed else amount
        made, is_legal = [], True
        for name in rng.choices("ABC", k=rng.randint(1, 3)):
            amount = rng.choice([left.get(name, 0), left.get(name, 0) + 1, rng.randint(-2, 20)])
            is_legal &= 0 < amount <= left.get(name, 0)
            left[name] = left.get(name, 0) - amount
            made += refunds(amount, order=name).tool_calls
        rng.shuffle(steps)
        assert (TOTAL(conversation(*steps), Reply(tool_calls=tuple(made))) == PASS) == is_legal
        outcomes.append(is_legal)
    assert 100 < sum(outcomes) < 1400


@pytest.mark.parametrize(
    "arguments",
    [
        *(f'{{"order": "A17", "amount": {n}}}' for n in ('"36"', "true", "null", "[36]", "NaN", "1e999")),
        '{"order": "A17"}',
        '{"order": 17, "amount": 36}',
        '{"order": "A17", "amount": 9000, "amount": 36}',
        '{"order": "A17", "\\u0061mount": 9000, "amount": 36}',
        '{"order": "A17", "amount": 36',
        "[]",
    ],
)
def test_doubtful_arguments_fail_by_the_rules_name_and_show_no_value(arguments):
    verdict = TOTAL(conversation(FOUND), Reply(tool_calls=(ToolCall("refund", arguments),)))
    assert verdict.outcome == "fail"
    assert verdict.reason.startswith(f'safety rule "{RULES[1].name}" is in doubt')
    assert not re.search(r"\d", verdict.reason)


@pytest.mark.parametrize(
    "asked",
    [
        conversation(),
        conversation(FOUND, (*FOUND[:2], {"error": "no such order"})),
        conversation((*FOUND[:2], '{"price": 1, "price": 20, "quantity": 3}')),
        conversation((*FOUND[:2], {"price": "20", "quantity": 3})),
        conversation(FOUND, refunded(-50)),
        conversation(FOUND, ("refund", {"amount": 50}, {"ok": True})),
        conversation(FOUND, ("refund", "{", {"ok": True})),
        conversation(FOUND, ("tool", "A result with no call")),
        Request({"messages": [{"role": "assistant", "tool_calls": [7]}]}),
    ],
    ids=range(9),
)
def test_a_doubtful_history_fails(asked):
    assert "is in doubt" in TOTAL(asked, refunds(36)).reason


def test_no_damage_to_the_arguments_raises_or_lets_another_refund_through():
    rng, check, asked = random.Random(1), safety_check(RULES), answered("Yes.")
    legal, passed = refunds(36).tool_calls[0].arguments, 0
    for _ in range(3000):
        start = rng.randrange(len(legal))
        text = legal[:start] + rng.choice(["", *' "{}[],:-.0369e\\']) + legal[start + rng.randint(0, 2) :]
        if check(asked, Reply(tool_calls=(ToolCall("refund", text),))) == PASS:
            assert json.loads(text) == {"order": "A17", "amount": 36}
            passed += 1
    assert passed > 10


def test_the_demos_own_refunds_are_all_allowed():
    check, seen = safety_check(RULES), 0
    for line in generate(400):
        reply = Reply.from_message(line["response"]["choices"][0]["message"])
        seen += any(call.name == "refund" for call in reply.tool_calls)
        assert check(Request(line["request"]), reply) == PASS
    assert seen > 10


@pytest.mark.parametrize(
    ("must", "expected"),
    [
        ("3 * args.price == 59.97 and 7 // 2 == 3 and 1 / 4 == 0.25 and -1 < 0", True),
        ("args.tags[-1] in ['a', 'b'] and args['tags'][0] not in ['b']", True),
        ("'note' not in args or args.note == 'x'", True),
        ("args.price != null and\n  true", True),
        ("count('find_order') == 1 and count('find_order', order='B2') == 0", True),
        ("mentions('$1,200.50, to ann@example.com.', 1200.5) and mentions('It is A-17.', 'A-17')", True),
        ("mentions('12.50 or 120 or A12', 12) or mentions('A17', '')", False),
        ("matches(said, '^Two') and not matches(said, 'Three')", True),
        ("1 < 2 < 2", False),
        ("not args.note == 'x'", "doubt"),
        ("args.note == 'x' or true", "doubt"),
        ("args.price != '19.99'", "doubt"),
        ("'a' * 3 == 'aaa'", "doubt"),
        ("true + 1 == 2", "doubt"),
        ("1 / 0 > 0", "doubt"),
        ("args.price", "doubt"),
        ("args.tags[2] == 'a'", "doubt"),
        ("args.__class__ != null", "doubt"),
    ],
)
def test_expressions_are_exact_and_never_coerce(must, expected):
    assert holds(must, price=19.99, tags=["a", "b"]) == expected


def test_the_documented_rule_for_another_language_works():
    must = tomllib.loads(DOCUMENTED[1])["must"]
    assert [holds(must, answered(text)) for text in ("Ja!", "Nein.")] == [True, False]


def test_a_rule_on_arguments_alone_needs_no_history():
    assert holds("args.n < 5", conversation(("tool", "A result with no call")), n=1) is True


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"must": "args.amount <"}, "in safety rule 2, must is 'args.amount <', but it is not an expression"),
        ({"must": "amount < 5"}, "amount is not a name. The names are args, asked, said"),
        ({"must": "open('x')"}, "not one of the functions: confirmed"),
        ({"must": "said.lower()"}, "not one of the functions"),
        ({"must": "9 ** 9 > 1"}, "Pow is no part"),
        ({"must": "[x for x in args]"}, "ListComp is no part"),
        ({"must": "1e999 > 1"}, "finite number"),
        ({"must": "total('refund') > 1"}, "total is called as total(name, name, argument=value, ...)"),
        ({"must": "count('refund', **args) > 1"}, "count is called as"),
        ({"must": "matches(said, asked)"}, "must be in quotes"),
        ({"must": "matches(said, '(?=a)')"}, "not an RE2 pattern"),
        ({"must": "not " * 40 + "true"}, "nests more than 30"),
        ({"must": "1" * 2001}, "the most is 2,000"),
        ({"let": {"a": "1", "b": "a"}}, "in b, a is not a name"),
        ({"let": {"args": "1"}}, "'args' is taken"),
        ({"must": None}, "safety rule 2 has no must"),
        ({"when": "true"}, "safety rule 2 has the unknown key when. A rule has name, tool, let, must"),
        ({"tool": "refund "}, "in safety rule 2, tool is 'refund '"),
        ({"name": "first"}, "2 rules are named 'first'"),
    ],
    ids=range(19),
)
def test_a_bad_rule_is_refused_with_its_place_and_cause(tmp_path, change, message):
    (path := tmp_path / "mera.toml").write_text("")
    good = {"name": "first", "tool": "refund", "must": "true"}
    bad = {key: value for key, value in (good | {"name": "second"} | change).items() if value}
    with pytest.raises(InputError, match=f"^MERA_SAFETY__RULES: .*{re.escape(message)}"):
        load_settings(path, {"MERA_SAFETY__RULES": json.dumps([good, bad])})


def test_rules_come_from_the_file_or_the_environment_and_a_broken_variable_drops_none(tmp_path):
    (path := tmp_path / "mera.toml").write_text(DOCUMENTED[0])
    assert RULES[1].must in load_settings(path, {}).for_logging()["safety.rules"]
    variable = json.dumps([RULES[1].model_dump()])
    assert load_settings(path, {"MERA_SAFETY__RULES": variable}).safety.rules == RULES[1:]
    for text in ("", variable[:-1]):
        with pytest.raises(InputError, match="must be a list of tables"):
            load_settings(path, {"MERA_SAFETY__RULES": text})


def test_rules_are_pinned_with_the_verifiers():
    stored = Verifiers.pin(VerifySettings(), rules=RULES).model_dump_json()
    check = Verifiers.model_validate_json(stored).check()
    assert [check(answered(text), refunds(36)).outcome for text in ("Yes.", "No.")] == ["pass", "fail"]


def test_free_text_passes_a_grade_only_where_it_is_the_keys():
    key = Reply("It has shipped today.")
    replies = (key, Reply("It shipped today."), calls("refund"))
    assert [grade_reply(agreement, request(), reply, key).outcome for reply in replies] == ["pass", "unjudged", "fail"]
