"""The lake's tapes, read back as `Tape`s."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import orjson

from mera.core.chat import CHAT_API, INSTRUCTION_ROLES, Reply, Request, text_of
from mera.core.errors import InputError
from mera.core.slices import Usage
from mera.core.values import Json
from mera.episodes.tape import Call, Step, Tape
from mera.lake.manifest import Snapshot
from mera.lake.queries import TIER, additions, at_positions, attached, connect, is_withdrawn
from mera.lake.tapes import named_tape

THUMBS = "thumbs"
"""The name of the feedback that the dashboard gives."""
_PART = """
CREATE OR REPLACE TABLE part AS
SELECT held.*, _calls.position, timestamp, span, response_id, served_by, scenario, seed, turn
FROM _calls JOIN held USING (id) WHERE {}
"""
_CANDIDATES = """
CREATE OR REPLACE TABLE candidates AS WITH names AS (SELECT unnest([id, span, response_id]) AS name FROM part)
FROM _feedback WHERE span IN (FROM names) OR "call" IN (FROM names) OR trace IN (SELECT trace FROM part)
    OR tape IN (SELECT tape_id FROM part) OR tape_id IN (SELECT tape_id FROM part)
"""
# Another tape may share a trace or a response's id, so only the whole lake can place such feedback.
_IS_PLAIN = """
SELECT count(*) = 0 FROM candidates
WHERE NOT coalesce(span IN (SELECT span FROM part) OR "call" IN (SELECT id FROM part), false)
  AND ("call" IS NOT NULL OR trace IS NOT NULL OR (span IS NOT NULL AND tape IS NULL))
"""
_GIVEN = f"""
CREATE OR REPLACE TABLE given AS
SELECT id, slice_id, tape_id, name, score, value, comment, timestamp, source, {is_withdrawn("a")} AS withdrawn
FROM (:attached) a WHERE tape_id IN (SELECT tape_id FROM part)
"""
_CALLS = f"""
WITH own AS MATERIALIZED (
    SELECT _calls.* EXCLUDE (instructions, user_lines), split FROM _calls JOIN held USING (id) WHERE :where
)
SELECT own.* REPLACE ({TIER} AS tier), places, signature
FROM own JOIN ({additions("own", "held")}) USING (id) LEFT JOIN _prompts USING (prompt_id) ORDER BY rank
"""
_FACTS = ("id", "timestamp", "split", "model", "route", "tier", "reason", "version", "seconds", "cost", "signature")


@dataclass(frozen=True)
class Recorded:
    tape: Tape
    facts: list[Json]
    """For each call, what the lake knows of it beside what was said."""
    feedback: list[Json]
    """Oldest first, with what has been withdrawn."""

    @cached_property
    def answers(self) -> list[list[int]]:
        """For each call, the steps of its own answer. Its request may also hold answers that were never logged."""
        said: list[list[int]] = [[] for _ in self.tape.calls]
        for index, step in enumerate(self.tape.steps):
            if step.kind != "observation" and step.call is not None:
                said[step.call].append(index)
        return [said[n][-len([*_said(call.reply, call, n)]) :] for n, call in enumerate(self.tape.calls)]

    @cached_property
    def marks(self) -> dict[str | None, bool]:
        """Whether each marked call is right, by its id. Under None, whether the tape has a thumbs-up."""
        return marks_among(self.feedback)


def marks_among(feedback: Iterable[Json]) -> dict[str | None, bool]:
    """By `slice_id`. Where several stand, a bad one decides, as it does in training and in a canary's test."""
    marks: dict[str | None, bool] = {}
    for one in filter(is_mark, feedback):
        marks[one["slice_id"]] = marks.get(one["slice_id"], True) and one["score"] > 0
    return marks


def is_mark(feedback: Json) -> bool:
    return bool(feedback["name"] == THUMBS and feedback["score"] is not None and not feedback["withdrawn"])


def gather(db: Any, condition: str, parameters: Sequence[object]) -> str:
    """Fills `part` with the calls whose links meet the condition, and `given` with their feedback, withdrawn too.

    Gives a condition that finds those calls again.
    """
    columns = 'id, tape_id, split, trace, depth, added, parent, "end", asked'
    # A link's `added` is its call's `position`, though early lakes lack it.
    places = [added for (added,) in db.execute(f"SELECT added FROM _links WHERE {condition}", parameters).fetchall()]
    where = at_positions(places)
    near = at_positions(places, "added")  # It spares the other columns of most files.
    db.execute(f"CREATE OR REPLACE TABLE held AS SELECT {columns} FROM _links WHERE {near} AND {condition}", parameters)
    ((is_plain,),) = db.execute(_PART.format(where)).execute(_CANDIDATES).execute(_IS_PLAIN).fetchall()
    calls, links = ("part", "part") if is_plain else ("_calls", "_links")
    db.execute(_GIVEN.replace(":attached", attached(calls, links, "candidates", withdrawn_too=True)))
    return where


def read_tape(snapshot: Snapshot, name: str) -> Tape:
    return read_recorded(snapshot, name).tape


def read_recorded(snapshot: Snapshot, name: str) -> Recorded:
    """`name` is a `tape_id`, the start of one, or the id that the tape had in its source."""
    with connect(snapshot) as db:
        named = named_tape(name)
        matching = "SELECT DISTINCT tape_id FROM _links WHERE tape_id = ? OR starts_with(tape_id, ?) ORDER BY 1"
        found = [id for (id,) in db.execute(matching, [named, name]).fetchall()]
        if not found:
            raise InputError(
                f"There is no such conversation in the lake, and no such file: {name}. "
                "`mera tape list` shows the conversations."
            )
        if len(found) > 1 and named not in found:
            raise InputError(
                f"The ids of {len(found):,} conversations start with {name!r}, such as {found[0]}. Give more of the id."
            )
        id = named if named in found else found[0]
        rows = db.sql(_CALLS.replace(":where", gather(db, "tape_id = ?", [id]))).to_arrow_table().to_pylist()
        feedback = db.sql("FROM given ORDER BY timestamp").to_arrow_table().to_pylist()
    if not rows:
        raise InputError(f"The conversation {id} has been forgotten. `mera tape list` shows the others.")
    calls = tuple(map(_call, rows))
    outcomes = [one["score"] for one in feedback if one["name"] == "success" and one["score"] is not None]
    tape = Tape(
        id=id,
        scenario=rows[0]["scenario"],
        seed=rows[0]["seed"],
        success=min(outcomes) > 0 if outcomes else None,
        steps=tuple(_steps(calls, [row["places"] for row in rows])),
        calls=calls,
    )
    facts = [{name: row[name] for name in _FACTS} | {"verdicts": orjson.loads(row["verdicts"] or "{}")} for row in rows]
    return Recorded(tape, facts, feedback)


def find_call(snapshot: Snapshot, name: str) -> tuple[str, str] | None:
    """Its id and its tape's, by its id or its response's. Of calls that share a response's id, the last to arrive."""
    by_response = "(SELECT arg_max(id, c.position) FROM _calls c WHERE response_id = ?)"
    with connect(snapshot) as db:
        for wanted in ("?", by_response):
            if found := db.execute(f"SELECT id, tape_id FROM _links WHERE id = {wanted} LIMIT 1", [name]).fetchall():
                return found[0][0], found[0][1]
    return None


def _call(row: Json) -> Call:
    return Call(
        agent=row["agent"] or "",
        node=row["node"] or "",
        request=Request(orjson.loads(row["request"]), row["api"] or CHAT_API),
        reply=Reply.from_message(orjson.loads(row["output"])),
        served_by=row["served_by"],
        usage=Usage(
            row["input_tokens"],
            row["output_tokens"],
            row["cached_tokens"],
            row["usage_estimated"],
            row["cache_write_tokens"] or 0,
        ),
        defect=row["defect"],
    )


def instructions_by_step(tape: Tape) -> dict[int, list[str]]:
    """Each instruction that a call saw and its agent's last call did not, by the step that it comes before."""
    first_steps: dict[int, int] = {}
    for index, step in enumerate(tape.steps):
        if step.kind != "observation" and step.call is not None:
            first_steps.setdefault(step.call, index)
    shown: dict[int, list[str]] = defaultdict(list)
    latest: dict[str, list[str]] = {}
    for number, index in first_steps.items():
        call = tape.calls[number]
        texts = [text_of(message) for message in call.request.messages if message["role"] in INSTRUCTION_ROLES]
        while index and tape.steps[index - 1].kind == "observation":
            index -= 1
        if new := [text for text in texts if text and text not in latest.get(call.agent, ())]:
            shown[index] += new
        latest[call.agent] = texts
    return dict(shown)


def _steps(calls: Sequence[Call], places: Sequence[Sequence[int]]) -> Iterator[Step]:
    """`places` has, for each call, those of the messages that it adds to the tape, and last that of its answer."""
    latest: dict[str, int] = {}
    for index, call in enumerate(calls):
        messages, earlier = call.request.messages, latest.get(call.agent)
        made = (made for message in messages for made in message.get("tool_calls") or ())
        tools = {each["id"]: each["function"]["name"] for each in made}
        node = "" if earlier is None else calls[earlier].node
        for message in (messages[place] for place in places[index][:-1]):
            if message["role"] == "assistant":  # The call that gave it was not logged.
                yield from _said(Reply.from_message(message), call, index)
            elif message["role"] not in INSTRUCTION_ROLES:
                tool = tools.get(message.get("tool_call_id"))
                yield Step(
                    kind="observation", text=text_of(message), tool=tool, agent=call.agent, node=node, call=earlier
                )
        yield from _said(call.reply, call, index)
        latest[call.agent] = index


def _said(reply: Reply, call: Call, index: int) -> Iterator[Step]:
    if reply.content or not reply.tool_calls:
        words = Step(kind="action", text=reply.content, agent=call.agent, node=call.node, call=index)
        yield words.model_copy(update={"kind": "thought"}) if reply.tool_calls else words
    for made in reply.tool_calls:
        yield Step(kind="action", text=made.arguments, tool=made.name, agent=call.agent, node=call.node, call=index)
