"""CSV, as spreadsheets save it: any usual separator, and maybe a title above the header."""

import csv
import re
from collections.abc import Callable, Iterator, Sequence
from itertools import chain, islice
from typing import IO

from mera.traces.files import entry as limits
from mera.traces.files.entry import MAX_BARREN_LINES, MAX_RECORD_LINES, MAX_RECORD_VALUES, Entry, UnreadableError
from mera.traces.sources import Source

_SEPARATORS = ",;\t|"
_HEADER_LINES = 50


def read_csv(source: Source, stream: IO[bytes], is_header: Callable[[Sequence[str]], bool]) -> Iterator[Entry]:
    csv.field_size_limit(max(csv.field_size_limit(), limits.MAX_RECORD_BYTES))
    lines = _Lines(stream)
    texts = iter(lines)
    skipped, separator, header = _find_header(texts, is_header)
    rows = csv.reader(texts, delimiter=separator, strict=True)
    names = [(index, name) for index, name in enumerate(header) if name]
    blank = 0
    while True:
        entry = Entry(source, f"line {skipped + rows.line_num + 1}")
        lines.row.clear()
        try:
            cells = next(rows)
        except StopIteration:
            return
        except csv.Error as error:
            cells, entry.problem = ["?"], f"not a valid CSV row ({error}), up to line {skipped + rows.line_num}"
        if not any(map(str.strip, cells)) or [cell.strip() for cell in cells] == header:
            if (blank := blank + 1) > MAX_BARREN_LINES:
                raise UnreadableError(f"over the limit of {MAX_BARREN_LINES:,} blank lines in a row")
            continue
        blank, entry.raw = 0, bytes(lines.row)
        if len(cells) <= names[-1][0] or any(map(str.strip, cells[len(header) :])):
            entry.problem = entry.problem or f"{len(cells)} cells, where the header has {len(header)}"
        elif "\udcff" in "".join(cells):
            entry.problem = "not UTF-8; save the table as CSV UTF-8"
        if not entry.problem:
            entry.value = {name: cells[index].replace("\r\n", "\n") for index, name in names}
        yield entry


def _find_header(lines: Iterator[str], is_header: Callable[[Sequence[str]], bool]) -> tuple[int, str, list[str]]:
    widest: list[str] = []
    for number, line in enumerate(islice(lines, _HEADER_LINES), 1):
        for separator in _SEPARATORS:
            cells = [cell.strip() for cell in next(csv.reader([line[: 2**16].strip("\r\n")], delimiter=separator), [])]
            if is_header(cells):
                return number, separator, cells
            if sum(map(bool, widest)) < 2:
                widest = max(widest, cells, key=len)
    if not any(widest):
        return 0, ",", ["?"]
    raise UnreadableError(no_columns(widest))


def no_columns(names: Sequence[str]) -> str:
    found = ", ".join(repr(name[:30]) for name in names[:12] if name)
    return f"no prompt and answer among the columns {found}; name them with --column prompt=NAME --column answer=NAME"


class _Lines:
    """The text's lines, and the bytes of the row that they are building."""

    def __init__(self, stream: IO[bytes]) -> None:
        self._stream = stream
        self.row = bytearray()

    def __iter__(self) -> Iterator[str]:
        chunks = iter(lambda: self._stream.readline(limits.MAX_RECORD_BYTES + 1), b"")
        count = 0
        for raw in chain.from_iterable(map(self._split, chunks)):
            count = count + 1 if self.row else 1
            self.row += raw
            if len(self.row) > limits.MAX_RECORD_BYTES or count > MAX_RECORD_LINES:
                raise UnreadableError(f"{limits.oversized()}, or a quote is never closed")
            yield _text(raw)

    @staticmethod
    def _split(chunk: bytes) -> Iterator[bytes]:
        """Older Macs end lines with a bare CR."""
        if len(chunk) > MAX_RECORD_VALUES and max(map(chunk.count, _SEPARATORS.encode())) > MAX_RECORD_VALUES:
            raise UnreadableError(f"over the limit of {MAX_RECORD_VALUES:,} cells in a row")
        return (line[0] for line in re.finditer(rb"[^\r\n]*+(?:\r\n?|\n)|[^\r\n]++", chunk))


def _text(raw: bytes) -> str:
    try:
        return raw.decode().removeprefix("\ufeff")
    except UnicodeDecodeError:
        # Excel's plain "CSV" is Windows-1252 in the West. Runs of such bytes mean another script, so no guess is made.
        if re.search(rb"[\x80-\xff]{4}|[\x81\x8d\x8f\x90\x9d]", raw) or not raw.endswith((b"\n", b"\r")):
            return re.sub("\ufffd", "\udcff", raw.decode(errors="replace"))
        return raw.decode("cp1252")
