"""The student's view of a request. Training, replay and serving all call this."""

from collections.abc import Sequence
from itertools import groupby

from mera.core.chat import Reply, Request, text_of
from mera.core.values import Json
from mera.models.answers import compact, write_answer
from mera.models.protocol import Chat, Turn

RENDERING = 1
"""Pinned in each state. A change to this module, `answers` or `tokens` that alters a prompt needs a new one."""


def render(request: Request, skill_text: str, slot_values: Sequence[str]) -> Chat:
    """The skill, then what varies in the instructions, then the conversation.

    The fixed instructions and the tool list are left out. They are the same on every call of a signature,
    so the adapter learns their effect without paying for their tokens.
    """
    system = "\n".join([skill_text, *(f"Context: {value}" for value in slot_values)])
    turns = [_turn(request, message) for message in request.conversation]
    # Chat templates differ over tool roles, but all accept a user and an assistant taking turns.
    if not turns or turns[0].role != "user":
        turns.insert(0, Turn("user", "(start)"))
    if turns[-1].role != "user":
        turns.append(Turn("user", "(continue)"))
    merged = (Turn(role, "\n".join(t.text for t in run)) for role, run in groupby(turns, lambda t: t.role))
    return (Turn("system", system, request), *merged)


def _turn(request: Request, message: Json) -> Turn:
    role = message["role"]
    if role == "assistant":
        return Turn("assistant", write_answer(request, Reply.from_message(message)))
    if role == "user":
        return Turn("user", text_of(message))
    return Turn("user", f"[{role}] {compact(text_of(message))}")
