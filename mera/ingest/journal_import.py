"""Move the gateway's journal into the lake. A call is removed from the one only after it is in the other.

A live trace stays in the journal until the rest of it has arrived.
"""

import time
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from datetime import UTC, datetime
from functools import partial
from pathlib import Path

import orjson

from mera.core.slices import Usage
from mera.core.values import Json, digest, dumps
from mera.ingest.files.entry import Entry
from mera.ingest.formats.spans.envelopes import spans_in, split_by_trace
from mera.ingest.identity import is_random, link_of
from mera.ingest.pipeline import rare_collections
from mera.ingest.reading import Reading
from mera.ingest.records import Action, Call, Feedback, Item, Origin, Rejected, call_of
from mera.ingest.responses_history import earlier_turns, stored_histories
from mera.ingest.rows import RowMaker
from mera.ingest.settings import IngestSettings
from mera.ingest.sources import Source
from mera.ingest.times import parse_time
from mera.lake.journal import DASHBOARD, SOURCE, SPANS_PATH, JournalWriter, Segment, segments
from mera.lake.manifest import Lake, Snapshot
from mera.lake.queries import connect
from mera.lake.tapes import Link
from mera.lake.writer import Writer
from mera.privacy.detection import Kind
from mera.providers.answers import answer_of
from mera.providers.apis import FUNCTIONS
from mera.signatures.tools import Frame

_QUIET_SECONDS = 12
"""OpenTelemetry's exporters send every 5 seconds."""
_MOST_SECONDS, _MOST_WAITING_BYTES = 600, 32 * 2**20


@dataclass
class _Trace:
    records: list[Json] = field(default_factory=list)
    lines: list[bytes] = field(default_factory=list)
    has_root: bool = False
    is_open: bool = False

    def is_due(self, now: float) -> bool:
        ages = [now - record["time"] for record in self.records]
        return not self.is_open and ((self.has_root and min(ages) > _QUIET_SECONDS) or max(ages) > _MOST_SECONDS)


class Arriving:
    def __init__(self) -> None:
        self.waiting: list[bytes] = []
        """The lines to put back in the journal, once `due` has been read."""
        self._traces: dict[str, _Trace] = defaultdict(_Trace)

    def add(self, record: Json, *, is_open: bool) -> None:
        """A record whose file `is_open` will be read again."""
        for id, export in split_by_trace(record["request"]).items():
            trace = self._traces[id]
            trace.records.append(part := record | {"request": export})
            trace.has_root = trace.has_root or any("parent" in s and not s["parent"] for s in spans_in(export))
            trace.is_open |= is_open
            if not is_open:
                trace.lines.append(orjson.dumps(part, option=orjson.OPT_APPEND_NEWLINE))

    def due(self) -> Iterator[Json]:
        now, size = time.time(), 0
        # Where room runs out, the oldest go on as they are.
        for id, trace in sorted(self._traces.items(), key=lambda item: -item[1].records[0]["time"]):
            if id and not trace.is_due(now) and (size := size + sum(map(len, trace.lines))) <= _MOST_WAITING_BYTES:
                self.waiting += trace.lines
                trace.records = []
        return (record for trace in self._traces.values() for record in trace.records)


_MOST_BYTES = 64 * 2**20
"""Of the journal, in one commit."""

Price = Callable[[Usage, str | None], float | None]
"""By the call's model. None where it is unknown."""


def absorb(
    lake: Lake, journal: Path, price: Price, *, open_too: bool, arriving_too: bool = True, wait_seconds: float = -1
) -> int:
    """`price` is the teacher's. With `open_too`, files that are still being written are read, and kept.

    With `arriving_too`, a trace is read as it stands, though more of it may be on its way. Otherwise it is put
    back, and the result is how many bytes were.
    """
    last = max((segment.path for segment in segments(journal) if open_too or segment.is_complete), default=None)
    done, put_back = set[Path](), 0
    while last:
        with lake.writing(wait_seconds) as head, rare_collections():
            waiting = (s for s in segments(journal) if s.path <= last and s.path not in done)
            if not (batch := _first_few(s for s in waiting if open_too or s.is_complete)):
                break
            arriving = None if arriving_too else Arriving()
            if (snapshot := _written(head, _records(batch, arriving), price, lake.gate_share)) != head:
                lake.commit(snapshot.noting(unmined=True).compacted())
            if arriving and arriving.waiting:
                with closing(JournalWriter(journal)) as back:
                    back.append(lines := b"".join(arriving.waiting))
                put_back += len(lines)
            for segment in batch:
                done.add(segment.path)
                if segment.is_complete:
                    segment.remove()
    return put_back


def own_id(request: Json, response: object, time: float) -> str | None:
    """The id that ingest would give this call."""
    call = call_of(Origin(SOURCE, parse_time(time)), request, answer_of(response, bare=False))
    return link_of(call, Frame.of(call.request)).id if isinstance(call, Call) else None


def _first_few(waiting: Iterable[Segment]) -> list[Segment]:
    batch, size = [], 0
    for segment in waiting:
        batch.append(segment)
        if (size := size + segment.size) > _MOST_BYTES:
            break
    return batch


def _records(batch: Sequence[Segment], arriving: Arriving | None) -> Iterator[Json]:
    for segment in batch:
        if segment.is_damaged:
            yield {"kind": "damage", "id": segment.path.name, "time": datetime.now(UTC).timestamp(), "redacted": []}
        for record in segment.records():
            if arriving and record["kind"] == "spans":
                arriving.add(record, is_open=not segment.is_complete)
            else:
                yield record
    yield from arriving.due() if arriving else ()


def _written(head: Snapshot, records: Iterable[Json], price: Price, gate_share: float | None) -> Snapshot:
    reading, redacted = Reading(IngestSettings()), set[Kind](head.manifest.redacted)
    rows = RowMaker.of_redacted(redacted)
    served: set[tuple[str | None, str]] = set()
    told: list[tuple[Link, Json]] = []

    def items() -> Iterator[Item]:
        for record in records:
            redacted.update(record["redacted"])
            if record["kind"] == "audit":
                writer.add("audits", record["request"] | {"id": record["id"], "timestamp": parse_time(record["time"])})
                continue
            for id in record["request"].get("withdraws", ()) if record["kind"] == "feedback" else ():
                writer.add("feedback", {"id": digest(["withdrawal", id]), "withdraws": id})
            yield from _read(record, reading)

    with Writer(head, gate_share) as writer:
        for item in reading.finished(items(), partial(stored_histories, head), partial(earlier_turns, head)):
            if isinstance(item, Call) and item.served:
                link, row = rows.linked(item)
                served.add((row["response_id"], link.end))
                # Its own id keeps it apart from a repeat. The alias lets the agent's own record of it be known.
                link.id, link.alias = item.served["id"], item.served.get("alias") or link.id
                writer.add_call(link, row | _serving(item.served, row, price), is_distinct=True)
            elif isinstance(item, Call):
                told.append(rows.linked(item))
            elif isinstance(item, Rejected):
                call_id = None if item.origin.trace_id else item.origin.span_id
                writer.add("quarantine", rows.rejected(item) | {"call": call_id})
            elif isinstance(item, Feedback):
                writer.add("feedback", rows.feedback(item))
            elif isinstance(item, Action):
                writer.add("actions", rows.action(item))
        # A span is named after its redaction, and so not by the alias of the call that it describes.
        ids = {row["response_id"] for _, row in told if redacted and is_random(row["response_id"] or "")}
        served.update(_served(head, ids) if ids else ())
        for link, row in told:
            if row["response_id"] not in ids or (row["response_id"], link.end) not in served:
                writer.add_call(link, row)
        return writer.finish(redacted)


def _read(record: Json, reading: Reading) -> Iterable[Item]:
    origin = Origin(SOURCE, parse_time(record["time"]), record.get("tape"), span_id=record["id"])
    if record["kind"] == "damage":
        return [Rejected(origin, f"The journal file {record['id']} was cut short or deleted, so calls are lost.", "")]
    if record["kind"] == "spans":
        return reading.entry(Entry(Source(SOURCE), SPANS_PATH, record["request"])) or ()
    if record["kind"] == "feedback":
        if (given := record["request"])["value"] is None:  # It only withdraws.
            return []
        if "withdraws" in given:  # The gateway takes no such field.
            origin.source = DASHBOARD
        return [Feedback(origin, given["name"], given["value"], given["comment"], given["call"], given["tape"])]
    if record["kind"] == "actions":
        origin.response_id = record["request"]["call"]
        return [Action.of(origin, given) for given in record["request"]["actions"]]
    facts, answer = record["facts"], answer_of(record["response"], bare=False)
    origin.retries, answer.error = facts["retries"], facts["error"] or answer.error
    if facts["cut"]:  # The provider bills for it all the same, so it is a slice even if nothing was said.
        answer.message, answer.error = answer.message or {"role": "assistant", "content": ""}, None
    item = call_of(origin, record["request"], answer)
    if isinstance(item, Rejected) and item.request and answer.message and not item.failed:  # It was paid for.
        item = Call(origin, item.request, answer.message, answer.model, answer.usage, item.reason)
    if isinstance(item, Call):
        item.defect, item.served = facts["cut"] or item.defect, facts | {"id": record["id"]}
        # Unless the response's id is random, a call's id holds its tape's name, which the journal has hidden.
        if record.get("tape") and "alias" not in facts and not is_random(origin.response_id or ""):
            item.served["alias"] = own_id(record["request"], record["response"], record["time"])
    return [item]


def _serving(facts: Json, row: Json, price: Price) -> Json:
    written = row["cache_write_tokens"]
    usage = Usage(row["input_tokens"], row["output_tokens"], row["cached_tokens"], cache_write_tokens=written)
    costs = facts["student_cost"], price(usage, row["model"]) if facts["served_by"] == "teacher" else 0
    kept = {key: facts[key] for key in ("id", "served_by", "route", "reason", "state", "version", "key_chance", "api")}
    if row["api"] == FUNCTIONS:  # It has no path of its own.
        kept["api"] = FUNCTIONS
    if facts["served_by"] == "skill":  # Elsewhere a count of zero means that it is missing.
        kept |= {"input_tokens": 0, "cached_tokens": 0, "output_tokens": 0, "usage_estimated": False}
    return kept | {
        "verdicts": dumps(facts["verdicts"]),
        "cost": None if None in costs else sum(costs),
        "seconds": facts["seconds"],
        "student_seconds": facts.get("student_seconds"),
        "tier": facts.get("tier"),
    }


def _served(snapshot: Snapshot, response_ids: Collection[str]) -> list[tuple[str, str]]:
    with connect(snapshot) as db:
        query = """SELECT response_id, "end" FROM _calls JOIN _links USING (id)
                   WHERE route IS NOT NULL AND response_id IN (SELECT unnest(?::VARCHAR[]))"""
        return db.execute(query, [list(response_ids)]).fetchall()
