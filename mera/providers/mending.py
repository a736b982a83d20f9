"""Mend a chat request so that its provider takes it. Every chat call to a teacher goes through here.

Providers refuse turns that they did not write, and some refuse parameters that others take. The model's name says which
rules hold. An alias at a router says nothing, so a refusal that names a rule is acted on too.
"""

import hashlib
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from urllib.parse import urlsplit

from mera.core.chat import STUDENT_MARK
from mera.core.lenient_json import as_object, at, objects
from mera.core.values import Json

NO_SIGNATURE = "skip_thought_signature_validator"
"""Google's documented stand-in, for a call that Gemini did not make."""
NO_REASONING = " "
"""Kimi and some DeepSeek models take an empty text for a missing one."""
WANTS_THINKING = r"redacted_thinking|start with a thinking block"
_MOST_MODELS = 256
_NOT_THE_REQUESTS_FAULT = (401, 402, 403, 404, 408, 413, 429)

_GEMINI_3 = re.compile(r"gemini(?!-[12]\b)").search
_MISTRAL = re.compile(r"mistral|mixtral|ministral|magistral|codestral|devstral|pixtral|voxtral").search
_MAY_THINK = re.compile(r"deepseek|kimi|mimo-v").search
_KIMI_THINKING = re.compile(r"kimi-(k2-thinking|k2[.p][5-9]|k[3-9]|for-coding)").search
_OTHERS_THINKING = re.compile(r"deepseek-(reasoner|flash|v[4-9])|mimo-v").search
_OPENAI_REASONING = re.compile(r"(^|[/:.])(o[1-9]\b|gpt-[5-9])").search
_REASONS_ON_REQUEST = re.compile(r"gpt-5-chat|gpt-5\.(1(?!-codex)|[2-4])\b(?!-(chat|pro))").search
_ONLY_MAX_TOKENS = re.compile(r"deepseek|\bglm-").search


def is_refusal(status: int) -> bool:
    """Whether the status objects to what the request says, and not to the key, the rate or the size."""
    return 400 <= status < 500 and status not in _NOT_THE_REQUESTS_FAULT


@dataclass(frozen=True)
class _Target:
    model: str
    host: str
    body: Json
    is_rebuilt: bool

    @property
    def needs_reasoning(self) -> bool:
        body, switch = self.body, at(self.body, "thinking", "type")
        if switch == "disabled" or not _MAY_THINK(self.model):
            return False
        asks = switch or any(body.get(name) for name in ("enable_thinking", "reasoning", "reasoning_effort"))
        return bool(asks or _KIMI_THINKING(self.model) or _OTHERS_THINKING(self.model))

    @property
    def is_gemini_at_openrouter(self) -> bool:
        # Vertex AI spells a model's name as OpenRouter does.
        is_routed = self.host == "openrouter.ai" or ("google/" in self.model and "googleapis" not in self.host)
        return bool(is_routed and _GEMINI_3(self.model))

    @property
    def is_openai_reasoning(self) -> bool:
        effort = self.body.get("reasoning_effort")
        is_off = effort == "none" or (not effort and _REASONS_ON_REQUEST(self.model))
        return bool(_OPENAI_REASONING(self.model) and not is_off)

    @property
    def wants_max_tokens(self) -> bool:
        knows_no_other = _MISTRAL(self.model) or _ONLY_MAX_TOKENS(self.model) or self.host == "openrouter.ai"
        return bool((knows_no_other or "max_tokens" in self.body) and not _OPENAI_REASONING(self.model))


@dataclass(frozen=True, eq=False)
class _Rule:
    mend: Callable[[Json], Json]
    """Gives an equal body where there is nothing to mend. It changes nothing in place."""
    is_expected: Callable[[_Target], object]
    complaint: str
    """A pattern for the refusal of a provider that wants this mended, or that does not take the mending."""


def _each_answer(mend: Callable[[Json], Json], body: Json) -> Json:
    return body | {"messages": [mend(m) if m["role"] == "assistant" else m for m in body["messages"]]}


def _is_signed(message: Json) -> bool:
    """In Google's form, LiteLLM's three or OpenRouter's."""
    places = (("extra_content", "google"), ("provider_specific_fields",), ("function", "provider_specific_fields"))
    return any(
        "__thought__" in str(call.get("id")) or any(at(call, *place, "thought_signature") for place in places)
        for call in message["tool_calls"]
    ) or any(detail.get("type") == "reasoning.encrypted" for detail in objects(message.get("reasoning_details")))


def _signed(message: Json, *, for_openrouter: bool) -> Json:
    """Gemini signs only the first of parallel calls."""
    if not message.get("tool_calls") or _is_signed(message):
        return message
    first, *rest = message["tool_calls"]
    extra = as_object(first.get("extra_content"))
    google = as_object(extra.get("google")) | {"thought_signature": NO_SIGNATURE}
    signed = message | {"tool_calls": [first | {"extra_content": extra | {"google": google}}, *rest]}
    if for_openrouter:
        detail = {"type": "reasoning.encrypted", "data": NO_SIGNATURE, "format": "google-gemini-v1", "index": 0}
        signed["reasoning_details"] = [*objects(message.get("reasoning_details")), detail | {"id": first.get("id")}]
    return signed


def _with_reasoning(body: Json) -> Json:
    """With tools on offer, DeepSeek wants it on turns of plain text too."""

    def filled(message: Json) -> Json:
        has_own = any(message.get(name) for name in ("reasoning_content", "reasoning", "reasoning_details"))
        has_own = has_own or bool(at(message, "provider_specific_fields", "reasoning_content"))
        is_wanted = message.get("tool_calls") or body.get("tools")
        return message | {"reasoning_content": NO_REASONING} if is_wanted and not has_own else message

    return _each_answer(filled, body)


def _without_thinking(body: Json) -> Json:
    """Claude's thinking blocks are signed and have no stand-in, so a turn that began without one goes on without."""
    last: Json = next((message for message in reversed(body["messages"]) if message["role"] == "assistant"), {})
    if not last.get("tool_calls") or last.get("thinking_blocks") or last.get("reasoning_details"):
        return body
    return _without(body, "thinking", "reasoning", "reasoning_effort")


def without_thinking_blocks(body: Json) -> Json:
    """The same for Anthropic's own API, which wants no thinking block in a turn that has thinking off."""

    def is_thought(block: object) -> bool:
        return at(block, "type") in ("thinking", "redacted_thinking")

    def plain(message: Json) -> Json:
        blocks = message.get("content")
        kept = [block for block in blocks if not is_thought(block)] if isinstance(blocks, list) else None
        return message | {"content": kept} if kept else message

    return _without(body, "thinking") | {"messages": [*map(plain, objects(body.get("messages")))]}


def _without_failure_marks(body: Json) -> Json:
    return body | {"messages": [_without(message, "is_error") for message in body["messages"]]}


def _with_a_named_schema(body: Json) -> Json:
    if not (schema := as_object(at(body, "response_format", "json_schema"))) or "name" in schema:
        return body
    return body | {"response_format": body["response_format"] | {"json_schema": {"name": "response"} | schema}}


def _without_null_refusal(message: Json) -> Json:
    return message if message.get("refusal") else _without(message, "refusal")


def _without(value: Json, *names: str) -> Json:
    return {name: item for name, item in value.items() if name not in names}


def _with_short_ids(is_unfit: Callable[[str], object], body: Json) -> Json:
    """Nine letters and digits suit every provider. An id gets the same ones at every turn, for the prompt cache."""

    def renamed(holder: Json, field: str) -> Json:
        if not (isinstance(id := holder.get(field), str) and is_unfit(id)):
            return holder
        number = int.from_bytes(hashlib.sha256(id.encode()).digest())
        letters = "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789"
        return holder | {field: "".join(letters[number // 62**place % 62] for place in range(9))}

    def mended(message: Json) -> Json:
        if calls := message.get("tool_calls"):
            return message | {"tool_calls": [renamed(call, "id") for call in calls]}
        return renamed(message, "tool_call_id")

    return body | {"messages": [*map(mended, body["messages"])]}


def _limit_as(field: str, other: str, body: Json) -> Json:
    return _without(body, other) | {field: body[other]} if other in body else body


def _dropping(name: str, is_expected: Callable[[_Target], object] = lambda _: False) -> _Rule:
    return _Rule(lambda body: _without(body, name), is_expected, rf"\b{name}\b")


_NINE = re.compile(r"[A-Za-z0-9]{9}").fullmatch
_NEVER = "(?!)"
_TURN_RULES = (
    _Rule(partial(_with_short_ids, lambda id: STUDENT_MARK in id and len(id) > 40), lambda _: True, _NEVER),
    _Rule(partial(_with_short_ids, lambda id: STUDENT_MARK in id), lambda to: _MISTRAL(to.model), _NEVER),
    # An id without our mark may be the teacher's own, until the teacher refuses it.
    _Rule(
        partial(_with_short_ids, lambda id: not _NINE(id)),
        lambda to: to.is_rebuilt and _MISTRAL(to.model),
        r"length of 9|\b9 (alphanumeric|letters|char)",
    ),
    _Rule(partial(_with_short_ids, lambda id: len(id) > 40), lambda _: False, r"maximum length 40"),
    _Rule(_with_reasoning, lambda to: to.needs_reasoning, r"reasoning.content"),
    _Rule(
        partial(_each_answer, partial(_signed, for_openrouter=True)),
        lambda to: to.is_gemini_at_openrouter,
        r"reasoning.details",
    ),
    _Rule(
        partial(_each_answer, partial(_signed, for_openrouter=False)),
        lambda to: _GEMINI_3(to.model),
        r"thought.?signature|extra_content",
    ),
    _Rule(_without_thinking, lambda _: False, WANTS_THINKING),
    _Rule(partial(_each_answer, _without_null_refusal), lambda to: _MISTRAL(to.model), r"\brefusal\b"),
)
_AS_MAX_TOKENS = _Rule(
    partial(_limit_as, "max_tokens", "max_completion_tokens"),
    lambda to: to.wants_max_tokens,
    r"max_(completion_)?tokens",
)
_PARAMETER_RULES = (
    # Every limit takes the newer name first, so that the next rule alone decides.
    _Rule(partial(_limit_as, "max_completion_tokens", "max_tokens"), lambda _: True, _NEVER),
    _AS_MAX_TOKENS,
    *(_dropping(n, lambda to: to.is_openai_reasoning or _KIMI_THINKING(to.model)) for n in ("temperature", "top_p")),
    *(
        _dropping(name, lambda to: to.is_openai_reasoning)
        for name in ("presence_penalty", "frequency_penalty", "logit_bias", "logprobs", "top_logprobs", "stop", "top_k")
    ),
    *(_dropping(name, lambda to: _MISTRAL(to.model)) for name in ("seed", "user")),
    *map(_dropping, ("reasoning_effort", "verbosity", "parallel_tool_calls", "safety_identifier")),
    *map(_dropping, ("prompt_cache_key", "prompt_cache_retention", "thinking")),
    # A call that was recorded from Anthropic's API has the one, and lacks the other.
    *(_Rule(mend, lambda _: True, _NEVER) for mend in (_without_failure_marks, _with_a_named_schema)),
)


def _is_only_said(message: Json) -> bool:
    return len(message) == 2 and "content" in message and message["role"] != "assistant"


class Mender:
    """For one address. It remembers, by model, what refusals have shown. Any thread may use it."""

    def __init__(self, base_url: str, *, is_rebuilt: bool = False, with_parameters: bool = False) -> None:
        """A request `is_rebuilt` if it comes from the lake or a tape. Only `with_parameters` may sampling change."""
        self._host, self._is_rebuilt = urlsplit(base_url).hostname or "", is_rebuilt
        self._with_parameters = with_parameters
        self._learned: dict[str, dict[int, bool]] = {}

    @property
    def _rules(self) -> tuple[_Rule, ...]:
        return _TURN_RULES + _PARAMETER_RULES if self._with_parameters else _TURN_RULES

    def mend(self, body: Json) -> "Mending":
        if not self._with_parameters and all(map(_is_only_said, body["messages"])):  # No rule has a turn to mend.
            return Mending(body, (), [], lambda _: None)
        target = self._target(body)
        learned = self._learned.get(target.model, {})
        applied = [learned.get(n, bool(rule.is_expected(target))) for n, rule in enumerate(self._rules)]
        return Mending(body, self._rules, applied, partial(self._learn, target.model))

    def needs_reasoning(self, body: Json) -> bool:
        """Whether the model's name and the request's settings say that each answer must carry `reasoning_content`."""
        return self._target(body).needs_reasoning

    def limit_was_ignored(self, body: Json) -> None:
        """Servers that don't know `max_completion_tokens` mostly pass over it in silence."""
        self._learn(self._target(body).model, {self._rules.index(_AS_MAX_TOKENS): True})

    def _target(self, body: Json) -> _Target:
        return _Target(str(body.get("model")).lower(), self._host, body, self._is_rebuilt)

    def _learn(self, model: str, changes: dict[int, bool]) -> None:
        if changes and (model in self._learned or len(self._learned) < _MOST_MODELS):
            self._learned[model] = self._learned.get(model, {}) | changes


class Mending:
    """One request. Send `body`; after a refusal, send it again for as long as `revise` is true."""

    def __init__(
        self, given: Json, rules: tuple[_Rule, ...], applied: list[bool], learn: Callable[[dict[int, bool]], None]
    ) -> None:
        self._given, self._rules, self._applied, self._learn = given, rules, applied, learn
        self._changes: dict[int, bool] = {}
        self.body = self._mended({})

    def revise(self, refusal: bytes) -> bool:
        """Switches each rule that the refusal names and that makes a difference, but none twice."""
        switched = dict(self._named(refusal[:10_000].decode(errors="replace")))
        self._changes |= switched
        before, self.body = self.body, self._mended({})
        return self.body != before

    def accepted(self) -> None:
        self._learn(self._changes)

    def _named(self, refusal: str) -> Iterator[tuple[int, bool]]:
        for n, rule in enumerate(self._rules):
            is_named = n not in self._changes and re.search(rule.complaint, refusal, re.IGNORECASE)
            if is_named and self._mended({n: not self._applied[n]}) != self.body:
                yield n, not self._applied[n]

    def _mended(self, trial: dict[int, bool]) -> Json:
        body, changes = self._given, self._changes | trial
        for n, rule in enumerate(self._rules):
            body = rule.mend(body) if changes.get(n, self._applied[n]) else body
        return body
