"""DuckDB views over a snapshot. Each caller gets its own in-memory database, so none locks another out."""

import glob
from collections.abc import Iterator
from contextlib import contextmanager

import duckdb

from mera.core.errors import InputError
from mera.core.values import Json
from mera.traces.lake import SCHEMAS, Snapshot

PLACE = "row_number() OVER (ORDER BY timestamp NULLS FIRST, position)"
"""A call's place in the traffic. One with no time can't be shown to be recent, so it counts as oldest."""

_VIEWS = """
CREATE VIEW slices AS
SELECT c.id, l.tape_id, l.split, p.signature, c.timestamp, c.model, c.served_by,
       c.request::JSON AS request, c.output::JSON AS output,
       c.input_tokens, c.cached_tokens, c.output_tokens, c.usage_estimated, c.defect, c.source,
       c.ingested_at, c.position
FROM _calls c JOIN _links l USING (id) JOIN _prompts p USING (prompt_id);

CREATE VIEW quarantine AS SELECT source, reason, text FROM _quarantine;
CREATE VIEW signatures AS SELECT id, predecessor, template FROM _signatures;

-- A call adds the messages that its tape's previous call did not cover, and then its own answer.
CREATE VIEW steps AS
WITH turns AS (
    SELECT c.id, l.tape_id, l.depth, c.position,
           list_append(json_extract(c.request, '$.messages[*]'), c.output::JSON) AS messages,
           least(l.depth, coalesce(lag(l.depth + 1) OVER tape, 0)) AS covered
    FROM _calls c JOIN _links l USING (id)
    WINDOW tape AS (PARTITION BY l.tape_id ORDER BY l.depth, c.position)
), added AS (
    SELECT id, tape_id, depth, position, unnest(messages[covered + 1:]) AS message,
           unnest(range(covered, depth + 1)) AS place
    FROM turns
), kinds AS (
    SELECT *, message ->> 'role' AS role,
           unnest(CASE
               WHEN (message ->> 'role') <> 'assistant' THEN ['observation']
               WHEN json_array_length(message, '$.tool_calls') > 0 AND (message ->> 'content') <> ''
                   THEN ['thought', 'action']
               ELSE ['action'] END) AS kind
    FROM added
)
SELECT tape_id,
       row_number() OVER (PARTITION BY tape_id ORDER BY depth, position, place, kind DESC) - 1 AS step,
       kind, role,
       CASE WHEN kind = 'action' AND json_array_length(message, '$.tool_calls') > 0
            THEN message ->> 'tool_calls' ELSE message ->> 'content' END AS content,
       id AS slice_id
FROM kinds WHERE role NOT IN ('system', 'developer');
"""


@contextmanager
def connect(snapshot: Snapshot) -> Iterator[duckdb.DuckDBPyConnection]:
    offline: Json = {"autoinstall_known_extensions": False, "temp_directory": str(snapshot.root / "spill")}
    with duckdb.connect(config=offline) as db:
        db.execute("SET enable_progress_bar = false")
        for table in SCHEMAS:
            if paths := snapshot.paths(table):
                files = [glob.escape(path) for path in paths]
                db.read_parquet(files, union_by_name=True, hive_partitioning=False).create_view(f"_{table}")
            else:
                db.register(f"_{table}", SCHEMAS[table].empty_table())
        db.execute(_VIEWS)
        yield db


def query(snapshot: Snapshot, text: str) -> list[Json]:
    """Run one of the user's SELECT statements. It can read the lake and nothing else."""
    with connect(snapshot) as db:
        db.execute("SET allowed_directories = ?", [[str(snapshot.root), glob.escape(str(snapshot.root))]])
        db.execute("SET enable_external_access = false; SET lock_configuration = true")
        try:
            if [statement.type for statement in db.extract_statements(text)] != [duckdb.StatementType.SELECT]:
                raise InputError("`mera sql` is read-only, and runs one SELECT statement at a time.")
            result = db.sql(text)
            # A projection renames columns that share a name, so that none is lost from a row.
            rows: list[Json] = result.project("*").to_arrow_table().to_pylist()
        except duckdb.Error as error:
            raise InputError(f"{error}\nThe tables are slices, steps, signatures and quarantine.") from error
        return rows
