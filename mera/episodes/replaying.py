"""Play a tape again from its record: to check it, to carry on from it, or to branch off."""

from collections.abc import Sequence
from dataclasses import replace

from mera.core.chat import Reply, ToolCall
from mera.core.errors import InputError, MeraError
from mera.core.values import Json
from mera.episodes.agent import Agent, Environment
from mera.episodes.differences import Difference, prompt_difference, step_difference
from mera.episodes.loop import MAX_CALLS, Episode, Model, new_id
from mera.episodes.tape import Answered, Step, Tape

_END = "the episode's end"
_SEQUELS = {True: _END, False: "the episode goes on"}
_OUTCOMES = {True: "success", False: "failure", None: "not judged"}


class ReplayError(MeraError):
    """The agent or the environment no longer does what the tape says. `step` is the first that differs."""

    def __init__(self, difference: Difference) -> None:
        super().__init__(difference)
        self.difference = difference
        self.step = difference.step

    def __str__(self) -> str:
        return f"{self.difference}\nUndo the change, or record the tape again."


def replay(tape: Tape, agent: Agent, environment: Environment | None = None) -> None:
    """Raise ReplayError unless the tape comes out the same. No model is called.

    With no environment, the observations come from the record too, and only the agent is tested.
    """
    __tracebackhide__ = True  # pytest then shows the user's line, and not ours.
    if not tape.steps:
        return
    recorded = _Recorded(tape)
    episode = Episode(agent, recorded if environment is None else environment, tape, len(tape.calls), _edits(tape))
    recorded.so_far = episode.steps
    if difference := _retrace(tape, episode) or _ending_difference(tape, episode.tape()):
        raise ReplayError(difference)


def resume(tape: Tape, agent: Agent, environment: Environment, model: Model, *, max_calls: int = MAX_CALLS) -> Tape:
    """Carry on from a tape, or from its `prefix`. The recorded actions run again first, to restore the environment."""
    episode = Episode(agent, environment, _child_of(tape), max(max_calls, len(tape.calls)), _edits(tape))
    if difference := _retrace(tape, episode):
        raise ReplayError(difference)
    return episode.finish(model)


def fork(
    tape: Tape,
    agent: Agent,
    environment: Environment,
    model: Model,
    *,
    at: int,
    edit: str | Reply | None = None,
    max_calls: int = MAX_CALLS,
) -> Tape:
    """A new tape that keeps the steps before `at`, and goes on with `model`. The agent's prompts may have changed.

    `edit` replaces that step's text. A Reply replaces the whole answer that the step is part of.
    """
    return branch(tape, agent, environment, at, edit, max_calls).finish(model)


def branch(
    tape: Tape, agent: Agent, environment: Environment, at: int, edit: str | Reply | None, max_calls: int
) -> Episode:
    """The fork, up to its first new model call."""
    if not 0 <= at < len(tape.steps):
        raise InputError(f"There is no step {at}: the tape has {len(tape.steps)}, counted from 0. Give one of those.")
    step, answer = tape.steps[at], None
    if step.kind == "observation" or step.call is None:
        if isinstance(edit, Reply):
            raise InputError(f"Step {at} is an observation, which no model gave. Replace it with text.")
        kept = tape.prefix(at)
        edits = _edits(kept) | ({} if edit is None else {at: edit})
    elif step.stack and isinstance(edit, str):
        raise InputError(f"Step {at} is an action of the program {step.stack[0]}. Edit the program, or the call of it.")
    else:
        first = _first_step(tape, step.call)
        kept = tape.prefix(first)
        edits = _edits(kept)
        answer = _edited(tape.calls[step.call].reply, at - first, edit) if isinstance(edit, str) else edit
    limit = max(max_calls, len(kept.calls) + (answer is not None))
    episode = Episode(agent, environment, _child_of(tape), limit, edits)
    if difference := _retrace(kept, episode, new_prompts=True):
        raise ReplayError(difference)
    if answer is not None:
        if episode.request is None:
            raise ReplayError(Difference(len(episode.steps), "its length", str(step), _END))
        episode.advance(Answered(answer, "edit"))
    return episode


def _retrace(tape: Tape, episode: Episode, new_prompts: bool = False) -> Difference | None:
    """Answer the episode's calls from the tape, and stop at the first difference, before it can lead to an action."""
    checked = 0
    for index, call in enumerate(tape.calls):
        if difference := step_difference(tape.steps, episode.steps, checked):
            return difference
        checked = len(episode.steps)
        if episode.request is None:
            break
        changed = prompt_difference(min(checked, _first_step(tape, index)), call.request, episode.request)
        if changed and not new_prompts:
            return changed
        # The teacher never answered the new prompt, so its old answer must not become a key for it.
        episode.advance(Answered(call.reply, "edit") if changed else call.answered)
    if difference := step_difference(tape.steps, episode.steps, checked):
        return difference
    made = len(episode.steps)
    return Difference(made, "its length", str(tape.steps[made]), _END) if made < len(tape.steps) else None


def _ending_difference(tape: Tape, again: Tape) -> Difference | None:
    count = len(tape.steps)
    # A log of calls lacks the last result or words, since no request holds them, and doesn't say why it stops.
    if tape.ended is not None:
        if len(again.steps) > count:
            return Difference(count, "its length", _END, str(again.steps[count]))
        if again.ended != tape.ended:
            return Difference(count - 1, "what follows it", _SEQUELS[tape.ended], _SEQUELS[not tape.ended])
    if tape.success is not None and again.success != tape.success:
        return Difference(count - 1, "the outcome", _OUTCOMES[tape.success], _OUTCOMES[again.success])
    return None


def _child_of(tape: Tape) -> Tape:
    """One prefix can be continued in many ways, and the lake must not take those for one conversation."""
    return Tape(id=new_id(), parent=tape.id, scenario=tape.scenario, seed=tape.seed)


def _first_step(tape: Tape, call: int) -> int:
    return next((index for index, step in enumerate(tape.steps) if step.call == call), len(tape.steps))


def _edits(tape: Tape) -> dict[int, str]:
    return {index: step.text for index, step in enumerate(tape.steps) if step.edited}


def _edited(reply: Reply, position: int, text: str) -> Reply:
    """`position` counts the reply's steps: its words if it has any, and then its calls."""
    index = position - bool(reply.content or not reply.tool_calls)
    if index < 0:
        return replace(reply, content=text)
    calls = (ToolCall(call.name, text) if place == index else call for place, call in enumerate(reply.tool_calls))
    return replace(reply, tool_calls=tuple(calls))


class _Recorded:
    """An environment that gives the tape's own observations."""

    def __init__(self, tape: Tape) -> None:
        self._tape = tape
        self.so_far: Sequence[Step] = ()

    def reset(self, seed: int, /) -> str:
        return self._tape.steps[0].text

    def call(self, tool: str, arguments: Json, /) -> str:
        return self._next() or ""

    def hear(self, words: str, /) -> str | None:
        return self._next()

    def is_over(self) -> bool:
        return self._tape.ended is not False and len(self.so_far) >= len(self._tape.steps) - 1

    def succeeded(self) -> bool:
        return bool(self._tape.success)

    def _next(self) -> str | None:
        steps, index = self._tape.steps, len(self.so_far)
        return steps[index].text if index < len(steps) else None
