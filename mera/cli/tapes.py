"""Commands that record tapes, show them, and play them again."""

import os
import shlex
import textwrap
from collections import Counter
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING

import click

from mera.cli.session import Session, command
from mera.cli.text import table_text
from mera.core.errors import InputError, MeraError
from mera.core.values import Json

if TYPE_CHECKING:
    from mera.episodes import Agent, Endpoint, Tape
    from mera.workload.folder import Workload

_OUTCOMES = {True: "succeeded", False: "failed", None: "not judged"}
_LISTED = ("tape", "split", "scenario", "seed", "calls", "teacher_calls", "success")
_environment = click.option("--environment", metavar="NAME", help="A built-in one, or module:function.")
_library = click.option("--library", type=click.Path(path_type=Path), help="Give the agent the programs in this file.")


def _model_options(function: Callable[..., None]) -> Callable[..., None]:
    options = (
        _environment,
        _library,
        click.option("--version", metavar="VERSION", help="Let this version answer what it can, before the teacher."),
        click.option("--url", metavar="URL", help="Ask this OpenAI-compatible endpoint in the teacher's place."),
        click.option("--model", metavar="NAME", help="The model at --url. The default is teacher.model."),
        click.option("--key-env", metavar="VARIABLE", help="The variable that holds the key for --url."),
    )
    for option in reversed(options):
        function = option(function)
    return function


@command("tape list --failed")
@click.argument("files", metavar="[FILE]...", nargs=-1)
@click.option("--failed", is_flag=True, help="Only episodes that failed.")
@click.option("--limit", type=click.IntRange(1, 10**9), default=20, help="Of the lake's. The default is 20.")
def listing(session: Session, files: tuple[str, ...], failed: bool, limit: int) -> None:
    """List the lake's newest conversations, or those in these tape files and folders."""
    from mera.episodes.search import list_tapes

    if files:
        loaded = ((path, _load(path)) for path in _files(session, files))
        rows = [{"tape": str(path)} | _summary(tape) for path, tape in loaded if not failed or tape.success is False]
    else:
        with session.workload() as workload:
            rows = list_tapes(workload.snapshot("if needed"), limit, marked_bad="success" if failed else None)
    shown = [{key: "" if value is None else value for key, value in row.items() if key in _LISTED} for row in rows]
    if rows:
        session.show(rows, table_text(shown), shlex.join(["tape", "show", rows[0]["tape"]]))
    elif failed:
        session.show(rows, "No conversation is known to have failed.", shlex.join(["tape", "list", *files]))
    else:
        session.show(rows, "The lake has no conversations.", "ingest YOUR_TRACES")


@command("tape show good.json")
@click.argument("name", metavar="TAPE")
def show(session: Session, name: str) -> None:
    """Show a conversation's steps. TAPE is a tape file, or an id in the lake, or the start of one."""
    tape = _open(session, name)
    session.show(_whole(tape), _tape_text(tape))


@command("tape diff good.json bad.json")
@click.argument("old")
@click.argument("new")
def diff(session: Session, old: str, new: str) -> None:
    """Show where two conversations differ."""
    from mera.episodes.differences import aligned

    before, after = _open(session, old), _open(session, new)
    changes = [(removed, added) for same, removed, added in aligned(before.steps, after.steps) if not same]
    first = min(changes[0][0].start, changes[0][1].start) if changes else None
    lines = ["The steps are the same." if first is None else f"The conversations part at step {first}."]
    for removed, added in changes:
        lines += [f"- {_step_text(before, i)}" for i in removed] + [f"+ {_step_text(after, i)}" for i in added]
    lines.append(f"Outcomes: {_OUTCOMES[before.success]}, then {_OUTCOMES[after.success]}.")
    shown = [{"removed": [*removed], "added": [*added]} for removed, added in changes]
    value = {"first_difference": first, "changes": shown, "old": _whole(before), "new": _whole(after)}
    session.show(value, "\n".join(lines))


@command("tape replay tapes/")
@click.argument("names", metavar="TAPE...", nargs=-1, required=True)
@_environment
@_library
def replay(session: Session, names: tuple[str, ...], environment: str | None, library: Path | None) -> None:
    """Play conversations again with no model call, and name the first step that differs. Exits with 1 if one does."""
    from mera import episodes
    from mera.cli.playing import scenario_for

    rows, lines = [], []
    with session.workload() as workload:
        for name in map(str, _files(session, names)):
            tape = _open(session, name, workload)
            _, scenario = scenario_for(workload, environment, tape.scenario, library)
            _require_playable(session, name, tape, scenario.agent)
            try:
                episodes.replay(tape, scenario.agent, scenario.environment())
                rows.append({"tape": name, "same": True, "difference": None})
            except episodes.ReplayError as error:
                rows.append({"tape": name, "same": False, "difference": asdict(error.difference)})
                lines.append(f"{name}: {error.difference}")
    summary = f"{len(rows) - len(lines):,} of {len(rows):,} conversations replayed the same."
    then = next((shlex.join(["tape", "show", str(row["tape"])]) for row in rows if not row["same"]), "")
    session.show(rows, "\n".join([*lines, summary]), then)
    if lines:
        raise click.exceptions.Exit(1)


@command("tape fork bad.json --at 2 --version champion")
@click.argument("name", metavar="TAPE")
@click.option("--at", type=int, default=0, metavar="STEP", help="The first step that may change. The default is 0.")
@click.option("--edit", metavar="TEXT", help="That step's new words, arguments or result.")
@click.option("--tool", metavar="NAME", help="Make that step a call to this tool, with --edit as its arguments.")
@click.option("--out", type=click.Path(path_type=Path, dir_okay=False), help="The default is tapes/ID.json.")
@_model_options
def fork(
    session: Session,
    name: str,
    at: int,
    edit: str | None,
    tool: str | None,
    out: Path | None,
    environment: str | None,
    library: Path | None,
    version: str | None,
    **where: str | None,
) -> None:
    """Keep a conversation up to a step, and go on from there with an edit, a version or another model."""
    from mera.cli.playing import player, scenario_for
    from mera.episodes import Reply, ToolCall
    from mera.episodes.replaying import branch

    with session.workload() as workload:
        tape = _open(session, name, workload)
        chosen, scenario = scenario_for(workload, environment, tape.scenario, library)
        _require_playable(session, name, tape, scenario.agent)
        change = Reply(tool_calls=(ToolCall(tool, edit or "{}"),)) if tool else edit
        world, tape = scenario.environment(), tape.model_copy(update={"scenario": chosen})
        with player(workload, scenario, version, _endpoint(workload, **where)) as finish:
            forked = finish(
                branch(tape, scenario.agent, world, at, change, workload.settings.episodes.max_calls), world
            )
    path = out or session.folder / "tapes" / f"{forked.id}.json"
    forked.save(path)
    then = shlex.join(["tape", "diff", name, str(path)])
    session.show({"path": str(path)} | _whole(forked), f"{_tape_text(forked)}\nWrote {path}.", then)


@command("tape record --environment help-desk --episodes 20")
@click.option("--episodes", type=click.IntRange(1), default=1, help="How many. The default is 1.")
@click.option("--seed", type=click.IntRange(0, 2**62), default=0, help="Of the first episode. The rest count up.")
@click.option("--out", type=click.Path(path_type=Path, file_okay=False), help="A folder. The default is tapes.")
@_model_options
def record(
    session: Session,
    episodes: int,
    seed: int,
    out: Path | None,
    environment: str | None,
    library: Path | None,
    version: str | None,
    **where: str | None,
) -> None:
    """Play episodes, and write a tape file for each."""
    from mera.cli.playing import player, scenario_for
    from mera.episodes import Tape
    from mera.episodes.loop import Episode, new_id

    folder, rows = out or session.folder / "tapes", []
    with session.workload() as workload:
        name, scenario = scenario_for(workload, environment, library=library)
        with player(workload, scenario, version, _endpoint(workload, **where)) as finish:
            for each in range(seed, seed + episodes):
                world, blank = scenario.environment(), Tape(id=new_id(), seed=each, scenario=name)
                tape = finish(Episode(scenario.agent, world, blank, workload.settings.episodes.max_calls), world)
                tape.save(path := folder / f"{each}-{tape.id[:8]}.json")
                rows.append({"tape": str(path)} | _summary(tape))
    won = sum(row["success"] is True for row in rows)
    session.show(
        rows,
        f"{won:,} of {episodes:,} episodes succeeded. Their tape files are in {folder}.",
        f"ingest {shlex.quote(str(folder))}",
    )


listing.name = "list"
tape = click.Group(
    "tape",
    [listing, show, diff, replay, fork, record],
    help="Record, inspect and replay conversations, each of which is kept as a tape.",
)


def _files(session: Session, names: tuple[str, ...]) -> list[Path]:
    """A folder stands for the tape files in it."""
    paths: list[Path] = []
    for path in map(Path, session.locate(names)):
        if not (found := sorted(path.glob("*.json")) if path.is_dir() else [path]):
            raise InputError(f"There is no .json file in {path}. `mera tape record` writes some.")
        paths += found
    return paths


def _load(path: Path) -> "Tape":
    from mera.episodes import Tape

    try:
        return Tape.load(path)
    except MeraError as error:
        if error.__cause__ is None:  # It is a newer format, and the message says what to do.
            raise
        raise InputError(
            f"{path} is not a tape file. Give one from `mera tape record` or Tape.save; for a log, ingest it first."
        ) from error


def _file_of(session: Session, name: str) -> Path | None:
    return path if (path := Path(session.locate([name])[0])).exists() else None


def _open(session: Session, name: str, workload: "Workload | None" = None) -> "Tape":
    if path := _file_of(session, name):
        return _load(path)

    from mera.episodes.recorded import read_tape

    if workload:
        return read_tape(workload.snapshot("if needed"), name)
    with session.workload() as opened:
        return _open(session, name, opened)


def _require_playable(session: Session, name: str, tape: "Tape", agent: "Agent") -> None:
    if tape.seed is None:
        raise InputError(f"{name} has no seed, so no environment can play it. To score its calls, use `mera replay`.")
    if tape.library and not agent.library:
        raise InputError(f"{name} was played with the library {tape.library}. Give its file with --library.")
    is_plain = not (agent.library or agent.sub_agents or any(node.guidance or node.thinks for node in agent.nodes))
    if not _file_of(session, name) and not is_plain:
        raise InputError(
            f"The lake keeps only the calls of {name}, which don't give the exact steps of an agent with "
            "programs, sub-agents, guidance or a thinking node. Give the tape's file."
        )


def _endpoint(workload: "Workload", **where: str | None) -> "Endpoint | None":
    from mera.episodes import Endpoint

    url, model, key_env = where["url"], where["model"], where["key_env"]
    if url is None:
        if model or key_env:
            raise InputError("--model and --key-env describe an endpoint. Give its address with --url.")
        return None
    if not (model := model or workload.settings.teacher.model):
        raise InputError(f"No model is named for {url}. Give --model, or set teacher.model.")
    if key_env and key_env not in os.environ:
        raise InputError(f"The variable {key_env} is not set. Export the key in it.")
    return Endpoint(url, model, os.environ[key_env] if key_env else None)


def _summary(tape: "Tape") -> Json:
    return {
        "scenario": tape.scenario,
        "seed": tape.seed,
        "calls": len(tape.calls),
        "teacher_calls": sum(call.served_by == "teacher" for call in tape.calls),
        "success": tape.success,
    }


def _whole(tape: "Tape") -> Json:
    from mera.episodes.recorded import instructions_by_step
    from mera.episodes.tape import author_of

    told = [{"step": index, "text": text} for index, texts in instructions_by_step(tape).items() for text in texts]
    steps = [step.model_dump() | {"served_by": author_of(tape, index)} for index, step in enumerate(tape.steps)]
    head = {"id": tape.id, "parent": tape.parent, "library": tape.library}
    return head | _summary(tape) | {"instructions": told, "steps": steps}


def _step_text(tape: "Tape", index: int) -> str:
    from mera.episodes.tape import author_of

    step, author = tape.steps[index], author_of(tape, index)
    who = f"  [{', '.join(filter(None, (step.agent, step.node, author)))}]" if author else ""
    return f"{index:>3}  {textwrap.indent(str(step), ' ' * 7).lstrip()}{who}"


def _tape_text(tape: "Tape") -> str:
    from mera.episodes.recorded import instructions_by_step

    served = ", ".join(f"{n} {by}" for by, n in Counter(call.served_by for call in tape.calls).most_common())
    origin = "" if tape.seed is None else f" ({tape.scenario or 'an unnamed scenario'}, seed {tape.seed})"
    told, steps = instructions_by_step(tape), []
    for index in range(len(tape.steps)):
        steps += [f"     instructions: {textwrap.indent(text, ' ' * 7).lstrip()}" for text in told.get(index, ())]
        steps.append(_step_text(tape, index))
    return "\n".join([f"Conversation {tape.id}{origin}: {_OUTCOMES[tape.success]}. Calls: {served or 'none'}.", *steps])
