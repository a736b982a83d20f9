"""The lake's tapes, read back as `Tape`s."""

from collections.abc import Iterator, Sequence

import orjson

from mera.core.chat import INSTRUCTION_ROLES, Reply, Request, text_of
from mera.core.errors import InputError
from mera.core.slices import Usage
from mera.core.values import Json
from mera.episodes.tape import Call, Step, Tape
from mera.traces.lake import Snapshot
from mera.traces.sql import PLACE, connect
from mera.traces.tapes import named_tape

_OUTCOMES = "SELECT tape_id, min(score) > 0 AS success FROM feedback WHERE name = 'success' GROUP BY tape_id"
_LIST = f"""
WITH calls AS (
    SELECT tape_id, split, served_by, scenario, seed, {PLACE} AS place FROM _calls JOIN _links USING (id)
), tapes AS (
    SELECT tape_id, min(split) AS split, min(scenario) AS scenario, min(seed) AS seed, count(*) AS calls,
           count(*) FILTER (served_by = 'teacher') AS teacher_calls, max(place) AS place
    FROM calls GROUP BY tape_id
)
SELECT tape_id AS tape, split, scenario, seed, calls, teacher_calls, success
FROM tapes LEFT JOIN ({_OUTCOMES}) USING (tape_id)
WHERE NOT $failed OR NOT success ORDER BY place DESC LIMIT $limit
"""
_CALLS = """
SELECT request, output, served_by, input_tokens, output_tokens, cached_tokens, usage_estimated,
       defect, agent, node, scenario, seed
FROM _calls c JOIN _links USING (id) WHERE tape_id = ?
ORDER BY turn NULLS LAST, depth, timestamp, c.position
"""


def list_tapes(snapshot: Snapshot, limit: int, failed: bool) -> list[Json]:
    """Newest first."""
    with connect(snapshot) as db:
        rows: list[Json] = db.sql(_LIST, params={"limit": limit, "failed": failed}).to_arrow_table().to_pylist()
    return rows


def read_tape(snapshot: Snapshot, name: str) -> Tape:
    """`name` is a `tape_id`, the start of one, or the id that the tape had in its source."""
    with connect(snapshot) as db:
        named = named_tape(name)
        matching = "SELECT DISTINCT tape_id FROM _links WHERE tape_id = ? OR starts_with(tape_id, ?) ORDER BY 1"
        found = [id for (id,) in db.execute(matching, [named, name]).fetchall()]
        if not found:
            raise InputError(
                f"There is no file {name}, and no such tape in the lake. `mera tape list` shows the tapes."
            )
        if len(found) > 1 and named not in found:
            raise InputError(f"{len(found):,} tapes start with {name!r}, such as {found[0]}. Give more of the id.")
        id = named if named in found else found[0]
        rows = db.sql(_CALLS, params=[id]).to_arrow_table().to_pylist()
        outcome = db.execute(f"SELECT success FROM ({_OUTCOMES}) WHERE tape_id = ?", [id]).fetchone()
    calls, seed = tuple(map(_call, rows)), rows[0]["seed"]
    return Tape(
        id=id,
        scenario=rows[0]["scenario"],
        seed=seed,
        success=outcome[0] if outcome else None,
        steps=tuple(_steps(calls)),
        calls=calls,
    )


def _call(row: Json) -> Call:
    return Call(
        agent=row["agent"] or "",
        node=row["node"] or "",
        request=Request(orjson.loads(row["request"])),
        reply=Reply.from_message(orjson.loads(row["output"])),
        served_by=row["served_by"],
        usage=Usage(row["input_tokens"], row["output_tokens"], row["cached_tokens"], row["usage_estimated"]),
        defect=row["defect"],
    )


def _steps(calls: Sequence[Call]) -> Iterator[Step]:
    """A call adds the messages that its agent's last call did not cover, and then its own answer."""
    latest: dict[str, int] = {}
    for index, call in enumerate(calls):
        messages, earlier = call.request.messages, latest.get(call.agent)
        covered = 0 if earlier is None else len(calls[earlier].request.messages) + 1
        if "/" in call.agent and covered > len(messages):
            covered = 0  # A sub-agent has been given a new task.
        made = (made for message in messages for made in message.get("tool_calls") or ())
        tools = {each["id"]: each["function"]["name"] for each in made}
        node = "" if earlier is None else calls[earlier].node
        for message in messages[covered:]:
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
