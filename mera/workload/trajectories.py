"""The lake's tapes as trajectories."""

from collections.abc import Iterator, Sequence
from itertools import groupby, zip_longest
from operator import itemgetter
from typing import Any

import orjson

from mera.chain.settings import ChainSettings
from mera.chain.trajectories import UNREADABLE, Trajectory, checked, trajectory_of
from mera.core.chat import MalformedError, Reply, Request, text_of
from mera.episodes import Agent, Tape
from mera.episodes.tape import Call
from mera.traces.dataset import Dataset
from mera.traces.lake import Snapshot
from mera.traces.sql import connect
from mera.traces.tagged import TAGGED_NODE, Tagged, read_steps

_OUTCOMES = "SELECT tape_id, min(score) > 0 FROM feedback WHERE name = 'success' GROUP BY tape_id"
_CALLS = """
SELECT tape_id, request, output, agent, node, served_by, defect FROM _calls c JOIN _links USING (id)
WHERE tape_id IN (SELECT unnest(?::VARCHAR[])) ORDER BY tape_id, turn NULLS LAST, timestamp, c.position
"""


def train_trajectories(
    snapshot: Snapshot, data: Dataset, team: Agent, settings: ChainSettings
) -> Iterator[Trajectory | str]:
    """For each tape of the train split, its trajectory or why there is none."""
    with connect(snapshot) as db:
        outcomes = dict(db.sql(_OUTCOMES).fetchall()) | dict.fromkeys(data.failed_tapes, False)
        db.execute(_CALLS, [list({slice.tape_id for slice in data.splits["train"]})])
        for id, group in groupby(iter(db.fetchone, None), itemgetter(0)):
            rows = list(group)
            tape = Tape(id=id, seed=None, success=outcomes.get(id), calls=tuple(map(_call, rows)))
            if any(defect for *_, defect in rows):
                yield "has a defective answer"
            elif all((call.node, call.served_by) == (TAGGED_NODE, "teacher") for call in tape.calls):
                yield _as_ingested(tape, [orjson.loads(row[2]).get("reasoning_content") or "" for row in rows], team)
            else:
                yield trajectory_of(tape, team, settings)


def _call(row: Sequence[Any]) -> Call:
    _, request, output, agent, node, served_by, _ = row
    asked, reply = Request(orjson.loads(request)), Reply.from_message(orjson.loads(output))
    return Call(agent=agent or "", node=node or "", request=asked, reply=reply, served_by=served_by)


def _as_ingested(tape: Tape, thoughts: Sequence[str], team: Agent) -> Trajectory | str:
    """A tape that came in the tagged form has its tags already."""
    steps: list[Tagged] = []
    for call, following, thought in zip_longest(tape.calls, tape.calls[1:], thoughts):
        try:
            steps += read_steps(thought)
        except MalformedError:
            return UNREADABLE
        steps += [*map(Tagged.calling, call.reply.tool_calls)] or [Tagged("answer", call.reply.content)]
        if following:
            steps.append(Tagged("observation", text_of(following.request.messages[-1])))
    task = text_of(tape.calls[0].request.messages[-1])
    return checked(Trajectory(tape.id, task, tuple(steps), tape.success), team)
