"""Hold a tool call to its schema, so that an environment never sees arguments that it can't use."""

from functools import lru_cache
from typing import Any

import orjson

from mera.core.chat import Request, ToolCall


def fault_in(call: ToolCall, request: Request) -> str | None:
    """What to tell the model about a call that can't be run."""
    if call.name not in request.tools:
        return f"there is no tool {call.name!r}"
    if call.parsed is None:
        return "the arguments are not a JSON object"
    error = next(_validator(orjson.dumps(request.tools[call.name])).iter_errors(call.parsed), None)
    return None if error is None else f"bad arguments: {error.message}"


@lru_cache(1024)
def _validator(schema: bytes) -> Any:
    from jsonschema import Draft202012Validator
    from referencing import Registry

    # With an empty registry, a `$ref` is never fetched.
    return Draft202012Validator(orjson.loads(schema), registry=Registry())
