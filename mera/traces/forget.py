"""Remove calls from the lake for good.

This is the one thing that changes a stored file. It must, since older snapshots name the same files.
"""

from dataclasses import dataclass
from datetime import datetime

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from mera.traces.lake import Lake, read_parquet, write_parquet
from mera.traces.schemas import conformed
from mera.traces.signing import with_signatures
from mera.traces.sql import connect
from mera.traces.tapes import named_tape

# A call with no time of its own counts from when it was ingested.
_IN_RANGE = "coalesce(timestamp, ingested_at) >= $since AND coalesce(timestamp, ingested_at) < $until"
_CALLS = f"""
CREATE TABLE chosen AS
WITH calls AS (SELECT * FROM _calls JOIN _links USING (id)), named AS (
    SELECT * FROM calls WHERE list_contains($tapes, tape_id) OR list_contains($tapes, trace) OR {_IN_RANGE}
), starts AS (
    SELECT tape_id, min(depth) AS depth, min(timestamp) AS timestamp FROM named GROUP BY tape_id
)
-- A tape's later calls repeat its earlier ones in their history.
SELECT c.id, c.tape_id, c.trace, c.asked, c."end" FROM calls c JOIN starts s USING (tape_id)
WHERE c.id IN (SELECT id FROM named)
   OR (c.parent IS NOT NULL AND coalesce(c.timestamp >= s.timestamp, c.depth > s.depth))
"""
_QUARANTINE = f"""
SELECT id FROM _quarantine
WHERE ($everything AND reason IS NOT NULL)
   OR list_contains($tapes, tape_id) OR list_contains($tapes, trace) OR {_IN_RANGE}
   OR tape_id IN (SELECT tape_id FROM chosen) OR trace IN (SELECT trace FROM chosen)
   OR parent IN (SELECT unnest([asked, "end"]) FROM chosen)
"""
_KNOWN = """
FROM (SELECT tape_id, trace FROM _links UNION ALL SELECT tape_id, trace FROM _quarantine
      UNION ALL SELECT tape_id, trace FROM _feedback)
WHERE list_has_any(?, [tape_id, trace]) LIMIT 1
"""
_FEEDBACK = f"""
SELECT id FROM _attached
WHERE list_contains($tapes, tape_id) OR list_contains($tapes, trace) OR {_IN_RANGE}
   OR slice_id IN (SELECT id FROM chosen)
   OR (slice_id IS NULL AND tape_id IN (SELECT tape_id FROM chosen))
"""


@dataclass(frozen=True)
class Selection:
    tapes: tuple[str, ...] = ()
    """Each a `tape_id`, or the id that the source gave the conversation or the trace."""
    span: tuple[datetime, datetime] | None = None
    quarantine: bool = False
    """All of it: a record that couldn't be read has no tape or time to find it by."""


@dataclass(frozen=True)
class Forgotten:
    slice_ids: frozenset[str]
    tapes: int
    quarantined: int
    feedback: int
    unknown: list[str]
    """The names that no tape in the lake has, or ever had."""


def forget(lake: Lake, selection: Selection, *, dry_run: bool = False) -> Forgotten:
    """A call's link stays. It holds only hashes, and keeps the next ingest of the same file from bringing it back."""
    since, until = (time.replace(tzinfo=None) for time in selection.span) if selection.span else (None, None)
    wanted = {"tapes": [*selection.tapes, *map(named_tape, selection.tapes), ""], "since": since, "until": until}
    with lake.writing() as head:
        with connect(head) as db:
            calls = db.execute(_CALLS, wanted).sql("SELECT id, tape_id FROM chosen").fetchall()
            bad = db.execute(_QUARANTINE, wanted | {"everything": selection.quarantine}).fetchall()
            feedback = db.execute(_FEEDBACK, wanted).fetchall()
            unknown = [
                name for name in selection.tapes if not db.execute(_KNOWN, [[name, named_tape(name)]]).fetchone()
            ]
        if not dry_run:
            lake.sweep(0)
            # Calls go last, so that after a crash the same command still finds what belongs to them.
            for table, rows in (("quarantine", bad), ("feedback", feedback), ("calls", calls)):
                _remove(lake, table, {row[0] for row in rows}, last={*head.paths(table)})
            lake.commit(snapshot := with_signatures(head))
            lake.sweep(0)
            live = {id for path in snapshot.paths("signatures") for id in _ids(path)}
            stale = {id for path in (lake.root / "signatures").glob("*.parquet") for id in _ids(str(path))} - live
            _remove(lake, "signatures", stale, last=set())
    ids, tape_ids = (frozenset(call[column] for call in calls) for column in (0, 1))
    return Forgotten(ids, len(tape_ids), len(bad), len(feedback), unknown)


def _ids(path: str) -> list[str]:
    ids: list[str] = pq.read_table(path, columns=["id"], partitioning=None)["id"].to_pylist()
    return ids


def _remove(lake: Lake, table: str, ids: set[str], *, last: set[str]) -> None:
    unwanted = pa.array(ids, pa.string())
    for path in sorted((lake.root / table).glob("*.parquet"), key=lambda path: str(path) in last) if ids else ():
        if not ids.isdisjoint(_ids(str(path))):
            write_parquet(path, table, (_without(piece, unwanted, table) for piece in read_parquet(path, table)))


def _without(piece: pa.Table, ids: pa.Array, table: str) -> pa.Table:
    gone = pc.is_in(piece["id"], ids)
    kept = piece.filter(pc.invert(gone))
    if table not in ("quarantine", "feedback"):
        return kept
    # These have no link to remember them by, so a row with nothing but its id stays.
    return pa.concat_tables([kept, conformed(piece.filter(gone).select(["id"]), table)])
