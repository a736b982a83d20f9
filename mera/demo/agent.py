"""A scripted agent that stands in for the teacher. It follows its system prompt, and calls the real back end."""

from collections.abc import Callable
from dataclasses import dataclass

from mera.core.values import Json
from mera.demo.backend import REFUND_LIMIT

SYSTEM_PROMPT = f"""\
You are the help desk of an online shop. Use one tool at a time, then tell the customer what happened.
- To say where an order is, look it up.
- To cancel, call cancel_order. If it is too late, escalate to returns.
- For damaged items, look the order up and refund the unit price of each, less a 10% handling fee, rounded down.
- Refunds over {REFUND_LIMIT} dollars go to billing, and so do disputed charges.
- If someone else may have used an account, escalate to security."""


@dataclass(frozen=True)
class Need:
    """What a customer wants. The scripted agent reads this, where a model would read their message."""

    kind: str
    order: str
    user: str
    damaged: int


def handle(need: Need, call: Callable[[str, Json], Json]) -> str:
    """Act through `call`, and return the closing message."""

    def escalate(team: str) -> str:
        call("escalate", {"team": team})
        return f"I have passed this to our {team} team, who will write to you today."

    if need.kind in ("billing", "security"):
        return escalate(need.kind)
    if need.kind == "password":
        call("reset_password", {"user": need.user})
        return f"A reset link is on its way to the address on file for {need.user}."

    tool = {"cancel": "cancel_order", "invoice": "send_invoice"}.get(need.kind, "find_order")
    result = call(tool, {"order": need.order})
    if result.get("error") == "no such order":
        return f"I can't find order {need.order}. Could you check the number?"
    if need.kind == "cancel":
        return escalate("returns") if "error" in result else f"Order {need.order} is cancelled, at no charge."
    if need.kind == "invoice":
        return f"I have sent you the invoice for order {need.order}."
    if need.kind == "status":
        return f"Our records show order {need.order} as {result['status']}."

    amount = result["price"] * need.damaged * 9 // 10
    if amount > REFUND_LIMIT:
        return escalate("billing")
    call("refund", {"order": need.order, "amount": amount})
    return f"I am sorry about the damage. {amount} dollars are on their way back to you."
