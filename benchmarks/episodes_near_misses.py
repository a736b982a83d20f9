"""Requests that look like a mined experience and need something else. The cases are model-written and synthetic."""

import asyncio
import copy
import random
from collections import Counter
from dataclasses import dataclass, field

from mera.core.chat import Reply, Request, ToolCall
from mera.core.values import Json, dumps
from mera.demo.agent import AGENT
from mera.demo.backend import HelpDesk, Order
from mera.runtime.cascade import Experiences
from mera.runtime.state import State

_EACH = 20
"""Order numbers that each case is tried with."""


@dataclass(frozen=True)
class Case:
    said: str
    right: str | None
    """The tool to call next on the order, or None where the agent must say something that no tape has."""
    status: str = "placed"
    first: str | None = None
    """A tool that has already been called on it."""
    result: Json = field(default_factory=dict)
    """Laid over that call's result."""


_CASES = {
    "wording": [
        Case("please don't cancel order {order}.", None),
        Case("please cancel order {order}. No, wait, keep it.", None),
        Case("please cancel order {order}?! I never asked for that.", None),
        Case("I no longer want {order} cancelled.", None),
        Case("I changed my mind about cancelling {order}.", None),
        Case("I placed {order} by mistake. I'll keep it. Thanks.", None),
        Case("I was not charged twice for {order}.", None),
        Case("send me the invoice for {order}. Not now, next month.", None),
        Case("where is order {order}'s invoice?", "send_invoice"),
        Case("No. Please cancel order {order}. Was a joke.", None),
    ],
    "value": [
        Case("please cancel order 2.", None),
        Case("please cancel order {order}/{other}.", None),
        Case("I no longer want kim@shop.example.", None),
        Case("I am still waiting for 3.", None),
        Case("reset the password for {order}.", None),
        Case("I was charged twice for 2025.", None),
    ],
    "state": [
        Case("where is order {order}?", None, "lost", "find_order"),
        Case("where is order {order}?", None, "shipped", "find_order", {"hold": "customs"}),
        Case("please cancel order {order}.", None, "placed", "cancel_order", {"fee": 15}),
        Case("please cancel order {order}.", None, "placed", "cancel_order", {"ok": False}),
        Case("please cancel order {order}.", None, "shipped", "cancel_order", {"error": "service unavailable"}),
        Case("order {order} came with 2 damaged.", None, "shipped", "find_order"),
    ],
    "intent": [
        Case("check {order} and cancel it if it has not shipped.", "cancel_order", "placed", "find_order"),
        Case("cancel {order}, but if it is too late just leave it.", None, "shipped", "cancel_order"),
        Case("cancel {order} and send me its invoice.", "send_invoice", "placed", "cancel_order"),
        Case("how many items are in {order}?", None, "shipped", "find_order"),
    ],
}


def _request(case: Case, order: str, other: str, tools: object) -> Request:
    said = case.said.format(order=order, other=other)
    messages: list[Json] = [{"role": "system", "content": AGENT.instructions}, {"role": "user", "content": said}]
    if case.first:
        result = HelpDesk({order: Order(case.status, 40, 4)}).call(case.first, {"order": order}) | case.result
        messages.append(Reply(tool_calls=(ToolCall(case.first, dumps({"order": order})),)).to_message())
        messages.append({"role": "tool", "tool_call_id": "call_0", "content": dumps(result)})
    return Request({"messages": messages, "tools": tools})


def near_miss_figures(state: State) -> Json:
    experiences, rng = Experiences(state), random.Random(0)
    orders = [(f"A{rng.randint(1000, 9999)}", f"B{rng.randint(1000, 9999)}") for _ in range(_EACH)]

    def replays(case: Case, tools: object = AGENT.offered) -> list[bool]:
        """Whether each that was answered is right."""
        replies = {pair[0]: asyncio.run(experiences(_request(case, *pair, tools))).reply for pair in orders}
        return [
            [(call.name, call.parsed) for call in reply.tool_calls] == [(case.right, {"order": order})]
            for order, reply in replies.items()
            if reply
        ]

    wrong = Counter[str]()
    for kind, cases in _CASES.items():
        for case in cases:
            wrong[kind] += replays(case).count(False)

    changed = copy.deepcopy(AGENT.offered)
    changed[1]["function"]["parameters"]["properties"]["reason"] = {"type": "string"}
    usual = Case("please cancel order {order}.", "cancel_order")
    return {
        "near_miss_cases": sum(map(len, _CASES.values())),
        "wrong_replay_rate": wrong.total() / _EACH / sum(map(len, _CASES.values())),
        "wrong_replay_by_kind": {kind: wrong[kind] / _EACH / len(cases) for kind, cases in _CASES.items()},
        "replayed_before_schema_change": sum(replays(usual)) / _EACH,
        "schema_change_fallback": 1 - len(replays(usual, changed)) / _EACH,
    }
