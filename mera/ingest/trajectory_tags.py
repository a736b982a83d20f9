"""The tagged form of a trajectory, in which one model says all that a team said.

    <plan>Look it up.</plan><tool>price {"item":"lamp"}</tool><observation>35</observation><answer>35</answer>

A tag inside a step's text is written with `&lt;`, so no text can end its step or begin another.
"""

import json
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Literal, cast, get_args

from mera.core.chat import MalformedError, Reply, ToolCall

Tag = Literal["think", "plan", "tool", "observation", "reflection", "double_check", "answer"]
ACTIONS = ("tool", "answer")
"""Each ends a turn of the model's. Only the runtime says what comes of it."""
MAX_STEPS = 4000
TAGGED_NODE = "tagged"
"""The lake's `node` for a call that was read from this form. Its `reasoning_content` holds the turn's other steps."""

_PAPER_TOOLS = {"web_search": "query", "wiki_search": "query", "crawl_page": "urls", "code": "code"}
"""The paper has a tag for each tool, which holds its one argument."""
_NAMES = "|".join([*get_args(Tag), *_PAPER_TOOLS, "suggested_answer"])
_OPENING = re.compile(rf"\s*<({_NAMES})>")
_ANY_TAG = re.compile(rf"</?(?:{_NAMES})>")
_TO_ESCAPE = re.compile(rf"(?:<|&((?:amp;)*lt;))(?=/?(?:{_NAMES})>)")
_ESCAPED = re.compile(rf"&(?:lt;|amp;((?:amp;)*lt;))(?=/?(?:{_NAMES})>)")


@dataclass(frozen=True)
class Tagged:
    tag: Tag
    text: str
    by: str = field(default="", compare=False)
    """The agent that took the step, where that is known. It is not written."""

    @classmethod
    def calling(cls, call: ToolCall, by: str = "") -> "Tagged":
        # The standard parser, since orjson would round an integer past 64 bits.
        arguments = json.loads(call.arguments.strip() or "{}") if call.parsed is not None else call.arguments
        return cls("tool", f"{call.name} {json.dumps(arguments, ensure_ascii=False, separators=(',', ':'))}", by)

    @property
    def reply(self) -> Reply:
        """What an action does."""
        name, _, arguments = self.text.strip().partition(" ")
        return Reply(tool_calls=(ToolCall(name, arguments or "{}"),)) if self.tag == "tool" else Reply(self.text)


def escape(text: str) -> str:
    return _TO_ESCAPE.sub(lambda found: f"&amp;{found[1]}" if found[1] else "&lt;", text)


def write_steps(steps: Iterable[Tagged]) -> str:
    return "".join(f"<{step.tag}>{escape(step.text)}</{step.tag}>" for step in steps)


def opens_with_tag(text: str) -> bool:
    return _OPENING.match(text) is not None


def has_action_tag(text: str) -> bool:
    return any(f"<{name}>" in text for name in (*ACTIONS, *_PAPER_TOOLS))


def read_steps(text: str) -> list[Tagged]:
    """Raises MalformedError. Each action but the last must be followed by its observation, and nothing else may be."""
    steps: list[Tagged] = []
    for number, (name, body) in enumerate(_pieces(text), 1):
        if number > MAX_STEPS:
            raise MalformedError(f"over the limit of {MAX_STEPS:,} steps a trajectory")
        step, awaited = _step(name, body), bool(steps) and steps[-1].tag in ACTIONS
        if awaited and step.tag != "observation":
            raise MalformedError(f"step {number} is <{name}>, but an <observation> must follow the <{steps[-1].tag}>")
        if step.tag == "observation" and not awaited:
            raise MalformedError(f"step {number} is an <observation>, but no <tool> or <answer> comes just before it")
        if any(not call.name or call.parsed is None for call in step.reply.tool_calls):
            raise MalformedError(f"step {number} is a <tool>, which must hold a name, a space and a JSON object")
        steps.append(step)
    return steps


def turns_of(steps: Iterable[Tagged]) -> Iterator[tuple[list[Tagged], Tagged | None]]:
    """The model's steps up to each action, with the observation that follows. Thoughts after the last are left out."""
    turn: list[Tagged] = []
    for step in steps:
        if step.tag == "observation":
            yield turn, step
            turn = []
        else:
            turn.append(step)
    if turn and turn[-1].tag in ACTIONS:
        yield turn, None


def _pieces(text: str) -> Iterator[tuple[str, str]]:
    at = 0
    while opening := _OPENING.match(text, at):
        name, end = opening[1], text.find(f"</{opening[1]}>", opening.end())
        # One that is opened again was never closed, and would swallow the observations in between.
        if end < 0 or f"<{name}>" in (body := text[opening.end() : end]):
            raise MalformedError(f"the <{name}> at character {opening.start(1) - 1:,} has no </{name}>")
        # The model would learn to write it, and an observation that it writes is a forgery.
        if name != "observation" and (inner := _ANY_TAG.search(body)):
            place = opening.end() + inner.start()
            raise MalformedError(f"the {inner[0]} at character {place:,} is inside a <{name}>, so its < must be &lt;")
        yield name, _ESCAPED.sub(lambda found: f"&{found[1]}" if found[1] else "<", body)
        at = end + len(f"</{name}>")
    if rest := text[at:].strip():
        raise MalformedError(f"{rest[:30]!r} at character {at:,} is outside the tags that docs/concepts/chain.md lists")


def _step(name: str, body: str) -> Tagged:
    if name in _PAPER_TOOLS:
        return Tagged.calling(ToolCall(name, json.dumps({_PAPER_TOOLS[name]: body.strip()})))
    return Tagged("think" if name == "suggested_answer" else cast(Tag, name), body)
