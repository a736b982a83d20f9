"""Read trace files into the lake: all of an ingest lands or none of it, and no call lands twice."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime

from mera.core import progress
from mera.core.chat import MalformedError
from mera.core.values import Json, digest, dumps
from mera.traces.calls import Call, gist
from mera.traces.formats import read_calls
from mera.traces.lake import Lake, Snapshot
from mera.traces.mining import PromptUse, mine_signatures
from mera.traces.records import read_entries
from mera.traces.signatures import Prompt
from mera.traces.sources import Source
from mera.traces.splits import split_of
from mera.traces.sql import PLACE, connect
from mera.traces.tapes import Link, assign_tapes, named_tape

_FILE_CHARS = 32 * 2**20
_PROBLEMS_SHOWN = 5


@dataclass(frozen=True)
class Rejected:
    source: str
    reason: str
    text: str


@dataclass
class Ingested:
    slices: int = 0
    """New ones."""
    tapes: int = 0
    """Those that gained a slice."""
    duplicates: int = 0
    quarantined: int = 0
    """Bad records in this input, whether or not an earlier ingest met them too."""
    problems: list[str] = field(default_factory=list)
    """The first few of those."""

    @property
    def summary(self) -> str:
        counts = f"{self.slices:,} new slices in {self.tapes:,} tapes, {self.duplicates:,} duplicates"
        lines = [f"{counts}, {self.quarantined:,} quarantined."]
        lines += [f"{problem}. Kept in quarantine." for problem in self.problems]
        if self.problems:
            lines.append('Correct them and ingest again. To list them: mera sql "SELECT * FROM quarantine"')
        return "\n".join(lines)


def read_sources(sources: Sequence[Source]) -> Iterator[tuple[str, Call] | Rejected]:
    """Each call with the file and line it came from, and each bad record with its reason."""
    for index, source in enumerate(sources):
        for count, entry in enumerate(read_entries(source)):
            if count % 2000 == 0:
                progress.report(
                    "Reading traces", (index + source.share_read()) / len(sources), f"{source.name} line {entry.line:,}"
                )
            where = f"{source.name.encode(errors='replace').decode()} line {entry.line}"
            try:
                if entry.problem:
                    raise MalformedError(entry.problem)
                yield from ((where, call) for call in read_calls(entry.value))
            except MalformedError as error:
                yield Rejected(where, str(error), entry.excerpt)
    progress.report("Reading traces", 1)


def link_of(call: Call) -> Link:
    messages = call.request.messages
    length, parent = call.prefixes[-2] if len(call.prefixes) > 1 else (0, None)
    asked = digest([parent, [gist(message) for message in messages[length:]]]) if parent else ""
    tape_id = named_tape(call.tape_name) if call.tape_name else None
    return Link(call.id, call.end, parent, asked, len(messages), tape_id)


def ingest(lake: Lake, sources: Sequence[Source]) -> Ingested:
    result = Ingested()
    with lake.writing() as head:
        with connect(head) as db:
            columns = 'id, "end", parent, asked, depth, tape_id'
            stored = [Link(*row) for row in db.sql(f"SELECT {columns} FROM _links").fetchall()]
            known = {link.id for link in stored} | {id for (id,) in db.sql("SELECT id FROM _quarantine").fetchall()}
        writer = _Writer(head)
        now = datetime.now(UTC)
        links: list[Link] = []
        for item in read_sources(sources):
            if isinstance(item, Rejected):
                result.quarantined += 1
                if len(result.problems) < _PROBLEMS_SHOWN:
                    result.problems.append(f"{item.source}: {item.reason}")
                id = digest([item.source.rpartition("/")[2], item.reason, item.text])
                if id not in known:
                    known.add(id)
                    writer.add("quarantine", {"id": id, **vars(item)}, len(item.text))
            elif item[1].id in known:
                result.duplicates += 1
            else:
                source, call = item
                row: Json = _row(call) | {
                    "source": source,
                    "ingested_at": now,
                    "position": len(stored) + len(links),
                }
                writer.add("calls", row, len(row["request"]) + len(row["output"]))
                known.add(call.id)
                links.append(link_of(call))
        assign_tapes(stored, links)
        for link in links:
            row = {name: getattr(link, name) for name in Link.__slots__}
            writer.add("links", row | {"split": split_of(str(link.tape_id))}, 400)
        snapshot = _with_signatures(writer.finish()) if links else writer.finish()
        if snapshot != head:
            lake.commit(snapshot)
    result.slices, result.tapes = len(links), len({link.tape_id for link in links})
    return result


class _Writer:
    """Buffers rows into files of a bounded size."""

    def __init__(self, snapshot: Snapshot) -> None:
        self._snapshot = snapshot
        self._rows: dict[str, list[Json]] = {}
        self._chars = 0

    def add(self, table: str, row: Json, chars: int) -> None:
        self._rows.setdefault(table, []).append(row)
        self._chars += chars + 200
        if self._chars > _FILE_CHARS:
            self.finish()

    def finish(self) -> Snapshot:
        for table, rows in self._rows.items():
            self._snapshot = self._snapshot.adding(table, rows)
        self._rows, self._chars = {}, 0
        return self._snapshot


def _row(call: Call) -> Json:
    prompt, usage = call.prompt, call.usage_or_estimate()
    return {
        "id": call.id,
        "timestamp": call.timestamp,
        "model": call.model,
        "served_by": "teacher",
        "request": dumps(call.request.body),
        "output": dumps(call.output),
        "input_tokens": usage.input_tokens,
        "cached_tokens": usage.cached_tokens,
        "output_tokens": usage.output_tokens,
        "usage_estimated": usage.estimated,
        "defect": call.defect,
        "prompt_id": prompt.id,
        "frame": prompt.frame,
        "instructions": prompt.instructions,
        "user_lines": prompt.user_lines,
        "tool_names": list(call.request.tools),
    }


def _with_signatures(snapshot: Snapshot) -> Snapshot:
    """Mined afresh from all the traffic, since new calls can show that an old constant was a variable."""
    with connect(snapshot) as db:
        rows = db.sql(f"""
            WITH ordered AS (
                SELECT prompt_id, tape_id, {PLACE} AS place FROM _calls JOIN _links USING (id)
            ), uses AS (
                SELECT prompt_id, count(DISTINCT tape_id) AS tapes, min(place) AS since, max(place) AS until
                FROM ordered GROUP BY prompt_id
            ), prompts AS (
                SELECT DISTINCT ON (prompt_id) prompt_id, frame, instructions, user_lines, tool_names FROM _calls
            )
            SELECT * FROM prompts JOIN uses USING (prompt_id) ORDER BY since
        """).fetchall()
    signatures = mine_signatures(
        [
            PromptUse(Prompt(frame, text, tuple(lines)), tuple(tools), *counts)
            for _, frame, text, lines, tools, *counts in rows
        ]
    )
    prompts = [{"prompt_id": row[0], "signature": s.id} for row, s in zip(rows, signatures, strict=True)]
    records = [
        {
            "id": s.id,
            "predecessor": s.predecessor,
            "template": "{…}".join(s.template.parts),
            "record": s.model_dump_json(),
        }
        for s in {s.id: s for s in signatures}.values()
    ]
    return snapshot.adding("prompts", prompts, replace=True).adding("signatures", records, replace=True)
