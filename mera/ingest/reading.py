"""From sources to calls: find each record's reader, and account for every record that has none."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import chain

from mera.core import progress
from mera.core.errors import InputError
from mera.core.lenient_json import at, fields_of, objects
from mera.core.values import Json
from mera.ingest.files import read_entries
from mera.ingest.files.entry import MAX_BARREN_LINES, Entry, UnreadableError
from mera.ingest.files.json_records import Skim
from mera.ingest.formats import OWN_COLUMNS, readers_for
from mera.ingest.formats.log import LogReader
from mera.ingest.formats.reader import MISSHAPEN, Reader, reason_for
from mera.ingest.formats.table import TableReader
from mera.ingest.records import Call, Item, Origin, Refused, Rejected, tape_name_in
from mera.ingest.responses_history import Continuations, EarlierTurns, Stored
from mera.ingest.settings import IngestSettings
from mera.ingest.sources import STAGE, Source
from mera.ingest.spilling import Spill
from mera.ingest.times import AmbiguousDateError, Clock

_PAGES = (
    "data",
    "runs",
    "traces",
    "results",
    "records",
    "items",
    "logs",
    "interactions",
    "calls",
    "logEvents",
    "events",
)
_DOUBTED = 1000
"""A file is refused if none of this many records at its start can be read."""


class Reading:
    """One pass over some sources."""

    def __init__(self, settings: IngestSettings, skim: Skim | None = None) -> None:
        self._settings, self._read_block = settings, skim
        self._table = TableReader(settings.columns)
        self._readers = readers_for(settings.format, self._table, settings.columns)
        self._logs: dict[tuple[str, ...], Reader] = {}
        self._undated = Spill()

    def read(self, sources: Sequence[Source], earlier: EarlierTurns | None = None) -> Iterator[Item]:
        """Raises InputError at the end if every source was refused."""
        refused: dict[str, str] = {}
        files = (self._source(source, index, len(sources)) for index, source in enumerate(sources))
        anything = False
        for item in self.finished(chain.from_iterable(files), None, earlier):
            if type(item) is Refused:
                refused[item.source] = item.reason
            else:
                anything = True
            yield item
        progress.report(STAGE, 1)
        if refused and not anything:
            raise InputError("\n".join(f"{name} can't be ingested: {why}." for name, why in [*refused.items()][:10]))

    def finished(
        self, items: Iterable[Item], stored: Stored | None = None, earlier: EarlierTurns | None = None
    ) -> Iterator[Item]:
        """The items, and then those that were waiting for the end."""
        continuations = Continuations()
        for item in chain(items, chain.from_iterable(reader.finish() for reader in self._readers)):
            if type(item) is not Call or not continuations.holds(item):
                yield item
        yield from continuations.finish(stored, earlier)

    def _is_header(self, names: Sequence[str]) -> bool:
        return self._table.is_header(names) or (not self._settings.columns and not OWN_COLUMNS.isdisjoint(names))

    def _source(self, source: Source, index: int, total: int) -> Iterator[Item]:
        source.clock, source.turn = Clock(self._settings.date_order), (index, total)
        doubted: list[Rejected] | None = []
        barren = read_in_parallel = 0
        try:
            for count, entry in enumerate(
                read_entries(source, self._is_header, self._settings.format, self._read_block)
            ):
                if not count % 2000:
                    progress.report(*source.progress(entry.place))
                if (items := None if entry.problem else self.entry(entry)) is not None:
                    if doubted is not None:
                        yield from doubted
                    doubted, barren = None, 0
                    yield from items
                    continue
                rejected = Rejected(Origin(entry.where), entry.problem or self._unknown(entry), entry.excerpt)
                if doubted is None:
                    yield rejected
                else:
                    doubted.append(rejected)
                barren, read_in_parallel = (
                    barren + 1 if read_in_parallel == source.read_in_parallel else 1,
                    source.read_in_parallel,
                )
                if barren > (MAX_BARREN_LINES if doubted is None else _DOUBTED):
                    raise UnreadableError(f"{barren - 1:,} records in a row can't be read; the last: {rejected.reason}")
        except UnreadableError as error:
            if doubted is not None:
                yield Refused(source.name, str(error))
                return
            yield Rejected(Origin(source.name), f"nothing more was read: {error}", "")
        if doubted and not all(item.text.startswith(("{", "[")) and _is_damage(item) for item in doubted):
            yield Refused(
                source.name, f"{doubted[0].origin.source.removeprefix(source.name).strip()}: {doubted[0].reason}"
            )
        else:
            yield from doubted or ()
        for place, record in self._undated.items(source.name):
            yield from self.entry(Entry(source, place, record), may_wait=False) or ()

    def entry(self, entry: Entry, *, may_wait: bool = True) -> Iterable[Item] | None:
        """None for a record of no known format."""
        record = entry.value
        if type(record) is not dict:
            return None
        if (reader := self._logs.get(keys := tuple(record)) or self._reader_of(record, keys)) is None:
            page = next(filter(None, (objects(record.get(key)) for key in _PAGES)), [])
            inner = [
                replace(entry, value=value, raw=b"", place=f"{entry.place} item {n}") for n, value in enumerate(page, 1)
            ]
            found = [self.entry(each) for each in inner]
            if all(items is None for items in found):
                return None
            unknown = ([Rejected(Origin(each.where), self._unknown(each), each.excerpt)] for each in inner)
            return chain.from_iterable(no if items is None else items for items, no in zip(found, unknown, strict=True))
        entry.source.is_log = isinstance(reader, LogReader)
        try:
            items = reader.read(entry)
            return items if type(items) is tuple else _guarded(items, entry)
        except AmbiguousDateError as error:
            if not may_wait:
                return (_rejected(entry, error),)
            self._undated.put(entry.source.name, entry.place, record)  # A later date may settle it.
            return ()
        except MISSHAPEN as error:
            return (_rejected(entry, error),)

    def log_line(self, entry: Entry) -> Sequence[Item]:
        """What the record holds, if it is a sound line of a log. Reading one leaves nothing behind."""
        if type(record := entry.value) is dict:
            reader = self._logs.get(keys := tuple(record)) or self._reader_of(record, keys)
            if isinstance(reader, LogReader):
                try:
                    return reader.read(entry)
                except MISSHAPEN:
                    return ()
        return ()

    def _reader_of(self, record: Json, keys: tuple[str, ...]) -> Reader | None:
        reader = next((reader for reader in self._readers if reader.recognises(record)), None)
        # A log's lines have the same fields as one another, and nothing else decides that they are a log's.
        if isinstance(reader, LogReader) and len(self._logs) < 1000:
            self._logs[keys] = reader
        return reader

    def _unknown(self, entry: Entry) -> str:
        if not isinstance(entry.value, dict):
            return "not a JSON object"
        if "messages_display" in entry.value:
            return "tau-bench's few-shot text, which has lost its tool calls; ingest tau2 results instead"
        wanted = f"the format {self._settings.format}" if self._settings.format else "any known format"
        return f"not a record of {wanted} (its fields: {fields_of(entry.value)}); see docs/reference/formats.md"


def _guarded(items: Iterable[Item], entry: Entry) -> Iterator[Item]:
    try:
        yield from items
    except MISSHAPEN as error:
        yield _rejected(entry, error)


def _rejected(entry: Entry, error: Exception) -> Rejected:
    return Rejected(
        Origin(entry.where, None, tape_name_in(entry.value, at(entry.value, "metadata"))),
        reason_for(error),
        entry.excerpt,
    )


def _is_damage(item: Rejected) -> bool:
    """As opposed to a sound record of another kind."""
    return item.reason.startswith(("not valid JSON", "over the limit", "nested"))
