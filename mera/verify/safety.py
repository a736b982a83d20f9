"""The safety rules that a user declares: what must hold before a tool may be called."""

import ast
import keyword
from collections import Counter
from collections.abc import Sequence
from typing import Any, Literal

from pydantic import Field, ValidationInfo, field_validator

from mera.core.chat import Reply, Request
from mera.core.stored import Record
from mera.core.verdict import PASS, Check, Verdict
from mera.verify.safety_expressions import DoubtError, evaluate, parse, truth
from mera.verify.safety_facts import FORMS, NAMES, Conversation, Facts, arguments_of

MAX_RULES, MAX_LETS = 100, 20
BROKE = "safety rule"
"""How the reason of a failure begins."""


class SafetyRule(Record, frozen=True):
    name: str = Field(min_length=1, max_length=100, pattern=r"^[^\x00-\x1f\x7f]+$")
    tool: str = Field(pattern=r"^[\w.:/-]{1,128}$")
    let: dict[str, str] = Field({}, max_length=MAX_LETS)
    """Names for `must` to use. They can't use each other, so their order means nothing."""
    must: str

    def __hash__(self) -> int:
        return hash((self.name, self.tool, self.must))

    @field_validator("let")
    @classmethod
    def _lets_parse(cls, lets: dict[str, str]) -> dict[str, str]:
        for name, text in lets.items():
            is_taken = keyword.iskeyword(name) or name in (*NAMES, *FORMS, "true", "false", "null")
            if is_taken or not (name.isidentifier() and name.isascii()):
                raise ValueError(f"{name!r} is taken, or is not a name")
            try:
                parse(text, NAMES, FORMS)
            except ValueError as error:
                raise ValueError(f"in {name}, {error}") from None
        return lets

    @field_validator("must")
    @classmethod
    def _must_parses(cls, text: str, info: ValidationInfo) -> str:
        if "let" in info.data:  # Otherwise that was refused, and its names would be reported as unknown.
            parse(text, (*NAMES, *info.data["let"]), FORMS)
        return text


class SafetySettings(Record, frozen=True):
    rules: tuple[SafetyRule, ...] = Field(
        (),
        max_length=MAX_RULES,
        description="What must hold before a tool is called. See [safety](../how-to/write-safety-rules.md).",
    )
    teacher: Literal["flag", "block"] = Field(
        "flag", description="What the gateway does with a teacher's answer that breaks a rule: `flag` or `block`."
    )

    @field_validator("rules")
    @classmethod
    def _names_differ(cls, rules: tuple[SafetyRule, ...]) -> tuple[SafetyRule, ...]:
        for name, count in Counter(rule.name for rule in rules).items():
            if count > 1:
                raise ValueError(f"{count} rules are named {name!r}, and each needs a name of its own")
        return rules


class Rules:
    """A check. Its reason names the first rule that is broken or in doubt, and never a value."""

    def __init__(self, rules: Sequence[SafetyRule]) -> None:
        self._by_tool: dict[str, list[_Parsed]] = {}
        for rule in rules:
            self._by_tool.setdefault(rule.tool, []).append(_Parsed(rule))

    def bound(self, reply: Reply) -> bool:
        """Whether any rule has a say in it."""
        return any(call.name in self._by_tool for call in reply.tool_calls)

    def __call__(self, request: Request | None, reply: Reply, /) -> Verdict:
        """With no request the conversation is unknown, and a rule that needs it is in doubt."""
        conversation = Conversation(request)
        for index, call in enumerate(reply.tool_calls):
            for rule in self._by_tool.get(call.name, ()):
                try:
                    arguments_of(call)
                    if not rule.holds(Facts(conversation, call, reply.tool_calls[:index])):
                        return Verdict("fail", f'{BROKE} "{rule.name}" is broken')
                except Exception as error:  # Messages are the client's, in any shape. Other errors may quote them.
                    cause = error if isinstance(error, DoubtError) else "the conversation can't be read"
                    return Verdict("fail", f'{BROKE} "{rule.name}" is in doubt, as {cause}')
        return PASS


def safety_check(rules: Sequence[SafetyRule]) -> Check:
    return Rules(rules)


class _Parsed:
    def __init__(self, rule: SafetyRule) -> None:
        self.name = rule.name
        self._lets: dict[str, ast.expr] = {name: parse(text, NAMES, FORMS) for name, text in rule.let.items()}
        self._must = parse(rule.must, (*NAMES, *rule.let), FORMS)

    def holds(self, facts: Facts) -> bool:
        known: dict[str, Any] = {}

        def look_up(name: str) -> Any:
            if name not in known:
                known[name] = evaluate(self._lets[name], look_up) if name in self._lets else getattr(facts, name)
            return known[name]

        return truth(evaluate(self._must, look_up))
