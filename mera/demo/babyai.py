"""BabyAI in one room, as text. The agent sees the whole room, where the original shows it a window."""

import io
from contextlib import redirect_stdout
from typing import Any

from minigrid.core.actions import Actions
from minigrid.envs.babyai.core.levelgen import LevelGen
from minigrid.envs.babyai.core.verifier import AfterInstr
from minigrid.utils.baby_ai_bot import BabyAIBot

from mera.core.chat import Reply, ToolCall
from mera.core.values import Json
from mera.episodes import Agent, Environment, Scenario, tool
from mera.episodes.agent import ScriptedTeacher

_ROOM_SIZE, _OBJECTS = 8, 5
_TOOLS = {
    "turn_left": (Actions.left, "Turn left."),
    "turn_right": (Actions.right, "Turn right."),
    "forward": (Actions.forward, "Step forward, if nothing is in the way."),
    "pick_up": (Actions.pickup, "Pick up the object 1 ahead, if your hands are empty."),
    "drop": (Actions.drop, "Put what you carry on the empty square 1 ahead."),
    "wait": (Actions.done, "Stay as you are."),
}
AGENT = Agent(
    "babyai",
    """\
You are in a room on a grid. Carry out the mission, with one tool call at a time. Speak only to give up.
- You have gone to an object when it is 1 ahead of you.
- You can carry one object. Drop it before the next part of the mission.
- In "A after you B", do B first.""",
    [tool(name, description) for name, (_, description) in _TOOLS.items()],
)


class BabyAIEnvironment:
    def reset(self, seed: int, /) -> str:
        # minigrid prints each layout that it rejects, and its constructor draws one too.
        with redirect_stdout(io.StringIO()):
            self.level = LevelGen(
                room_size=_ROOM_SIZE,
                num_rows=1,
                num_cols=1,
                num_dists=_OBJECTS,
                locked_room_prob=0,
                locations=False,
                unblocking=False,
                action_kinds=("goto", "pickup"),
                instr_kinds=("action", "seq", "seq"),
            )
            self.level.reset(seed=seed % 2**64)
        self._over = self._won = False
        return f"Mission: {self.level.mission}\n{self._view()}"

    def call(self, tool: str, arguments: Json, /) -> str:
        _, reward, terminated, truncated, _ = self.level.step(_TOOLS[tool][0])
        self._over, self._won = bool(terminated or truncated), bool(reward > 0)
        return "Mission complete." if self._won else self._view()

    def hear(self, words: str, /) -> None:
        self._over = True

    def is_over(self) -> bool:
        return self._over

    def succeeded(self) -> bool:
        return self._won

    def _view(self) -> str:
        level, inside = self.level, range(1, _ROOM_SIZE - 1)
        (x, y), (dx, dy) = map(int, level.agent_pos), map(int, level.dir_vec)
        seen = sorted(
            ((i - x) * dx + (j - y) * dy, (j - y) * dx - (i - x) * dy, f"{cell.color} {cell.type}")
            for i in inside
            for j in inside
            if (cell := level.grid.get(i, j))
        )
        wall = next(n for n in range(1, _ROOM_SIZE) if x + n * dx not in inside or y + n * dy not in inside)
        held = f"{level.carrying.color} {level.carrying.type}" if level.carrying else "nothing"
        lines = [f"{name}: {_place(ahead, right)}" for ahead, right, name in seen]
        return "\n".join([*lines, f"wall: {wall} ahead", f"carrying: {held}"])


def _place(ahead: int, right: int) -> str:
    distances = {"ahead": ahead, "behind": -ahead, "right": right, "left": -right}
    return ", ".join(f"{n} {way}" for way, n in distances.items() if n > 0)


def _next_part(mission: Any) -> Any:
    """The first single instruction that is still to be done."""
    if not hasattr(mission, "instr_a"):
        return mission
    parts = [(mission.instr_a, mission.a_done), (mission.instr_b, mission.b_done)]
    ordered = reversed(parts) if isinstance(mission, AfterInstr) else parts
    return _next_part(next(part for part, status in ordered if status != "success"))


def _bot_move(level: Any) -> Actions:
    """A bot that is kept loses its place after a move that it did not choose, so each move gets a new one."""
    if level.carrying:
        return Actions.left if level.grid.get(*level.front_pos) else Actions.drop
    bot = BabyAIBot(level)
    bot.vis_mask[:] = True
    bot.stack = []
    bot._process_instr(_next_part(level.instrs))
    return bot.replan()


def teacher(environment: Environment) -> ScriptedTeacher:
    assert isinstance(environment, BabyAIEnvironment)
    names = {action: name for name, (action, _) in _TOOLS.items()}
    return lambda request: Reply(tool_calls=(ToolCall(names[_bot_move(environment.level)], "{}"),))


def scenario() -> Scenario:
    return Scenario(AGENT, BabyAIEnvironment, teacher)
