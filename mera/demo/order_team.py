"""A planner, a solver and a checker for the questions about orders, with a script that plays all three.

The script has a team's faults, each drawn from the episode's seed. It reads the task from the environment.
"""

import random
import re
from dataclasses import dataclass

from mera.core.chat import Reply, Request, ToolCall, text_of
from mera.core.values import Json, dumps
from mera.demo.orders import TOOLS, Orders, Task, last_number
from mera.episodes import Agent, Scenario
from mera.episodes.agent import ScriptedTeacher

SLIPS, REPEATS, UNCHECKED, OVERLOOKED = 0.2, 0.1, 0.2, 0.15
"""The solver uses a wrong operator, or looks a thing up twice; the planner skips the check; the checker misses."""
_WRONG = "Wrong. Calculate "

_SOLVER = Agent("solver", "Follow the plan with the tools. Report your calculation.", TOOLS, description="Runs a plan.")
_CHECKER = Agent("checker", "Say if the work follows the plan. If not, correct it.", description="Checks the work.")
TEAM = Agent(
    "planner",
    "Plan the look-ups and the formula. Have it solved and checked, then answer with the number.",
    sub_agents=(_SOLVER, _CHECKER),
)


def scenario() -> Scenario:
    return Scenario(TEAM, Orders, _teacher)


@dataclass(frozen=True)
class _Faults:
    expression: str
    """What the solver calculates first."""
    repeated: int | None
    unchecked: bool
    overlooked: bool

    @classmethod
    def of(cls, task: Task, seed: int) -> "_Faults":
        rng, expression = random.Random(f"faults {seed}"), task.expression
        if rng.random() < SLIPS:
            at = rng.choice([found.start() for found in re.finditer(r"\D", expression)])
            expression = expression[:at] + rng.choice("+-*".replace(expression[at], "")) + expression[at + 1 :]
        repeated = rng.randrange(len(task.look_ups)) if rng.random() < REPEATS else None
        return cls(expression, repeated, rng.random() < UNCHECKED, rng.random() < OVERLOOKED)


def _teacher(orders: object) -> ScriptedTeacher:
    assert isinstance(orders, Orders)
    roles = {TEAM.instructions: _plan, _SOLVER.instructions: _solve, _CHECKER.instructions: _check}

    def answer(request: Request) -> Reply:
        results = [text_of(message) for message in request.messages if message["role"] == "tool"]
        given, faults = text_of(request.conversation[0]), _Faults.of(orders.task, orders.seed)
        return roles[request.instructions](orders.task, faults, given, results)

    return answer


def _plan(task: Task, faults: _Faults, given: str, results: list[str]) -> Reply:
    plan = f"{', '.join(name for name, _ in task.look_ups)}; {task.formula}"
    if not results:
        return _call("solver", {"task": f"{given}\n{plan}"}, plan)
    if len(results) == 1 and not faults.unchecked:
        return _call("checker", {"task": f"{task.formula}\n{results[0]}"})
    if results[-1].startswith(_WRONG):
        return _call("solver", {"task": results[-1]})
    return Reply(last_number(" ".join(results)))


def _solve(task: Task, faults: _Faults, given: str, results: list[str]) -> Reply:
    expression, look_ups = faults.expression, list(task.look_ups)
    if given.startswith(_WRONG):
        expression, look_ups = given.removeprefix(_WRONG), []
    elif faults.repeated is not None:
        look_ups.insert(faults.repeated, look_ups[faults.repeated])
    moves = [*look_ups, ("calculate", {"expression": expression})]
    return _call(*moves[len(results)]) if len(results) < len(moves) else Reply(f"{expression}={results[-1]}")


def _check(task: Task, faults: _Faults, given: str, results: list[str]) -> Reply:
    is_right = f"\n{task.expression}=" in given
    return Reply("Right." if is_right or faults.overlooked else _WRONG + task.expression)


def _call(name: str, arguments: Json, thought: str = "") -> Reply:
    return Reply(thought, (ToolCall(name, dumps(arguments)),))
