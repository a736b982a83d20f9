"""Split a source into records. What kind of file it is comes from its first bytes, and failing that its name."""

import io
import re
import zlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from mera.ingest.files import databases, plugins
from mera.ingest.files.csv_rows import read_csv
from mera.ingest.files.entry import Entry, UnreadableError
from mera.ingest.files.json_records import Skim, read_json
from mera.ingest.files.mlflow_server import read_experiment
from mera.ingest.files.recordings import read_cassette, read_events
from mera.ingest.sources import MLFLOW, Source
from mera.providers.sse import STARTS_STREAM

IsHeader = Callable[[Sequence[str]], bool]
_JSON_MEMBER = re.compile(r'[\s\[{]*"[^"]*"\s*:')
_OTHER_FILES = {b"PK\x03\x04": "a zip or Excel file", b"BZh9": "bzip2", b"\xfd7zX": "xz", b"%PDF": "a PDF"}


def read_entries(source: Source, is_header: IsHeader, format: str | None, skim: Skim | None) -> Iterator[Entry]:
    """Damage to a record is an entry with a problem. Raises UnreadableError where the file can't go on."""
    if source.path.startswith(MLFLOW):
        yield from read_experiment(source)
        return
    is_pipe = Path(source.path).is_fifo()  # It can be read only once.
    for name in plugins.installed():
        if format == name or (format is None and not is_pipe):
            entry = None
            for entry in plugins.read_with(name, source):
                yield entry
            if entry:
                return
            if format:
                raise UnreadableError(f"the reader {name!r} found no record in it")
    try:
        with source.open() as stream:
            yield from _by_kind(source, stream, is_header, format == "table", skim)
    except (EOFError, OSError, UnicodeDecodeError, zlib.error) as error:
        raise UnreadableError(f"the file is damaged ({error})") from error


def _by_kind(
    source: Source, stream: io.BufferedReader, is_header: IsHeader, is_table: bool, skim: Skim | None
) -> Iterator[Entry]:
    head = stream.peek(2**12)[: 2**12]
    text = head.decode(errors="replace")
    if head.startswith(databases.PARQUET):
        return databases.read_parquet(source, stream, is_header)
    if head.startswith(databases.SQLITE):
        return databases.read_call_log(source, stream)
    if kind := _OTHER_FILES.get(head[:4]):
        raise UnreadableError(f"it is {kind}; unpack it, or save it as CSV")
    if re.match(r"\s*(\{|\[\s*([{\]]|$))", text):
        return read_json(source, stream, skim)
    if STARTS_STREAM.match(text) or source.suffix == ".sse":
        return read_events(source, stream)
    if source.suffix in (".yaml", ".yml") or re.match(r"(---\s+)?(http_)?interactions:", text):
        return read_cassette(source, stream)
    lines = (line for line in text.splitlines()[:20] if not _JSON_MEMBER.match(line))
    has_header = any(is_header(re.split(r'[,;\t|"]+', line)) for line in lines)
    if is_table or source.suffix in (".csv", ".tsv") or (has_header and not re.search(r"^\{", text, re.MULTILINE)):
        return read_csv(source, stream, is_header)
    return read_json(source, stream, skim)
