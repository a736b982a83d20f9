"""One reader per trace format. Each says whether a record is its own, and yields the record's calls."""

from typing import Any

from mera.core.chat import MalformedError
from mera.traces.calls import Call
from mera.traces.formats import finetune, openai_log

_READERS = (openai_log, finetune)


def read_calls(record: Any) -> list[Call]:
    """Raises MalformedError, with the reason, for a record that holds no call."""
    if isinstance(record, dict):
        for reader in _READERS:
            if reader.recognises(record):
                return list(reader.read(record))
    raise MalformedError("neither a log record (`request` and `response`) nor a fine-tuning one (`messages`)")
