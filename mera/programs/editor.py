"""How an inducer edits a library: only through `propose`, which refuses what breaks a tape that worked."""

import ast
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Protocol

from mera.core.chat import ToolCall
from mera.core.errors import InputError
from mera.core.values import Json, unquoted
from mera.episodes.agent import Scenario
from mera.episodes.library import Library, Program
from mera.episodes.loop import run
from mera.episodes.programs import Programs
from mera.privacy.detection import Kind, values_in
from mera.programs.demonstrations import Demonstration
from mera.sandbox.programs import StoppedError
from mera.workload.settings import ProgramSettings


@dataclass(frozen=True)
class TapeReplayer:
    """The environment as an inducer may use it: to play train tapes again, and to try code at the start of one."""

    scenario: Scenario

    @property
    def tools(self) -> Sequence[Json]:
        return self.scenario.agent.tools

    def succeeds(self, library: Library, demonstration: Demonstration, /) -> bool:
        """Whether the actor's recorded answers complete the task with this library."""
        agent, replies = replace(self.scenario.agent, library=library), iter(demonstration.replies)
        seed, calls = demonstration.seed or 0, len(demonstration.replies)
        return bool(
            run(agent, self.scenario.environment(), lambda _: next(replies), seed=seed, max_calls=calls).success
        )

    def interpret(self, library: Library, code: str, demonstration: Demonstration | None, /) -> Json:
        """Run code in the sandbox, with the library, at the start of that tape's task."""
        environment = self.scenario.environment()
        opening = environment.reset(demonstration.seed or 0) if demonstration else ""
        actions: list[str] = []

        def act(action: ToolCall, stack: tuple[str, ...]) -> str:
            if not demonstration or environment.is_over():
                raise StoppedError("the episode is over" if demonstration else "it acted, and no tape was named")
            actions.append(f"{action.name} {action.arguments}")
            result = environment.call(action.name, ToolCall(action.name, action.arguments).parsed or {})
            return unquoted(result)

        messages = [
            {"role": "system", "content": self.scenario.agent.instructions},
            {"role": "user", "content": opening},
        ]
        done = Programs(library, self.tools, messages).run("trial", code, None, opening, act)
        succeeded = environment.succeeded() if demonstration else None
        return {"stopped": done.stopped, "succeeded": succeeded, "printed": done.printed, "actions": actions}


class LibraryEditor:
    def __init__(
        self,
        library: Library,
        train: Sequence[Demonstration],
        replayer: TapeReplayer,
        settings: ProgramSettings,
        redacted: Collection[Kind] = (),
    ) -> None:
        """The tapes hold stand-ins for the values of the `redacted` kinds."""
        self._redacted = redacted
        self.library, self.train, self.replayer, self.settings = library, train, replayer, settings
        self.notes: list[str] = []
        """For the report: each refusal, and why the inducer stopped early."""
        self.dollars = 0.0

    def propose(self, write: Sequence[Program] = (), delete: Sequence[str] = ()) -> str | None:
        """Why the edit is refused, or None once it is made."""
        try:
            edited = self.library.edited(write, delete)
            refusal = self._fault(edited, write, delete) or self._breakage(edited)
        except InputError as error:
            refusal = str(error)
        if refusal:
            self.notes.append(f"An edit was refused. {refusal}")
        else:
            self.library = edited
        return refusal

    def stand_in(self, source: str) -> Kind | None:
        """The kind of one that the code holds. It is read whole too, as a password may be known only by its label."""
        constants = (node.value for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Constant))
        texts = [source, *(value for value in constants if isinstance(value, str))] if self._redacted else []
        kinds = (kind for text in texts for kind, _ in sorted(values_in(_encodable(text), self._redacted)))
        return next(kinds, None)

    def _fault(self, edited: Library, write: Sequence[Program], delete: Sequence[str]) -> str | None:
        before, after = self.library.named, edited.named
        tools = {tool["function"]["name"] for tool in self.replayer.tools}
        for name in (*(program.name for program in write), *delete):
            if name in tools or (name in before and before[name].author == "supplied"):
                return f"{name} came with the agent, so it can't be changed. Use another name."
            if name not in before and name not in after:
                return f"There is no program {name} to delete."
            if name not in after and (callers := [p.name for p in edited.programs if name in p.mentions]):
                return f"{callers[0]} calls {name}, so that can't be deleted. Edit both at once."
        for program in write:
            if kind := self.stand_in(program.source):
                return (
                    f"{program.name} holds a redacted kind of value ({kind}), which is not real. Make it a parameter."
                )
        return None

    def _breakage(self, edited: Library) -> str | None:
        for name in self.library.named:
            if self.library.behind(name) == edited.behind(name):
                continue
            users = [one for one in self.train if one.success and name in one.called]
            playable = [one for one in users if one.seed is not None][: self.settings.replay_tapes]
            worked = 0
            for one in playable:
                if self.replayer.succeeds(edited, one):
                    worked += 1
                elif self.replayer.succeeds(self.library, one):
                    return f"The conversation {one.tape} succeeds with {name} as it is, and fails after the edit."
            if users and not worked:
                return (
                    f"No conversation that succeeded with {name} can be played again to test the edit. "
                    "Use another name."
                )
        return None


def _encodable(text: str) -> str:
    """An escape in Python can spell half of a surrogate pair."""
    return text.encode(errors="replace").decode()


class Inducer(Protocol):
    def __call__(self, editor: LibraryEditor, /) -> None: ...
