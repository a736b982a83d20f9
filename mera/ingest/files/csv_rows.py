"""CSV, as spreadsheets save it: any usual separator, and maybe a title above the header."""

import csv
import re
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from itertools import chain, islice
from typing import IO, Self

from mera.core.values import counted
from mera.ingest.files import entry as limits
from mera.ingest.files.entry import MAX_BARREN_LINES, MAX_RECORD_LINES, MAX_RECORD_VALUES, Entry, UnreadableError
from mera.ingest.sources import Source

_SEPARATORS = ",;\t|"
_HEADER_LINES = 50
_SOUND_SHARE = 0.8
"""Of the lines after a stray quote, how many must be whole rows for them to be read as rows."""


def read_csv(source: Source, stream: IO[bytes], is_header: Callable[[Sequence[str]], bool]) -> Iterator[Entry]:
    csv.field_size_limit(max(csv.field_size_limit(), limits.MAX_RECORD_BYTES))
    lines = _Lines(stream)
    separator, header = _find_header(lines, is_header)
    # A header typed as "prompt, answer" shows that the space belongs to the separator.
    is_spaced = bool(lines.row) and lines.row[-1].count(f"{separator} ".encode()) == len(header) - 1
    rows = csv.reader(lines, delimiter=separator, strict=True, skipinitialspace=is_spaced)
    names = [(index, name) for index, name in enumerate(header) if name]
    blank = 0
    while True:
        entry = Entry(source, f"line {lines.number + 1}", has_decimal_comma=separator == ";")
        lines.start_row()
        try:
            cells = next(rows)
        except StopIteration:
            return
        except csv.Error as error:
            cells, entry.problem = ["?"], f"not a valid CSV row ({error}), up to line {lines.number}"
        if not any(map(str.strip, cells)) or [cell.strip() for cell in cells] == header:
            if (blank := blank + 1) > MAX_BARREN_LINES:
                raise UnreadableError(f"over the limit of {MAX_BARREN_LINES:,} blank lines in a row")
            continue
        blank, entry.raw, is_broken = 0, b"".join(lines.row), bool(entry.problem)
        if len(cells) <= names[-1][0] or any(map(str.strip, cells[len(header) :])):
            entry.problem = entry.problem or f"{counted(len(cells), 'cell')}, where the header has {len(header)}"
            is_a_line = lines.row[0].count(separator.encode()) >= len(header) - 1
            if len(lines.row) > 1 and (is_broken or is_a_line):
                yield from _after_a_stray_quote(source, lines, separator, len(header))
                continue
        elif "\udcff" in "".join(cells):
            entry.problem = "not UTF-8; save the table as CSV UTF-8"
        if not entry.problem:
            entry.value = {name: cells[index].replace("\r\n", "\n") for index, name in names}
        yield entry


def _after_a_stray_quote(source: Source, lines: "_Lines", separator: str, width: int) -> Iterator[Entry]:
    """The lines that it took into one cell are read again if they are plainly rows. If not, each counts as lost."""
    (own, *taken), start = lines.row, lines.number - len(lines.row) + 1
    yield Entry(source, f"line {start}", raw=own, problem="not a valid CSV row (a quote is not closed)")
    said = [line for line in taken if line.strip()]
    sound = [_is_row(_text(line), separator, width) for line in said]
    is_ended = len(said) > 2 or taken[-1].endswith((b"\n", b"\r"))
    # The last line of a cell of several lines has its closing quote, or else the file was cut short there.
    if sound and sound[-1] and is_ended and sum(sound) >= _SOUND_SHARE * len(sound):
        lines.again(taken)
        return
    problem = f"not a valid CSV row (it may be part of the cell that a quote opens on line {start})"
    for number, line in enumerate(taken, start + 1):
        if line.strip():
            yield Entry(source, f"line {number}", raw=line, problem=problem)


def _is_row(line: str, separator: str, width: int) -> bool:
    """Or the start of one, which opens a quote of its own."""
    try:
        cells = next(csv.reader([line], delimiter=separator, strict=True))
    except csv.Error as error:
        return "end of data" in str(error)
    return len(cells) == width and line.count('"') % 2 == 0


def _find_header(lines: Iterator[str], is_header: Callable[[Sequence[str]], bool]) -> tuple[str, list[str]]:
    widest: list[str] = []
    for line in islice(lines, _HEADER_LINES):
        for separator in _SEPARATORS:
            cells = [cell.strip() for cell in next(csv.reader([line[: 2**16].strip("\r\n")], delimiter=separator), [])]
            if is_header(cells):
                return separator, cells
            if sum(map(bool, widest)) < 2:
                widest = max(widest, cells, key=len)
    if not any(widest):
        return ",", ["?"]
    raise UnreadableError(no_columns(widest))


def no_columns(names: Sequence[str]) -> str:
    found = ", ".join(repr(name[:30]) for name in names[:12] if name)
    return f"no prompt and answer among the columns {found}; name them with --column prompt=NAME --column answer=NAME"


class _Lines:
    """The text's lines, and those of the row that they are building."""

    def __init__(self, stream: IO[bytes]) -> None:
        self.row: list[bytes] = []
        self.number = self._size = 0
        chunks = iter(lambda: stream.readline(limits.MAX_RECORD_BYTES + 1), b"")
        self._unread = chain.from_iterable(map(self._split, chunks))
        self._again: deque[bytes] = deque()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> str:
        raw = self._again.popleft() if self._again else next(self._unread)
        self.row.append(raw)
        self.number, self._size = self.number + 1, self._size + len(raw)
        if self._size > limits.MAX_RECORD_BYTES or len(self.row) > MAX_RECORD_LINES:
            raise UnreadableError(f"{limits.oversized()}, or a quote is never closed")
        return _text(raw)

    def start_row(self) -> None:
        self.row, self._size = [], 0

    def again(self, lines: Sequence[bytes]) -> None:
        self._again.extendleft(reversed(lines))
        self.number -= len(lines)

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
        # A detector would guess: charset-normalizer takes French and Danish for Windows-1250, and says nothing.
        if re.search(rb"[\x80-\xff]{4}|[\x81\x8d\x8f\x90\x9d]", raw) or not raw.endswith((b"\n", b"\r")):
            return raw.decode(errors="replace").replace("\ufffd", "\udcff")
        return raw.decode("cp1252")
