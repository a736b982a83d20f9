"""Move an agent's model calls to a small model, where replay proves it safe.

The public API is the names here and those of `mera.episodes`. The rest is private.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from mera.core.chat import Reply, Request, ToolCall
from mera.core.errors import InputError, MeraError
from mera.core.verdict import Verdict

if TYPE_CHECKING:
    from mera.api import Release, Report, Version, Workload
    from mera.cycle.inspection import Inspection
    from mera.ingest.pipeline import Ingested

__all__ = [
    "Ingested",
    "InputError",
    "Inspection",
    "MeraError",
    "Release",
    "Reply",
    "Report",
    "Request",
    "ToolCall",
    "Verdict",
    "Version",
    "Workload",
]
_ELSEWHERE = {"Ingested": "mera.ingest.pipeline", "Inspection": "mera.cycle.inspection"}

if not TYPE_CHECKING:  # A type checker would take it to mean that every name exists.

    def __getattr__(name):
        if name not in __all__:
            raise AttributeError(f"module 'mera' has no attribute {name!r}")
        return getattr(import_module(_ELSEWHERE.get(name, "mera.api")), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
