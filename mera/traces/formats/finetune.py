"""OpenAI chat fine-tuning files: one conversation per record, and one call per assistant message."""

from collections.abc import Iterator

from mera.core.chat import MalformedError, Reply, Request, clean_request
from mera.core.values import Json
from mera.traces.calls import Call

MAX_MESSAGES = 2000
"""Each call repeats the conversation before it, so the work grows with the square of this."""
_REQUEST_FIELDS = ("tools", "tool_choice", "parallel_tool_calls", "response_format")


def recognises(record: Json) -> bool:
    return "messages" in record


def read(record: Json) -> Iterator[Call]:
    whole = clean_request(record)
    if len(whole.messages) > MAX_MESSAGES:
        raise MalformedError(f"{len(whole.messages)} messages, over the limit of {MAX_MESSAGES} a conversation")
    fields = {field: whole.body[field] for field in _REQUEST_FIELDS if field in whole.body}
    messages = [{k: v for k, v in message.items() if k != "weight"} for message in whole.messages]
    turns = [i for i, message in enumerate(messages) if i and message["role"] == "assistant"]
    if not turns:
        raise MalformedError("no assistant message after a prompt, so there is nothing to learn from")
    for turn in turns:
        defect = "weight 0" if whole.messages[turn].get("weight") == 0 else None
        if Reply.from_message(messages[turn]) == Reply():
            defect = "empty"
        yield Call(Request({"messages": messages[:turn], **fields}), messages[turn], defect=defect)
