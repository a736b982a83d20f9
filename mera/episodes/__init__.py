"""Run an agent against an environment and record a tape; then resume, fork or replay it.

See docs/how-to/record-an-agent.md.
"""

from mera.core.chat import Reply, Request, ToolCall
from mera.core.slices import Usage
from mera.episodes.agent import Agent, Environment, Node, Scenario, as_one, tool
from mera.episodes.endpoint import Endpoint
from mera.episodes.library import Library
from mera.episodes.live_library import LiveLibrary
from mera.episodes.loop import run, run_async
from mera.episodes.replaying import ReplayError, fork, replay, resume
from mera.episodes.tape import Answered, Step, Tape

__all__ = [
    "Agent",
    "Answered",
    "Endpoint",
    "Environment",
    "Library",
    "LiveLibrary",
    "Node",
    "ReplayError",
    "Reply",
    "Request",
    "Scenario",
    "Step",
    "Tape",
    "ToolCall",
    "Usage",
    "as_one",
    "fork",
    "replay",
    "resume",
    "run",
    "run_async",
    "tool",
]
