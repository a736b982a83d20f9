"""Read a long log on every core.

Worker processes take the lines that are each one whole call and need no other record. They hand back the rest,
which goes the ordinary way, so a file's errors and oddities are still dealt with in one place.
"""

import gc
import multiprocessing
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ProcessPoolExecutor, wait
from dataclasses import dataclass
from itertools import cycle, starmap
from operator import attrgetter
from typing import Any, Self

import pyarrow as pa

from mera.core import progress
from mera.core.cores import CORES
from mera.core.processes import end_with_parent
from mera.ingest.files.json_records import Line
from mera.ingest.formats.reader import MISSHAPEN
from mera.ingest.mailboxes import Letter, Mailboxes
from mera.ingest.reading import Reading
from mera.ingest.records import Call
from mera.ingest.repeated_tools import RepeatedTools
from mera.ingest.responses_history import is_chained
from mera.ingest.rows import RowMaker
from mera.ingest.settings import IngestSettings
from mera.ingest.sources import Source
from mera.lake.parquet import table_of
from mera.lake.tapes import Link
from mera.lake.writer import Writer
from mera.privacy.detection import Kind
from mera.privacy.redaction import Redactor

START_AFTER_BYTES = 16 * 2**20
"""Below this, starting the workers takes longer than they save."""
BLOCK_BYTES = 2 * 2**20
_MOST_WORKERS = 3
"""More would wait on the one process that collects their work."""
_OPENING_LINES = 20
"""Of each file. They settle whether it is refused."""


@dataclass
class _ReadBlock:
    links: list[tuple[Any, ...]]
    calls: pa.Table
    left: list[int]
    redacted: set[Kind]


class ParallelReader:
    def __init__(self, writer: Writer, settings: IngestSettings, key: bytes, kinds: frozenset[Kind]) -> None:
        self.redacted: set[Kind] = set()
        self._writer, self._setup = writer, (settings, key, kinds)
        self._workers = min(CORES, _MOST_WORKERS)
        self._pool: ProcessPoolExecutor | None = None
        self._mail: Mailboxes
        self._boxes = cycle(range(2 * self._workers + 1))
        self._bytes = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._pool:
            self._pool.shutdown(cancel_futures=True)

    def __call__(self, source: Source, lines: Iterator[Line]) -> Iterator[Line]:
        """The lines that no worker took."""
        for line in lines:
            yield line
            self._bytes += len(line[1])
            if source.is_log and self._workers > 1 and self._bytes > START_AFTER_BYTES and line[0] >= _OPENING_LINES:
                yield from self._in_workers(source, lines)

    def _in_workers(self, source: Source, lines: Iterator[Line]) -> Iterator[Line]:
        if not self._pool:
            context = multiprocessing.get_context("spawn")  # Not forked: this process has threads.
            self._mail = Mailboxes(context, 2 * self._workers + 1, 2 * BLOCK_BYTES)
            self._pool = ProcessPoolExecutor(self._workers, context, _start, (*self._setup, self._mail))
        pending: deque[tuple[list[Line], Future[Letter[_ReadBlock]]]] = deque()
        try:
            yield from self._in_blocks(self._pool, source, lines, pending)
        finally:  # A file may be given up halfway, and the next must find the boxes free.
            wait([work for _, work in pending if not work.cancel()])

    def _in_blocks(
        self,
        pool: ProcessPoolExecutor,
        source: Source,
        lines: Iterator[Line],
        pending: deque[tuple[list[Line], Future[Letter[_ReadBlock]]]],
    ) -> Iterator[Line]:
        damage = None
        while True:
            block, size = [], 0
            try:
                for line in () if damage else lines:
                    block.append(line)
                    if (size := size + len(line[1]) + 100) > BLOCK_BYTES:
                        break
            except Exception as error:  # What came before the damage still counts.
                damage = error
            if block:
                letter = self._mail.post(next(self._boxes), block)
                pending.append((block, pool.submit(_read_block, source.name, source.clock.order, letter)))
            while len(pending) > (2 * self._workers if block and size < 4 * BLOCK_BYTES else 0):
                yield from self._collect(source, *pending.popleft())
            if not block:
                break
        if damage:
            raise damage

    def _collect(self, source: Source, block: list[Line], work: Future[Letter[_ReadBlock]]) -> Iterator[Line]:
        done = self._mail.open(work.result())
        self._writer.add_calls(list(starmap(Link, done.links)), done.calls)
        self.redacted |= done.redacted
        source.read_in_parallel += len(done.links)
        progress.report(*source.progress(f"line {block[-1][0]:,}"))
        return (block[index] for index in done.left)


_worker: tuple[Reading, RowMaker, RepeatedTools, Mailboxes]


def _start(settings: IngestSettings, key: bytes, kinds: frozenset[Kind], mail: Mailboxes) -> None:
    global _worker
    _worker = Reading(settings), RowMaker(Redactor(key, kinds)), RepeatedTools(), mail
    gc.set_threshold(1_000_000)
    end_with_parent()


def _read_block(name: str, date_order: Any, letter: Letter[list[Line]]) -> Letter[_ReadBlock]:
    (reading, maker, tools, mail), source = _worker, Source(name)
    source.clock.order = date_order
    links, rows, left, fields_of = [], [], [], attrgetter(*Link.__slots__)
    names: dict[object, object] = {}
    for index, (number, raw, is_whole) in enumerate(mail.open(letter)):
        items = reading.log_line(tools.parse(source, number, raw)) if is_whole and raw.startswith(b"{") else ()
        link = None
        if len(items) == 1 and isinstance(call := items[0], Call) and not is_chained(call):
            try:
                link, row = maker.linked(call)
            except MISSHAPEN:
                link = None
        if link:
            # A call's parent is the end of the one before. Sent as one object, the name takes its memory once.
            fields = fields_of(link)
            links.append(tuple(map(names.setdefault, fields, fields)))
            rows.append(row)
        else:
            left.append(index)
    return mail.post(letter.box, _ReadBlock(links, table_of(rows, "calls"), left, maker.redactor.used))
