"""Hold a tool call to its schema, so that an environment never sees arguments that it can't use."""

from mera.core.chat import Request, ToolCall
from mera.core.values import dumps


def fault_in(call: ToolCall, request: Request) -> str | None:
    """What to tell the model about a call that can't be run."""
    from mera.verify.schema import validator_of  # jsonschema is slow to import.

    if call.name not in request.tools:
        return f"there is no tool {call.name!r}"
    if call.parsed is None:
        return "the arguments are not a JSON object"
    error = next(validator_of(dumps(request.tools[call.name])).iter_errors(call.parsed), None)
    return None if error is None else f"bad arguments: {error.message}"
