"""The lake's tables, and their Parquet files.

A column may be added; files without it read as NULL there. None may be renamed or removed.
"""

import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from mera.core.stored import atomic
from mera.core.values import Json

_TEXT, _LONG, _TIME, _COUNT = pa.string(), pa.large_string(), pa.timestamp("us"), pa.int64()
_WHEREABOUTS = {"source": _TEXT, "timestamp": _TIME, "ingested_at": _TIME, "tape_id": _TEXT, "trace": _TEXT}

SCHEMAS = {
    "calls": pa.schema(
        {
            "id": _TEXT,
            "timestamp": _TIME,
            "ingested_at": _TIME,
            "position": _COUNT,
            "source": _TEXT,
            "model": _TEXT,
            "served_by": _TEXT,
            "request": _LONG,
            "output": _LONG,
            "input_tokens": _COUNT,
            "cached_tokens": _COUNT,
            "cache_write_tokens": _COUNT,
            "output_tokens": _COUNT,
            "usage_estimated": pa.bool_(),
            "defect": _TEXT,
            "prompt_id": _TEXT,
            "frame": _TEXT,
            "instructions": _LONG,
            "user_lines": pa.list_(_TEXT),
            "tool_names": pa.list_(_TEXT),
            "response_id": _TEXT,
            "span": _TEXT,
            "retries": _COUNT,
            **dict.fromkeys(("api", "route", "reason", "verdicts", "state", "tier"), _TEXT),
            "version": _COUNT,
            **dict.fromkeys(("key_chance", "cost", "seconds", "student_seconds"), pa.float64()),
            **dict.fromkeys(("scenario", "agent", "node"), _TEXT),
            **dict.fromkeys(("seed", "turn"), _COUNT),
        }
    ),
    "links": pa.schema(
        {
            **dict.fromkeys(("id", "end", "parent", "asked"), _TEXT),
            "depth": _COUNT,
            **dict.fromkeys(("tape_id", "alias", "trace", "issued", "cites", "split"), _TEXT),
            "added": _COUNT,
            "gate_share": pa.float64(),
        }
    ),
    "prompts": pa.schema({"prompt_id": _TEXT, "signature": _TEXT}),
    "signatures": pa.schema({"id": _TEXT, "predecessor": _TEXT, "template": _TEXT, "record": _TEXT}),
    "quarantine": pa.schema(
        {
            **dict.fromkeys(("id", "reason", "text", "asked", "parent", "call", "previous_response"), _TEXT),
            **_WHEREABOUTS,
        }
    ),
    "audits": pa.schema(
        {
            **dict.fromkeys(("id", "slice_id", "reason", "tier"), _TEXT),
            "version": _COUNT,
            "timestamp": _TIME,
            **dict.fromkeys(("in_shadow", "wrong", "teacher_disagrees"), pa.bool_()),
            **dict.fromkeys(("cost", "student_seconds"), pa.float64()),
        }
    ),
    "actions": pa.schema(
        {
            **dict.fromkeys(("id", "call", "library", "program", "tool", "arguments", "result"), _TEXT),
            "step": _COUNT,
            **_WHEREABOUTS,
        }
    ),
    "labels": pa.schema(
        {**dict.fromkeys(("id", "slice_id", "answer", "source"), _TEXT), "ingested_at": _TIME, "position": _COUNT}
    ),
    "feedback": pa.schema(
        {
            **dict.fromkeys(("id", "span", "name", "value", "comment", "call", "tape", "withdraws"), _TEXT),
            "score": pa.float64(),
            **_WHEREABOUTS,
        }
    ),
}


def table_of(rows: Sequence[Json], table: str) -> pa.Table:
    schema, present = SCHEMAS[table], set[str]().union(*rows)
    names = [name for name in schema.names if name in present]
    # Row by row, since each is then fetched from memory once.
    columns = dict(zip(names, zip(*([*map(row.get, names)] for row in rows), strict=True), strict=True))
    arrays = [pa.array(columns[f.name], f.type) if f.name in columns else pa.nulls(len(rows), f.type) for f in schema]
    return pa.Table.from_arrays(arrays, schema=schema)


def conformed(piece: pa.Table, table: str) -> pa.Table:
    schema, present = SCHEMAS[table], set(piece.column_names)
    columns = [piece[f.name] if f.name in present else pa.nulls(len(piece), f.type) for f in schema]
    return pa.Table.from_arrays(columns, schema=schema)


_REPEATING = ("model", "served_by", "prompt_id", "frame", "instructions", "split", "route", "reason", "state", "tier")
_GROUP_BYTES = 32 * 2**20


def read_parquet(path: Path, table: str) -> Iterator[pa.Table]:
    with pq.ParquetFile(path) as file:
        for group in range(file.num_row_groups):
            yield conformed(file.read_row_group(group), table)


def is_whole(path: Path) -> bool:
    """Whether it ends as a Parquet file does. It is cheap enough to ask before every query."""
    with suppress(FileNotFoundError), path.open("rb") as file:
        if file.seek(0, os.SEEK_END) >= 12:
            file.seek(-4, os.SEEK_END)
            return file.read() == b"PAR1"
    return False


def is_readable(path: Path) -> bool:
    """Reads every page, against its checksum if it has one."""
    try:
        with pq.ParquetFile(path, page_checksum_verification=True) as file:
            for group in range(file.num_row_groups):
                file.read_row_group(group)
    except PermissionError:
        raise
    except (OSError, pa.ArrowException):
        return False
    return True


def write_parquet(path: Path, table: str, pieces: Iterable[pa.Table]) -> int:
    """Returns the number of rows."""
    rows = 0
    # Trying a dictionary or statistics on hashes and long texts takes longer than writing them.
    repeating = [name for name in SCHEMAS[table].names if name in _REPEATING]
    options = {
        "compression": "zstd",
        "write_page_checksum": True,
        "use_dictionary": repeating,
        "write_statistics": ["timestamp", "ingested_at", "position", "added"],
    }
    with atomic(path) as temporary, pq.ParquetWriter(temporary, SCHEMAS[table], **options) as writer:
        for piece in filter(len, pieces):
            writer.write_table(piece)
            rows += len(piece)
    return rows


def regrouped(pieces: Iterable[pa.Table]) -> Iterator[pa.Table]:
    held: list[pa.Table] = []
    for piece in pieces:
        held.append(piece)
        if sum(table.nbytes for table in held) > _GROUP_BYTES:
            yield pa.concat_tables(held)
            held = []
    if held:
        yield pa.concat_tables(held)


def ids_in(path: Path) -> list[str]:
    ids: list[str] = pq.read_table(path, columns=["id"], partitioning=None)["id"].to_pylist()
    return ids


def rows_without(path: Path, table: str, ids: set[str]) -> Iterator[pa.Table]:
    unwanted = pa.array(ids, pa.string())
    for piece in read_parquet(path, table):
        gone = pc.is_in(piece["id"], unwanted)
        kept = [piece.filter(pc.invert(gone))]
        if table in ("quarantine", "feedback", "actions"):  # These have no link to remember them by, so their ids stay.
            kept.append(conformed(piece.filter(gone).select(["id"]), table))
        yield pa.concat_tables(kept)
