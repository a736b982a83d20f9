"""Move an agent's model calls to a small model, where replay proves it safe.

The names here are the whole public Python API: what a check or a grade needs. Submodules are private.
"""

from mera.core.chat import Reply, Request, ToolCall
from mera.core.verdict import Verdict

__all__ = ["Reply", "Request", "ToolCall", "Verdict"]
