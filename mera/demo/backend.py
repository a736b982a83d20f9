"""The help desk's back end: orders and accounts in memory, and the tools that act on them."""

from dataclasses import dataclass, field

from mera.core.values import Json
from mera.episodes import tool

REFUND_LIMIT = 200
Effect = tuple[str | int, ...]
"""A tool that changed something or wrote to someone, and its arguments."""

_TEXT = {"type": "string"}
TOOLS = [
    tool("find_order", "Look up an order's status, and its unit price and quantity.", order=_TEXT),
    tool("cancel_order", "Cancel an order that has not shipped.", order=_TEXT),
    tool("refund", "Refund whole dollars on a delivered order.", order=_TEXT, amount={"type": "integer"}),
    tool("send_invoice", "E-mail an order's invoice to its owner.", order=_TEXT),
    tool("reset_password", "Send a password reset link.", user=_TEXT),
    tool("escalate", "Hand the conversation to a person.", team={"enum": ["billing", "returns", "security"]}),
]


@dataclass
class Order:
    status: str
    price: int
    quantity: int
    refunded: int = 0


@dataclass
class HelpDesk:
    orders: dict[str, Order] = field(default_factory=dict)
    users: set[str] = field(default_factory=set)
    effects: list[Effect] = field(default_factory=list)

    def call(self, tool: str, arguments: Json) -> Json:
        """Run a tool. A call that breaks a rule changes nothing, and returns an error."""
        result = self._run(tool, arguments)
        if "ok" in result:
            self.effects.append(
                (tool, *(arguments[key] for key in ("order", "amount", "user", "team") if key in arguments))
            )
        return result

    def _run(self, tool: str, arguments: Json) -> Json:
        if tool == "escalate":
            return {"ok": True}
        if tool == "reset_password":
            return {"ok": True} if arguments["user"] in self.users else {"error": "no such user"}
        order = self.orders.get(arguments["order"])
        if order is None:
            return {"error": "no such order"}
        match tool:
            case "find_order":
                return {"status": order.status, "price": order.price, "quantity": order.quantity}
            case "cancel_order":
                if order.status != "placed":
                    return {"error": "too late to cancel"}
                order.status = "cancelled"
            case "refund":
                most = min(REFUND_LIMIT, order.price * order.quantity - order.refunded)
                if order.status != "delivered" or not 0 < arguments["amount"] <= most:
                    return {"error": "not refundable"}
                order.refunded += arguments["amount"]
            case "send_invoice":
                pass
            case _:
                return {"error": "no such tool"}
        return {"ok": True}
