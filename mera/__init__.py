"""Move an agent's model calls to a small model, where replay proves it safe.

The public API is the names here, which a check or a grade needs, and those of `mera.episodes`. The rest is private.
"""

from mera.core.chat import Reply, Request, ToolCall
from mera.core.verdict import Verdict

__all__ = ["Reply", "Request", "ToolCall", "Verdict"]
