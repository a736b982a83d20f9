"""Run an agent against an environment and record a tape; then resume, fork or replay it. See docs/tapes.md."""

from mera.core.chat import Reply, Request, ToolCall
from mera.core.slices import Usage
from mera.episodes.agent import Agent, Environment, Node, Scenario, tool
from mera.episodes.loop import run, run_async
from mera.episodes.tape import Answered, Step, Tape

__all__ = [
    "Agent",
    "Answered",
    "Environment",
    "Node",
    "Reply",
    "Request",
    "Scenario",
    "Step",
    "Tape",
    "ToolCall",
    "Usage",
    "run",
    "run_async",
    "tool",
]
