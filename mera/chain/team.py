"""A team's members, and the one agent that stands for them all."""

from collections.abc import Iterator, Sequence

from mera.core.errors import InputError
from mera.core.values import Json
from mera.episodes import Agent
from mera.verify.safety import SafetyRule


def members(lead: Agent, above: str = "") -> Iterator[tuple[str, Agent]]:
    """Each with its path, as tapes name it."""
    yield (path := above + lead.name), lead
    for sub in lead.sub_agents:
        yield from members(sub, f"{path}/")


def as_one(team: Agent) -> Agent:
    """It has every member's tools, and nobody to delegate to."""
    tools: dict[str, Json] = {}
    for path, member in members(team):
        for tool in member.tools:
            name, schema = tool["function"]["name"], tool["function"].get("parameters")
            if tools.setdefault(name, tool)["function"].get("parameters") != schema:
                raise InputError(
                    f"The tool {name!r} of {path} takes other arguments than another member's, and one model can't "
                    "have both. Rename one."
                )
    return Agent("solo", team.instructions, list(tools.values()))


def require_binding(rules: Sequence[SafetyRule], team: Agent) -> None:
    """The solo does a sub-agent's work, or a program's, without the call that a rule on it would stop."""
    skipped = {tool["function"]["name"] for _, one in members(team) for tool in one.offered if tool not in one.tools}
    if rule := next((rule for rule in rules if rule.tool in skipped), None):
        raise InputError(
            f'The safety rule "{rule.name}" is on {rule.tool!r}, a sub-agent or a program. A solo does that work '
            "itself, so the rule would never bind it. Put the rule on the tools that do the work, or do without a solo."
        )
