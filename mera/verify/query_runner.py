"""A program that runs one query and describes its result. In a process of its own, it can be stopped at any point."""

import contextlib
import hashlib
import itertools
import json
import signal
import sqlite3
import sys

_MEMORY_BYTES, _VALUE_BYTES = 256 << 20, 16 << 20
_READING = (sqlite3.SQLITE_SELECT, sqlite3.SQLITE_READ, sqlite3.SQLITE_FUNCTION, sqlite3.SQLITE_RECURSIVE)
_TABLE_FUNCTIONS = ("json_each", "json_tree")
_UNSAFE_FUNCTIONS = ("load_extension", "fts3_tokenizer")


def main() -> None:
    uri, query, seconds, max_rows = json.load(sys.stdin)
    database = sqlite3.connect(uri, uri=True)
    database.text_factory = lambda data: data.decode(errors="backslashreplace")
    database.executescript(f"PRAGMA hard_heap_limit={_MEMORY_BYTES}; PRAGMA temp_store=MEMORY; PRAGMA query_only=ON")
    database.execute("SELECT count(*) FROM sqlite_master")
    for name in _TABLE_FUNCTIONS:  # The first use of each asks for leave to update the schema.
        with contextlib.suppress(sqlite3.Error):
            database.execute(f"SELECT * FROM {name}('[]')")
    database.setlimit(sqlite3.SQLITE_LIMIT_LENGTH, _VALUE_BYTES)
    database.setlimit(sqlite3.SQLITE_LIMIT_ATTACHED, 0)
    database.set_authorizer(_authorize)
    signal.setitimer(signal.ITIMER_PROF, seconds)
    rows, is_blank = [], False
    try:
        cursor = database.execute(query)
        for row in itertools.islice(cursor, max_rows + 1):
            rows.append(_hash(repr([*map(_plain, row)]).encode()))
            is_blank = all(value in (None, 0) for value in row)
        problem = "it is no query" if cursor.description is None else ""
    except (sqlite3.Error, MemoryError, ValueError) as error:
        rows, problem = [], str(error)[:120] or "it ran out of memory"
    if len(rows) > max_rows:
        problem = f"it gives more than {max_rows:,} rows"
    hashes = (_hash(b"".join(ordered)).hex() for ordered in (rows, sorted(rows)))
    json.dump([problem, len(rows), *hashes, len(rows) == 1 and is_blank], sys.stdout)


def _authorize(action: int, table: str | None, name: str | None, *context: str | None) -> int:
    is_unsafe = action == sqlite3.SQLITE_FUNCTION and name in _UNSAFE_FUNCTIONS
    return sqlite3.SQLITE_OK if action in _READING and not is_unsafe else sqlite3.SQLITE_DENY


def _plain(value: object) -> object:
    """1.0 is 1, and sums that differ only by the order of their terms are the same."""
    if not isinstance(value, float):
        return value
    rounded = value if value.is_integer() else float(f"{value:.12g}")
    return int(rounded) if rounded.is_integer() else rounded


def _hash(data: bytes) -> bytes:
    return hashlib.blake2b(data, digest_size=16).digest()


if __name__ == "__main__":
    main()
