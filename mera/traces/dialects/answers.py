"""Responses: the assistant's message, and what the provider said about it."""

import re
from dataclasses import dataclass
from functools import reduce
from typing import Any

from mera.core.chat import STUDENT_MARK, MalformedError
from mera.core.slices import Usage
from mera.core.values import Json
from mera.traces.dialects.messages import ROLES, joined, messages_of
from mera.traces.dialects.sse import STARTS_STREAM
from mera.traces.dialects.streams import CUT_SHORT, assemble, assemble_text, is_event
from mera.traces.dialects.usage import usage_of
from mera.traces.loose import as_list, as_name, as_object, as_text, at, decoded, first, is_clipped_json, objects

AT_THE_LIMIT, BY_AN_ERROR = "cut off at the token limit", "cut off by an error"
_DEFECTS = {
    **dict.fromkeys(
        ("length", "max_tokens", "max_output_tokens", "model_context_window_exceeded", "model_length"),
        AT_THE_LIMIT,
    ),
    **dict.fromkeys(
        (
            "content_filter",
            "content_filtered",
            "safety",
            "recitation",
            "prohibited_content",
            "blocklist",
            "spii",
            "guardrail_intervened",
        ),
        "cut off by a content filter",
    ),
    **dict.fromkeys(
        ("error", "failed", "abort", "insufficient_system_resource", "malformed_function_call"), BY_AN_ERROR
    ),
    **dict.fromkeys((CUT_SHORT, "incomplete", "in_progress", "cancelled", "pause_turn"), "cut off before its end"),
    "refusal": "refused",
}
_SAID = ("content", "parts", "tool_calls", "function_call", "refusal", "data", "toolCalls")
_ITEMS = ("message", "reasoning", "function_call", "tool_use", "tool_call", "text", "thinking")
_PYTHON_OBJECT = re.compile(r"<[\w. ]+ at 0x\w+>|(ChatCompletion|Message|Response|ModelResponse)\(id=")


@dataclass(slots=True)
class Answer:
    message: Json | None = None
    finish: Any = None
    usage: Usage | None = None
    id: str | None = None
    model: str | None = None
    created: Any = None
    error: Any = None
    problem: str = "the answer is missing"
    """Why there is no message."""

    @property
    def defect(self) -> str | None:
        """Why the message may not be learned."""
        message = self.message or {}
        content = message.get("content")
        if defect := BY_AN_ERROR if self.error else _DEFECTS.get(str(self.finish).lower().partition(":")[0]):
            return defect
        if isinstance(content, list):
            return "holds media or the provider's own tools"
        if message.get("refusal"):
            return "refused"
        return None if content or message.get("tool_calls") else "empty"


def finish_for(defect: str) -> str:
    """A finish reason that gives an answer that defect, or failing that another."""
    return next((finish for finish, own in (_DEFECTS | {"stop": "empty"}).items() if own == defect), "incomplete")


def is_students(id: str | None, model: str | None, message: Json) -> bool:
    """An agent's own log doesn't say who answered behind the gateway. The ids and the model's name do."""
    if (id or "").startswith(f"chatcmpl-{STUDENT_MARK}") or "mera-student" in (model or ""):
        return True
    return "tool_calls" in message and message["tool_calls"][0]["id"].startswith(f"call_{STUDENT_MARK}")


def answer_of(written: Any, *, bare: bool = True) -> Answer:
    """With `bare`, anything that is no known response is the model's own text or JSON."""
    if type(written) is dict and (usual := _usual(written)):
        return usual
    value = written
    if isinstance(value, str):
        value = assemble_text(value) if STARTS_STREAM.match(value[:2000]) and '{"' in value else decoded(value)
        if is_clipped_json(value):
            return Answer(problem="the answer is clipped: its JSON doesn't parse")
        if isinstance(value, str) and _PYTHON_OBJECT.match(value):
            return Answer(problem="the answer is missing: the source logged a Python object's repr")
    try:
        if isinstance(value, list):
            value = _from_list(value)
        answer = _from_object(value) if isinstance(value, dict) else None
    except MalformedError as error:
        return Answer(problem=f"in the answer, {error}")
    if answer is None and bare and written is not None and written not in ("", [], {}):
        return Answer({"role": "assistant", "content": as_text(written)})
    return answer or Answer(error=None if bare else as_object(value).get("error"))


def _usual(body: Json) -> Answer | None:
    """A chat completion with one choice. Nearly every line of a long log is one, so it skips the search by shape."""
    try:
        (choice,) = body["choices"]
        return _answer(body, choice["message"], choice.get("finish_reason"))
    except (KeyError, TypeError, ValueError):
        return None


def is_response(value: Json) -> bool:
    if "choices" in value:
        return any(not {"message", "finish_reason"}.isdisjoint(choice) for choice in objects(value["choices"]))
    return value.get("object") == "response" or (value.get("type") == "message" and "content" in value)


def _from_list(items: list[Any]) -> Any:
    head = items[0] if items and isinstance(items[0], dict) else {}
    if is_event(head) and len(head) > 1:
        return assemble(items)
    if "tool.name" in head or isinstance(head.get("function"), dict):
        return {"role": "assistant", "tool_calls": items}
    if head.get("type") in _ITEMS[3:] or (head.get("type") == "text" and "text" in head):
        return {"role": "assistant", "content": items}
    if head.get("type") in _ITEMS or str(head.get("type")).endswith("_call"):
        return {"object": "response", "output": items}
    if "message" in head and "finish_reason" in head:
        return {"choices": items}
    # Several assistant messages are the choices of one call.
    return next((item for item in objects(items) if _is_assistants(item)), items)


def _is_assistants(value: Json) -> bool:
    if value.get("type") == "constructor":
        return True
    return (
        not value.keys().isdisjoint(_SAID)
        and ROLES.get(str(value.get("role") or value.get("type")).lower()) == "assistant"
    )


def _from_object(body: Json) -> Answer | None:
    if "choices" in body and (is_response(body) or "error" in body or not body["choices"] or "object" in body):
        choice = min(objects(body["choices"]), key=lambda choice: as_name(choice.get("index")) or "0", default={})
        message = choice.get("message") or ({"content": choice["text"]} if "text" in choice else None)
        return _answer(body, message, choice.get("finish_reason"))
    if body.get("object") == "response" or (isinstance(body.get("output"), list) and "usage" in body):
        turns = [m for m in messages_of(as_list(body.get("output")), thoughts=True) if m["role"] == "assistant"]
        refused = any(
            p.get("type") == "refusal" for i in objects(body.get("output")) for p in objects(i.get("content"))
        )
        finish = "refusal" if refused else at(body, "incomplete_details", "reason") or body.get("status")
        empty = {"content": ""} if body.get("status") in ("completed", "incomplete") else None
        return _answer(body, reduce(joined, turns) if turns else empty, finish)
    if body.get("type") == "function_call" and "call_id" in body:
        return _from_object(_from_list([body]))
    if "generations" in body:
        return _from_generations(body)
    if candidates := objects(body.get("candidates")):
        if "content" in candidates[0]:
            return _answer(body, candidates[0]["content"], first(candidates[0], "finishReason", "finish_reason"))
    elif _is_assistants(body):
        return _from_message(body)
    for wrapper in (at(body, "output", "message"), body.get("message"), body.get("content")):
        if isinstance(wrapper, dict) and _is_assistants(wrapper):  # Bedrock, Ollama and Google's agent kit.
            return _answer(body, wrapper, first(body, "stopReason", "done_reason", "finish_reason"))
    return None


def _from_message(body: Json) -> Answer:
    """A bare message, an Anthropic response, or a LangChain message with its metadata."""
    fields = as_object(body.get("kwargs") or body.get("data")) or body
    about = as_object(fields.get("response_metadata"))
    own_id = fields.get("id") if str(fields.get("id")).startswith(("msg_", "resp_", "chatcmpl")) else None
    facts = fields | about | {"id": about.get("id") or own_id}
    return _answer(facts, fields, first(facts, "stop_reason", "finish_reason"))


def _from_generations(body: Json) -> Answer:
    generation = body["generations"]
    while isinstance(generation, list) and generation:
        generation = generation[0]
    generation = as_object(generation)
    message = as_object(generation.get("message")) or ({"content": generation["text"]} if "text" in generation else {})
    own, shared = _from_message(message), _answer(as_object(body.get("llm_output")), None, None)
    finish = at(generation, "generation_info", "finish_reason") or own.finish
    return Answer(own.message, finish, own.usage or shared.usage, own.id or shared.id, own.model or shared.model)


def _answer(body: Json, message: Any, finish: Any) -> Answer:
    converted = None
    if message and isinstance(message, dict):
        converted = messages_of([message | {"role": "assistant"}], thoughts=True)[-1:]
    return Answer(
        converted[0] if converted and converted[0]["role"] == "assistant" else None,
        finish,
        usage_of(body.get("usage") or first(body, "usage_metadata", "usageMetadata", "token_usage")),
        as_name(body.get("id") or body.get("responseId")),
        as_name(body.get("model") or first(body, "model_name", "modelVersion")),
        body.get("created") or body.get("created_at"),
        body.get("error"),
    )
