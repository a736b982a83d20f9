"""True answers in the lake. Rows are only added, so a pinned snapshot keeps the labels that its cycle had."""

import uuid
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Literal

import orjson
import pyarrow as pa

from mera.core.chat import Reply, Request
from mera.core.errors import InputError
from mera.core.values import Json, dumps
from mera.lake.manifest import Lake, Snapshot
from mera.lake.parquet import table_of
from mera.lake.queries import at_positions, connect
from mera.lake.tapes import named_tape

Name = tuple[Literal["call_id", "tape_id"], str]
# A response's id names a call only if no other has it. Mocks and some proxies give every response the same one.
_NAMED = """
WITH calls AS (
    SELECT id, response_id, tape_id, trace, timestamp, turn, depth, c.position FROM _calls c JOIN _links USING (id)
), by_call AS (
    SELECT kind, name, id FROM names JOIN calls ON kind = 'call_id' AND id = name
    UNION ALL SELECT kind, name, min(id) FROM names JOIN calls ON kind = 'call_id' AND response_id = name
    GROUP BY kind, name HAVING count(*) = 1
), on_tape AS (
    SELECT kind, name, calls.* FROM names JOIN calls ON kind = 'tape_id' AND tape_id = name
    UNION ALL SELECT kind, name, calls.* FROM names JOIN calls ON kind = 'tape_id' AND tape_id = hashed
    UNION ALL SELECT kind, name, calls.* FROM names JOIN calls ON kind = 'tape_id' AND trace = hashed
), found AS (
    FROM by_call UNION ALL SELECT kind, name, id FROM on_tape
    QUALIFY row_number() OVER (PARTITION BY name ORDER BY turn DESC, timestamp DESC, depth DESC, position DESC) = 1
)
SELECT kind, name, id, request, output, answer FROM found JOIN _calls USING (id) LEFT JOIN labels ON slice_id = id
"""
_LISTED = """
SELECT id, tape_id, split, answer, labels.source, labels.ingested_at FROM labels JOIN _slices ON id = slice_id
ORDER BY position
"""


@dataclass(frozen=True)
class NamedCall:
    id: str
    text: str
    """Its request and its answer, as they are stored."""
    answer: Reply
    label: Reply | None


@dataclass(frozen=True)
class Label:
    call_id: str
    tape_id: str
    split: str
    answer: Reply
    source: str
    imported_at: datetime


@dataclass(frozen=True)
class Standing:
    answer: Reply
    source: str
    position: int
    """A later label's is higher."""


def standing_labels(snapshot: Snapshot, ids: Sequence[str]) -> dict[str, Standing]:
    """Of these calls. It reads no call, and so is quick in a lake of any size."""
    query = """SELECT slice_id, answer, source, position FROM labels
               JOIN (SELECT slice_id, max(position) AS position FROM _labels GROUP BY slice_id) USING (slice_id)
               WHERE slice_id IN (SELECT unnest(string_split(?, ' ')))"""
    with connect(snapshot) as db:
        rows = db.execute(query, [" ".join(ids)]).fetchall()
    return {id: Standing(_reply(answer), source, position) for id, answer, source, position in rows}


def positions_of(snapshot: Snapshot, ids: Sequence[str]) -> dict[str, int]:
    query = "SELECT id, position FROM _calls WHERE id IN (SELECT unnest(?::VARCHAR[]))"
    with connect(snapshot) as db:
        return dict(db.execute(query, [list(ids)]).fetchall())


def call_at(snapshot: Snapshot, id: str, position: int) -> tuple[Request, NamedCall] | None:
    """Its position spares a pass over the lake. None if it has expired or was forgotten."""
    query = f"SELECT request, output FROM _calls WHERE {at_positions([position])} AND id = ?"
    with connect(snapshot) as db:
        row = db.execute(query, [id]).fetchone()
    if row is None:
        return None
    (request, output), label = row, standing_labels(snapshot, [id]).get(id)
    return Request(orjson.loads(request)), NamedCall(
        id, request + output, _reply(output), label.answer if label else None
    )


def find_calls(snapshot: Snapshot, names: Sequence[Name]) -> Iterator[tuple[Name, NamedCall]]:
    """A tape's name stands for its last call. Each may be the stored id or the user's own."""
    columns = {"kind": [kind for kind, _ in names], "name": [name for _, name in names]}
    columns["hashed"] = [named_tape(name) for _, name in names]
    with connect(snapshot) as db:
        db.register("names", pa.table({key: pa.array(values, pa.string()) for key, values in columns.items()}))
        db.execute(_NAMED)
        while rows := db.fetchmany(1000):
            for kind, name, id, request, output, label in rows:
                yield (kind, name), NamedCall(id, request + output, _reply(output), label and _reply(label))


def _reply(stored: str) -> Reply:
    return Reply.from_message(orjson.loads(stored))


def with_labels(head: Snapshot, labels: Mapping[str, tuple[Reply | None, str]]) -> Snapshot:
    """From each call's id to its label and that label's source. None withdraws one."""
    with connect(head) as db:
        ((position,),) = db.sql("SELECT coalesce(max(position), 0) + 1 FROM _labels").fetchall()
    now = datetime.now(UTC)
    rows: list[Json] = [
        {"id": uuid.uuid4().hex, "slice_id": id, "answer": answer and dumps(answer.to_message()), "source": source}
        | {"ingested_at": now, "position": position}
        for id, (answer, source) in labels.items()
    ]
    return head.adding("labels", [table_of(rows, "labels")]).compacted()


def labels_in(snapshot: Snapshot) -> list[Label]:
    with connect(snapshot) as db:
        rows: list[Any] = db.sql(_LISTED).fetchall()
    return [Label(id, tape, split, _reply(answer), *rest) for id, tape, split, answer, *rest in rows]


def withdraw(lake: Lake, ids: Sequence[str], sources: Sequence[str]) -> int:
    """The labels of these calls or tapes, and those that came from these files. Gives their number."""
    with lake.writing() as head:
        names: list[Name] = [name for id in ids for name in (("call_id", id), ("tape_id", id))]
        standing = labels_in(head)
        calls = [(name, call.id) for (_, name), call in find_calls(head, names)]
        gone = set[str]()
        for name in (*ids, *sources):
            named = {id for own, id in calls if own == name}
            if name in ids:
                found = [one for one in standing if one.call_id in named or one.tape_id in (name, named_tape(name))]
            else:
                files = {source for source in {one.source for one in standing} if _is_from(source, name)}
                found = [one for one in standing if one.source in files]
            if not found:
                raise InputError(f"{name!r} has no label, so none was withdrawn. `mera labels list` shows them.")
            gone.update(one.call_id for one in found)
        lake.commit(with_labels(head, dict.fromkeys(gone, (None, ""))))
    return len(gone)


def _is_from(source: str, file: str) -> bool:
    """By its name, or by its path however that is spelled."""
    return file == source.rpartition("/")[2] or Path(file).resolve() == Path(source).resolve()


def withdraw_one(lake: Lake, id: str, wait_seconds: float) -> bool:
    """By the call's stored id. False if it has no label."""
    with lake.writing(wait_seconds) as head:
        if has_one := bool(standing_labels(head, [id])):
            lake.commit(with_labels(head, {id: (None, "")}))
    return has_one
