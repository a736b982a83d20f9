"""A model call's two halves, in OpenAI chat form."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

from mera.core.values import Json, dumps, parse_container

INSTRUCTION_ROLES = ("system", "developer")


def text_of(message: Json) -> str:
    """A message's text, whether its content is a string or a list of parts."""
    content = message.get("content")
    if isinstance(content, list):
        return "\n".join(part["text"] for part in content if _is_text(part))
    return content if isinstance(content, str) else ""


def _is_text(part: Any) -> bool:
    return isinstance(part, dict) and isinstance(part.get("text"), str)


@dataclass(frozen=True)
class ToolCall:
    name: str
    arguments: str
    """JSON text, as the model wrote it. It may not parse."""

    @cached_property
    def parsed(self) -> Json | None:
        """The arguments as an object, or None where they are not one. No text means no arguments."""
        value = parse_container(self.arguments.strip() or "{}")
        return value if isinstance(value, dict) else None


@dataclass(frozen=True)
class Reply:
    """An assistant message. Call ids are left out: they say nothing about the answer."""

    content: str = ""
    tool_calls: tuple[ToolCall, ...] = ()

    @classmethod
    def from_message(cls, message: Json) -> Self:
        functions = (call["function"] for call in message.get("tool_calls") or ())
        return cls(text_of(message), tuple(ToolCall(f["name"], f["arguments"]) for f in functions))

    def to_message(self, call_id_prefix: str = "call") -> Json:
        message: Json = {"role": "assistant", "content": self.content or None}
        if self.tool_calls:
            message["tool_calls"] = [
                {
                    "id": f"{call_id_prefix}_{index}",
                    "type": "function",
                    "function": {"name": call.name, "arguments": call.arguments},
                }
                for index, call in enumerate(self.tool_calls)
            ]
        return message


@dataclass(frozen=True)
class Request:
    """A chat completion request. Treat `body` as read-only."""

    body: Json

    @property
    def messages(self) -> list[Json]:
        messages: list[Json] = self.body["messages"]
        return messages

    @cached_property
    def tools(self) -> dict[str, Json]:
        """Each function's JSON Schema, by name."""
        functions = (tool.get("function") for tool in self.body.get("tools") or ())
        return {f["name"]: f.get("parameters") or {} for f in functions if f}

    @property
    def instructions(self) -> str:
        """The text of the system and developer messages that open the request."""
        messages, opening = self.messages, self._opening()
        return text_of(messages[0]) if opening == 1 else "\n\n".join(map(text_of, messages[:opening]))

    @property
    def conversation(self) -> list[Json]:
        """The messages after the instructions."""
        return self.messages[self._opening() :]

    def _opening(self) -> int:
        for index, message in enumerate(self.messages):
            if message["role"] not in INSTRUCTION_ROLES:
                return index
        return len(self.messages)

    @property
    def has_media(self) -> bool:
        contents = (message.get("content") for message in self.messages)
        return any(isinstance(c, list) and not all(map(_is_text, c)) for c in contents)


class MalformedError(ValueError):
    """A request or message is not in OpenAI chat form. The text names the field."""


def clean_request(body: Any) -> Request:
    """Validate a request, and bring the older `functions` spelling up to date."""
    if not isinstance(body, dict):
        raise MalformedError("the request is not an object")
    messages = body.get("messages")
    if not isinstance(messages, list) or not messages:
        raise MalformedError("the request has no `messages`")
    body = {**body, "messages": [clean_message(m, f"messages[{i}]") for i, m in enumerate(messages)]}
    if isinstance(functions := body.pop("functions", None), list):
        body["tools"] = [{"type": "function", "function": function} for function in functions]
    if choice := body.pop("function_call", None):
        body["tool_choice"] = choice if isinstance(choice, str) else {"type": "function", "function": choice}
    tools = body.get("tools") or []
    if not isinstance(tools, list):
        raise MalformedError("`tools` is not a list")
    for index, tool in enumerate(tools):
        if not isinstance(tool, dict):
            raise MalformedError(f"`tools[{index}]` is not an object")
        if (function := tool.get("function")) is not None:
            _require_name(function, f"tools[{index}]")
            if not isinstance(function.get("parameters") or {}, dict):
                raise MalformedError(f"`tools[{index}].function.parameters` is not an object")
    return Request(body)


def clean_message(message: Any, where: str) -> Json:
    """Validate a message. Tool calls come back with their arguments as JSON text."""
    if not isinstance(message, dict) or not isinstance(message.get("role"), str):
        raise MalformedError(f"`{where}` has no `role`")
    if not isinstance(message.get("content"), str | list | None):
        message = {**message, "content": dumps(message["content"])}
    if message["role"] == "function":
        return {**message, "role": "tool"}
    calls = message.get("tool_calls")
    if not calls and message.get("function_call"):
        message = dict(message)
        calls = [{"type": "function", "function": message.pop("function_call")}]
    if not calls:
        return dict(message)
    if not isinstance(calls, list):
        raise MalformedError(f"`{where}.tool_calls` is not a list")
    return {**message, "tool_calls": [_clean_call(call, f"{where}.tool_calls") for call in calls]}


def _clean_call(call: Any, where: str) -> Json:
    function: Any = call.get("function") if isinstance(call, dict) else None
    _require_name(function, where)
    arguments = function.get("arguments")
    text = arguments if isinstance(arguments, str) else dumps(arguments or {})
    return {**call, "function": {"name": function["name"], "arguments": text}}


def _require_name(function: Any, where: str) -> None:
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise MalformedError(f"`{where}` has no function name")
