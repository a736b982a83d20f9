"""Write new rows in batches of a bounded size, leaving out those that the lake already has."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from datetime import UTC, datetime
from operator import attrgetter
from queue import Full, Queue
from typing import Any, Self

import pyarrow as pa

from mera.core.values import Json
from mera.lake.journal import LIVE_SPANS
from mera.lake.manifest import Snapshot
from mera.lake.parquet import SCHEMAS, table_of
from mera.lake.queries import open_tables
from mera.lake.splits import HELD_OUT, LEAST_SHARE, MOST_SHARE, LakeSize, split_of
from mera.lake.tapes import Link, assign_tapes
from mera.privacy.detection import Kind

_BATCH_BYTES, _ROW_BYTES = 16 * 2**20, 1000
_FILE_BATCHES = 8
"""A batch alone often compresses to a file so small that compaction would write it again."""
_LINK_COLUMNS = ", ".join(f'"{name}"' for name in Link.__slots__)


class _GrowingFile:
    """One file of calls, written in a thread. Compressing a batch needs no interpreter, so reading goes on."""

    def __init__(self, snapshot: Snapshot) -> None:
        self.batches = 0
        self._waiting: Queue[pa.Table | None] = Queue(1)
        self._thread = ThreadPoolExecutor(1)
        self._written = self._thread.submit(snapshot.adding, "calls", self._pieces())

    def add(self, calls: pa.Table) -> None:
        self.batches += 1
        self._hand_over(calls)
        if self._written.done():  # It has failed.
            self._written.result()

    def close(self) -> Future[Snapshot]:
        self._hand_over(None)
        self._thread.shutdown()
        return self._written

    def _hand_over(self, calls: pa.Table | None) -> None:
        while not self._written.done():
            with suppress(Full):
                self._waiting.put(calls, timeout=0.1)
                return

    def _pieces(self) -> Iterator[pa.Table]:
        while (calls := self._waiting.get()) is not None:
            yield calls


class Writer:
    def __init__(self, head: Snapshot, gate_share: float | None = None) -> None:
        self._gate_share = gate_share
        self.slices = self.tapes = self.duplicates = 0
        self._snapshot = head
        self._db = open_tables(head, memory_mb=400)
        # A repair may have removed links, and no two calls may share a position.
        ((self._stored,),) = self._db.sql("SELECT greatest(count(*), max(added) + 1) FROM _links").fetchall()
        self._now = datetime.now(UTC)
        self._links: list[Link] = []
        self._ids: set[str | None] = set()
        self._aliases: set[str | None] = set()
        self._distinct: set[str] = set()
        self._batch_links: list[Link] = []
        self._batch: list[pa.Table] = []
        self._rows: list[Json] = []
        self._others: dict[str, list[Json]] = defaultdict(list)
        self._bytes = 0
        self._file: _GrowingFile | None = None
        self._beside: dict[str, list[pa.Table]] = defaultdict(list)
        """The other tables' rows, which are written when that file of calls is."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._file:
            self._file.close()
        self._db.close()

    def add_call(self, link: Link, row: Json, *, is_distinct: bool = False) -> None:
        """A call that `is_distinct` was seen being made, so only its own id can make it a duplicate."""
        if is_distinct:
            self._distinct.add(link.id)
        self._batch_links.append(link)
        self._rows.append(row)
        self._grow(len(row["request"]) + len(row["output"]) + len(row["instructions"]))

    def add_calls(self, links: list[Link], calls: pa.Table) -> None:
        self._batch += [self._take_rows(), calls] if self._rows else [calls]
        self._batch_links += links
        self._grow(calls.nbytes)

    def add(self, table: str, row: Json) -> None:
        """For the tables in which a row's `id` is all that makes it a duplicate."""
        self._others[table].append(row)
        self._grow(len(row.get("text") or row.get("value") or row.get("result") or ""))

    def finish(self, redacted: Iterable[Kind] = ()) -> Snapshot:
        """The lake with all that was added. It has yet to be given signatures and committed."""
        self._flush()
        self._ids.clear()
        self._aliases.clear()
        links, self._links = self._links, []
        assign_tapes(self._related(links), links)
        self.slices, self.tapes = len(links), len({link.tape_id for link in links})
        snapshot = self._written()
        if not links:
            return snapshot
        kinds = tuple(sorted({*snapshot.manifest.redacted, *redacted}))
        return snapshot.adding("links", _link_tables(links, self._stored, *self._splits(links))).noting(redacted=kinds)

    def _splits(self, links: Sequence[Link]) -> tuple[dict[str | None, str], float]:
        """Each tape's, and the gate's share of the new ones. A stored tape stays where it is, whatever that share."""
        tapes, stored = {str(link.tape_id) for link in links}, {}
        size = LakeSize.of(self._db, self._gate_share)
        if movable := [id for id in tapes if self._stored and split_of(id, LEAST_SHARE) != split_of(id, MOST_SHARE)]:
            stored = dict(self._having("_links", "tape_id", movable, "DISTINCT tape_id, split"))
        continued = self._having("_links", "tape_id", list(tapes), "DISTINCT tape_id") if size.tapes else ()
        share = size.plus(len(tapes) - len(continued), len(links)).gate_share
        splits: dict[str | None, str] = {id: stored.get(id) or split_of(id, share) for id in tapes}
        empty = [split for split in HELD_OUT if split not in splits.values()]
        if empty and not (self._stored or size.fixed_share):  # By chance, a first log of 20 tapes often leaves one.
            spare = sorted(id for id in tapes if split_of(id) != splits[id])
            splits |= dict(zip(spare[1::2], empty, strict=False))
        return splits, share

    def _grow(self, size: int) -> None:
        self._bytes += size + _ROW_BYTES
        if self._bytes > _BATCH_BYTES:
            self._flush()

    def _take_rows(self) -> pa.Table:
        rows, self._rows = self._rows, []
        return table_of(rows, "calls")

    def _flush(self) -> None:
        for table, rows in self._others.items():
            if new := self._new_rows(table, rows):
                self._beside[table].append(table_of(new, table))
        if len(calls := self._new_calls()):
            self._file = self._file or _GrowingFile(self._snapshot)
            self._file.add(calls)
        self._batch, self._batch_links, self._bytes = [], [], 0
        self._others.clear()
        held = sum(piece.nbytes for pieces in self._beside.values() for piece in pieces)
        if held > _BATCH_BYTES or (self._file and self._file.batches >= _FILE_BATCHES):
            self._written()

    def _written(self) -> Snapshot:
        if self._file:
            self._snapshot, self._file = self._file.close().result(), None
        for table, pieces in self._beside.items():
            self._snapshot = self._snapshot.adding(table, [pa.concat_tables(pieces)])
        self._beside.clear()
        return self._snapshot

    def _new_calls(self) -> pa.Table:
        ids, aliases, is_new = self._ids, self._aliases, []
        doubted = [link for link in self._batch_links if link.id not in self._distinct]
        if self._stored:
            names = [link.id for link in self._batch_links] + [link.alias for link in doubted if link.alias]
            ids.update(name for (name,) in self._having("_links", "id", names))
        if self._stored and doubted:
            aliases.update(name for (name,) in self._having("_links", "alias", [link.id for link in doubted]))
        start, calls = self._stored + len(self._links), pa.concat_tables([*self._batch, self._take_rows()])
        same_spans = self._same_spans(calls) if doubted else set()
        for link in self._batch_links:
            has_twin = (
                link.id in aliases or link.alias in ids or link.id in same_spans
            ) and link.id not in self._distinct
            is_new.append(not (has_twin or link.id in ids))
            if is_new[-1]:
                ids.add(link.id)
                aliases.add(link.alias)
                self._links.append(link)
        if not all(is_new):
            self.duplicates += is_new.count(False)
            calls = calls.filter(pa.array(is_new))
        positions = pa.array(range(start, start + len(calls)), pa.int64())
        now = pa.repeat(pa.scalar(self._now, calls.field("ingested_at").type), len(calls))
        for name, values in (("position", positions), ("ingested_at", now)):
            calls = calls.set_column(calls.column_names.index(name), name, values)
        return calls

    def _same_spans(self, calls: pa.Table) -> set[str]:
        """Calls that came both live and in a file. A live span is named after its redaction, so their ids differ."""
        if not self._stored or calls["span"].null_count == len(calls):
            return set()
        self._db.register("arrived", calls.select(["id", "span", "timestamp", "source"]))
        query = """SELECT a.id FROM arrived a JOIN _calls c USING (span, timestamp)
                   WHERE (a.source ^@ $live) <> (c.source ^@ $live)"""
        return {id for (id,) in self._db.execute(query, {"live": LIVE_SPANS}).fetchall()}

    def _new_rows(self, table: str, rows: list[Json]) -> list[Json]:
        self._ids.update(id for (id,) in self._having(f"_{table}", "id", [row["id"] for row in rows]))
        new = {row["id"]: row for row in rows if row["id"] not in self._ids}
        self._ids.update(new)
        return list(new.values())

    def _having(self, table: str, column: str, names: list[str], shown: str = "") -> list[Any]:
        self._db.register("names", pa.table({"wanted": pa.array(names, pa.string())}))
        return self._db.sql(f"SELECT {shown or column} FROM {table} SEMI JOIN names ON {column} = wanted").fetchall()

    def _related(self, links: Sequence[Link]) -> list[Link]:
        """The stored calls that could decide a new one's tape, with the others on their tapes."""
        fields = ("end", "parent", "trace", "issued", "cites")
        if not self._stored or all(link.tape_id for link in links):
            return []
        columns = {name: pa.array(map(attrgetter(name), links), pa.string(), size=len(links)) for name in fields}
        self._db.register("new", pa.table(columns))
        pairs = [("end", "parent"), ("parent", "end"), ("parent", "parent"), ("trace", "trace")]
        pairs += [("issued", "cites"), ("cites", "issued")]
        # Thousands of tapes may open alike. The latest few for each new call are enough to choose from.
        tapes = " UNION ".join(
            f"""(SELECT tape_id FROM _links JOIN (SELECT "{b}" AS name, count(*) AS n FROM new GROUP BY 1)
                 ON "{a}" = name QUALIFY row_number() OVER (PARTITION BY name ORDER BY added DESC) <= 100 + 2 * n)"""
            for a, b in pairs
            if columns[b].null_count < len(links)
        )
        rows = self._db.sql(f"SELECT {_LINK_COLUMNS} FROM _links WHERE tape_id IN ({tapes}) ORDER BY id").fetchall()
        return [Link(*row) for row in rows]


def _link_tables(
    links: Sequence[Link], stored: int, splits: Mapping[str | None, str], share: float
) -> Iterator[pa.Table]:
    for start in range(0, len(links), 50_000):
        some = links[start : start + 50_000]
        columns = {name: list(map(attrgetter(name), some)) for name in Link.__slots__}
        columns["gate_share"] = [share] * len(some)
        columns["split"] = [splits[tape_id] for tape_id in columns["tape_id"]]
        columns["added"] = list(range(stored + start, stored + start + len(some)))
        yield pa.table(columns, SCHEMAS["links"])
