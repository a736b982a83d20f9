"""Synthetic traffic: invented customers talk to the scripted agent, and each call is logged in OpenAI's form.

Refunds are the hard tail. Their amount takes arithmetic that a small student can't do.
"""

import random
from collections.abc import Iterator
from pathlib import Path

from mera.core.chat import Reply, ToolCall
from mera.core.stored import atomic
from mera.core.values import Json, dumps
from mera.demo.agent import SYSTEM_PROMPT, Need, handle
from mera.demo.backend import TOOLS, HelpDesk, Order

_START = 1_790_000_000
_OPENINGS = ("", "", "", "Hi, ", "Hello. ", "Hey, ", "Good morning. ", "Quick one: ")
_CLOSINGS = ("", "", "", " Thanks.", " Thank you!", " Please help.")
_NEEDS = {
    "status": (24, ("where is order {order}?", "has {order} shipped yet?", "any news on my order {order}?",
                    "I am still waiting for {order}.", "can you track {order} for me?")),
    "cancel": (20, ("please cancel order {order}.", "I no longer want {order}.", "I changed my mind about {order}.",
                    "I placed {order} by mistake.")),
    "invoice": (14, ("send me the invoice for {order}.", "I need a receipt for order {order}.",
                     "could I have the bill for {order}?")),
    "password": (16, ("I forgot my password, my login is {user}.", "{user} here, I can't sign in.",
                      "reset the password for {user}.", "my account {user} is locked.")),
    "billing": (7, ("I was charged twice for {order}.", "the price on {order} is not what I agreed to.")),
    "security": (6, ("someone else logged in as {user}.", "I think my account {user} was hacked.")),
    "damage": (13, ("{damaged} of the items in {order} arrived broken.", "order {order} came with {damaged} damaged.",
                    "{damaged} pieces from {order} are cracked, I want my money back.")),
}  # fmt: skip
_SYLLABLES = (
    "an",
    "bo",
    "cal",
    "dia",
    "el",
    "fin",
    "gus",
    "ida",
    "jo",
    "kim",
    "leo",
    "max",
    "nia",
    "ola",
    "sam",
)


def generate(tapes: int, seed: int = 0) -> Iterator[Json]:
    """Log records for that many conversations."""
    rng = random.Random(seed)
    for tape in range(tapes):
        yield from _conversation(f"synthetic-{seed}-{tape}", _START + 60 * tape, rng)


def write_traffic(path: Path, tapes: int, seed: int = 0) -> None:
    with atomic(path) as temporary:
        temporary.write_text("".join(dumps(record) + "\n" for record in generate(tapes, seed)), encoding="utf-8")


def _conversation(name: str, started: int, rng: random.Random) -> list[Json]:
    (kind,) = rng.choices(list(_NEEDS), [weight for weight, _ in _NEEDS.values()])
    status = "delivered" if kind == "damage" else rng.choice(("placed", "placed", "shipped", "delivered"))
    order = Order(status, price=rng.randint(11, 79), quantity=rng.randint(3, 6))
    need = Need(
        kind,
        order=f"{rng.choice('ABCD')}{rng.randint(1000, 9999)}",
        user=f"{rng.choice(_SYLLABLES)}{rng.choice(_SYLLABLES)}{rng.randint(10, 99)}",
        damaged=rng.randint(2, order.quantity),
    )
    mistyped = rng.random() < 0.04
    desk = HelpDesk({} if mistyped else {need.order: order}, {need.user})
    text = rng.choice(_OPENINGS) + rng.choice(_NEEDS[kind][1]).format(**vars(need)) + rng.choice(_CLOSINGS)
    messages: list[Json] = [{"role": "system", "content": SYSTEM_PROMPT}, {"role": "user", "content": text}]
    records: list[Json] = []

    def say(reply: Reply) -> Json:
        id = f"{name}-{len(records)}"
        message = reply.to_message(id)
        choice = {
            "index": 0,
            "message": message,
            "finish_reason": "tool_calls" if reply.tool_calls else "stop",
        }
        records.append(
            {
                "synthetic": True,
                "timestamp": started + len(records),
                "request": {"model": "synthetic-help-desk", "messages": [*messages], "tools": TOOLS},
                "response": {"id": id, "object": "chat.completion", "choices": [choice]},
            }
        )
        messages.append(message)
        return message

    def call(tool: str, arguments: Json) -> Json:
        (made,) = say(Reply(tool_calls=(ToolCall(tool, dumps(arguments)),)))["tool_calls"]
        result = desk.call(tool, arguments)
        messages.append({"role": "tool", "tool_call_id": made["id"], "content": dumps(result)})
        return result

    say(Reply(handle(need, call)))
    return records
