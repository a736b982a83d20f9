"""The help desk's agent, and a script that stands in for its teacher. The script follows the system prompt."""

import re
from dataclasses import dataclass

from mera.core.chat import Reply, Request, ToolCall, text_of
from mera.core.values import Json, dumps, parse_container
from mera.demo.backend import REFUND_LIMIT, TOOLS
from mera.demo.customer import YES, Need
from mera.episodes import Agent

SYSTEM_PROMPT = f"""\
You are the help desk of an online shop. Use one tool at a time, then tell the customer what happened.
- To say where an order is, look it up.
- To cancel, call cancel_order. If it is too late, escalate to returns.
- For damaged items, look the order up and refund the unit price of each, less a 10% handling fee, rounded down.
- Before a refund, state the amount and ask. Refund only after a yes.
- Refunds over {REFUND_LIMIT} dollars go to billing, and so do disputed charges.
- If someone else may have used an account, escalate to security."""

AGENT = Agent("help-desk", SYSTEM_PROMPT, TOOLS)


def refund_for(price: int, damaged: int) -> int:
    return price * damaged * 9 // 10


def scripted_reply(need: Need, request: Request) -> Reply:
    """The first thing that is still to do, whoever made the earlier moves and however well."""
    past = _Past.of(request)
    if need.kind in ("billing", "security"):
        return _escalate(past, need.kind)
    if need.kind == "password":
        if past.result("reset_password", user=need.user) is None:
            return _call("reset_password", user=need.user)
        return Reply(f"A reset link is on its way to the address on file for {need.user}.")

    tool = {"cancel": "cancel_order", "invoice": "send_invoice"}.get(need.kind, "find_order")
    result = past.result(tool, order=need.order)
    if result is None:
        return _call(tool, order=need.order)
    if result.get("error") == "no such order":
        return Reply(f"I can't find order {need.order}. Could you check the number?")
    if need.kind == "cancel":
        cancelled = Reply(f"Order {need.order} is cancelled, at no charge.")
        return _escalate(past, "returns") if "error" in result else cancelled
    if need.kind == "invoice":
        return Reply(f"I have sent you the invoice for order {need.order}.")
    if need.kind == "status" and "status" in result:
        return Reply(f"Our records show order {need.order} as {result['status']}.")
    if need.kind == "damage" and isinstance(result.get("price"), int):
        return _refund(past, need, refund_for(result["price"], need.damaged))
    return Reply(f"I can't look up order {need.order} just now. Please try again later.")


def _refund(past: "_Past", need: Need, amount: int) -> Reply:
    for tool, arguments, result in past.calls:
        if tool == "refund" and "error" not in result:
            return Reply(f"I am sorry about the damage. {arguments['amount']} dollars are on their way back to you.")
    if amount > REFUND_LIMIT or past.result("refund", order=need.order, amount=amount) is not None:
        return _escalate(past, "billing")
    if not re.search(rf"\b{amount}\b", past.asked):
        return Reply(f"I can refund {amount} dollars for order {need.order}. Shall I go ahead?")
    if past.answer in YES:
        return _call("refund", order=need.order, amount=amount)
    return Reply("Understood. I have not made a refund.")


def _escalate(past: "_Past", team: str) -> Reply:
    if past.result("escalate", team=team) is None:
        return _call("escalate", team=team)
    return Reply(f"I have passed this to our {team} team, who will write to you today.")


def _call(tool: str, **arguments: str | int) -> Reply:
    return Reply(tool_calls=(ToolCall(tool, dumps(arguments)),))


@dataclass
class _Past:
    calls: list[tuple[str, Json, Json]]
    """Each tool, with its arguments and its result."""
    asked: str = ""
    """The agent's last words to the customer."""
    answer: str = ""

    @classmethod
    def of(cls, request: Request) -> "_Past":
        past = cls([])
        waiting: list[ToolCall] = []
        for message in request.conversation:
            if message["role"] == "assistant":
                waiting = [*Reply.from_message(message).tool_calls]
                past.asked = past.asked if waiting else text_of(message)
            elif message["role"] == "user":
                past.answer = text_of(message)
            elif waiting:
                call, result = waiting.pop(0), parse_container(text_of(message))
                past.calls.append((call.name, call.parsed or {}, result if isinstance(result, dict) else {}))
        return past

    def result(self, tool: str, **arguments: str | int) -> Json | None:
        """Of the first such call. A second cancellation fails only because the first worked."""
        return next((result for name, given, result in self.calls if (name, given) == (tool, arguments)), None)
