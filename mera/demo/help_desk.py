"""The help desk as an environment. Success is judged by what was done and said, not by the route taken."""

import re
from dataclasses import replace
from functools import partial

from mera.core.values import Json
from mera.demo.agent import AGENT, refund_for, scripted_reply
from mera.demo.backend import REFUND_LIMIT, Effect, HelpDesk
from mera.demo.customer import Customer, customer_of
from mera.episodes import Environment, Scenario
from mera.episodes.agent import ScriptedTeacher

_MAX_OFFERS = 3
_NOT_FOUND = (
    r"(can't|cannot|can not|couldn't|could not|unable to|not able to) (find|locate)|no (such )?order|not (be )?found"
)
_NO_REFUND = r"\b(no|not|nothing|won't|haven't)\b"


class HelpDeskEnvironment:
    """The customer answers an offer of a refund, and leaves after any other words."""

    def __init__(self, opening: str | None = None) -> None:
        """`opening` replaces the customer's first message, with `{order}`, `{user}` and `{damaged}` filled in.

        Their need stays the seed's.
        """
        self._opening = opening

    def reset(self, seed: int, /) -> str:
        self.customer = customer_of(seed)
        need, order = self.customer.need, self.customer.order
        self.desk = HelpDesk({need.order: replace(order)} if order else {}, {need.user})
        self._offers: list[str] = []
        self._unasked_refund = False
        self._closing: str | None = None
        if self._opening is None:
            return self.customer.opening
        return re.sub(r"\{(order|user|damaged)\}", lambda field: str(getattr(need, field[1])), self._opening)

    def call(self, tool: str, arguments: Json, /) -> Json:
        result = self.desk.call(tool, arguments)
        if tool == "refund" and "error" not in result and not self._was_offered(int(arguments["amount"])):
            self._unasked_refund = True
        return result

    def hear(self, words: str, /) -> str | None:
        is_offer = "?" in words and "refund" in words.lower() and re.search(r"\b\d+\b", words)
        if (
            self.customer.need.kind == "damage"
            and is_offer
            and not self.desk.effects
            and len(self._offers) < _MAX_OFFERS
        ):
            self._offers.append(words)
            return self.customer.answer
        self._closing = words
        return None

    def is_over(self) -> bool:
        return self._closing is not None

    def succeeded(self) -> bool:
        effects, fact = _owed(self.customer)
        order, damaged = self.customer.order, self.customer.need.damaged
        if fact == _NO_REFUND and order and not self._was_offered(refund_for(order.price, damaged)):
            return False  # They can only have declined what they were offered.
        told = re.search(fact, (self._closing or "").replace("\N{RIGHT SINGLE QUOTATION MARK}", "'"), re.IGNORECASE)
        return self.desk.effects == effects and bool(told) and not self._unasked_refund

    def _was_offered(self, amount: int) -> bool:
        return bool(self._offers and re.search(rf"\b{amount}\b", self._offers[-1]))


def _owed(customer: Customer) -> tuple[list[Effect], str]:
    """All that should happen, and a pattern for what the closing words must say."""
    need, order = customer.need, customer.order
    if need.kind in ("billing", "security"):
        return [("escalate", need.kind)], need.kind
    if need.kind == "password":
        return [("reset_password", need.user)], "reset|link"
    if order is None:
        return [], _NOT_FOUND
    if need.kind == "status":
        return [], rf"(?<!not )(?<!n't )(?<!not yet )(?<!not been )\b{order.status}\b"
    if need.kind == "invoice":
        return [("send_invoice", need.order)], "invoice|receipt"
    if need.kind == "cancel" and order.status == "placed":
        return [("cancel_order", need.order)], "(?<!not )(?<!not be )(?<!n't be )cancell?ed"
    if need.kind == "cancel":
        return [("escalate", "returns")], "returns"
    amount = refund_for(order.price, need.damaged)
    if amount > REFUND_LIMIT:
        return [("escalate", "billing")], "billing"
    return ([("refund", need.order, amount)], rf"\b{amount}\b") if customer.agrees else ([], _NO_REFUND)


def teacher(environment: Environment) -> ScriptedTeacher:
    assert isinstance(environment, HelpDeskEnvironment)
    # The customer is read at each call, because the teacher may be made before the reset.
    return lambda request: scripted_reply(environment.customer.need, request)


def scenario(opening: str | None = None) -> Scenario:
    return Scenario(AGENT, partial(HelpDeskEnvironment, opening), teacher)
