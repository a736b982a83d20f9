"""DuckDB views over a snapshot. Each caller gets its own in-memory database, so none locks another out."""

import glob
import threading
import uuid
from collections.abc import Callable, Collection, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar, copy_context
from typing import TypeVar

import duckdb

from mera.core.cores import CORES
from mera.core.errors import InputError
from mera.core.values import Json
from mera.lake.manifest import Snapshot
from mera.lake.parquet import SCHEMAS

PLACE = "row_number() OVER (ORDER BY timestamp NULLS FIRST, position)"
"""A call's place in the traffic. One with no time can't be shown to be recent, so it counts as oldest."""
TIER = "coalesce(tier, CASE route WHEN 'skill' THEN 'experiences' WHEN 'student' THEN 'decoder' END)"
"""The one that answered a gateway's call. Release 0.1.0 recorded only the route, and had one tier for each."""
SERVED = f"{TIER} IS NOT NULL"
T = TypeVar("T")
_RETRY_MINUTES = 10
_opening = threading.Lock()
_shared: ContextVar[dict[str, duckdb.DuckDBPyConnection] | None] = ContextVar("shared", default=None)


def is_withdrawn(row: str) -> str:
    """A condition on a row of feedback. Its withdrawal is another row, which has no name and holds only its id."""
    return f"coalesce({row}.id IN (SELECT withdraws FROM _feedback WHERE withdraws IS NOT NULL), false)"


def attached(
    calls: str = "_calls", links: str = "_links", feedback: str = "_feedback", *, withdrawn_too: bool = False
) -> str:
    """A query for the feedback, each with its `slice_id` and `tape_id`, as far as these tables tell."""
    # Each kind of name has a join of its own, which costs nothing where no feedback uses that kind.
    return f"""
    WITH named AS MATERIALIZED (
        SELECT span AS name, true AS is_span, id, c.position FROM {calls} c
        WHERE span IN (SELECT unnest([span, "call"]) FROM {feedback})
        UNION ALL SELECT id, false, id, c.position FROM {calls} c WHERE id IN (SELECT "call" FROM {feedback})
        UNION ALL SELECT response_id, false, id, c.position FROM {calls} c
        WHERE response_id IN (SELECT "call" FROM {feedback})
    ), latest AS (SELECT name, arg_max(id, named.position) AS id FROM named GROUP BY name),
    placed AS (SELECT name, id, tape_id FROM {links} JOIN latest USING (id)),
    -- A response's id may be shared, so the call that came in the same record goes first.
    aimed AS (
        SELECT *, if(span IN (SELECT name FROM named WHERE is_span), span, coalesce("call", span)) AS target
        FROM {feedback}
    )
    SELECT f.* EXCLUDE (tape_id, target), c.id AS slice_id,
           coalesce(c.tape_id, t.tape_id, own.tape_id, f.tape_id) AS tape_id
    FROM aimed f
    LEFT JOIN placed c ON c.name = f.target
    LEFT JOIN (SELECT DISTINCT tape_id FROM {links} WHERE tape_id IN (SELECT tape FROM {feedback})) own
        ON own.tape_id = f.tape
    LEFT JOIN (
        SELECT trace, min(tape_id) AS tape_id FROM {links} WHERE trace IN (SELECT trace FROM {feedback}) GROUP BY trace
    ) t ON t.trace = f.trace
    WHERE f.name IS NOT NULL {"" if withdrawn_too else f"AND NOT {is_withdrawn('f')}"}
    """


def at_positions(positions: Collection[int | None], column: str = "_calls.position") -> str:
    """A condition on `_calls` that lets a query skip the files which lack these. None stands for one not known."""
    return "true" if None in positions else f"{column} IN ({', '.join(map(str, positions)) or 'NULL'})"


def arrived_last(db: duckdb.DuckDBPyConnection, count: int) -> int:
    """The position from which the last `count` calls to arrive start. As a constant, it lets a query skip files."""
    ((last,),) = db.sql("SELECT coalesce(max(position), 0) FROM _calls").fetchall()
    return max(0, int(last) - count)


def additions(calls: str = "_calls", links: str = "_links") -> str:
    """A query for each call's `rank` on its tape, and the `places` of the messages that it adds to the tape.

    It adds those that no earlier call of its agent's had, and those after the agent's last answer. So an edit or a
    summary is shown, and what a trimmed history has kept is not shown again. The answer's own place is the last.
    """
    return f"""
    WITH ordered AS (
        SELECT id, tape_id, agent, turn, depth, parent, "end", timestamp, c.position,
               list_transform(list_append(json_extract(request, '$.messages[*]'), output::JSON), lambda m: {{
                   'role': m ->> 'role',
                   'gist': hash(m ->> 'role', trim(coalesce(m ->> 'content', ''), E' \\n'),
                                json_extract_string(m, '$.tool_calls[*].function.name'),
                                regexp_replace(array_to_string(
                                    json_extract_string(m, '$.tool_calls[*].function.arguments'), ''), '\\s', '', 'g'))
               }}) AS messages,
               count(timestamp) OVER tape = count(*) OVER tape AS is_dated,
               if(EXISTS (FROM {links} e WHERE e.tape_id = l.tape_id AND e."end" = l.parent), NULL, asked) AS opening
        FROM {calls} c JOIN {links} l USING (id) WINDOW tape AS (PARTITION BY tape_id)
    ), ranked AS (
        -- A log with no times may be in any order. Only a history that grows from one opening shows the true one.
        SELECT *, row_number() OVER (
            PARTITION BY tape_id ORDER BY turn, if(is_dated, timestamp, NULL), if(openings = 1, depth, 0), position
        ) AS rank
        FROM (SELECT *, count(DISTINCT opening) OVER (PARTITION BY tape_id) AS openings FROM ordered)
    ), turns AS (
        SELECT id, tape_id, agent, depth, rank, messages, coalesce(parent = lag("end") OVER own, false) AS grows,
               lag(messages[-1].gist) OVER own AS last_answer,
               -- A sub-agent that is given a new task starts again.
               turn IS NOT NULL AND parent IS NULL AS starts,
               sign(depth - lag(depth) OVER own) AS growth, openings
        FROM ranked WINDOW own AS (PARTITION BY tape_id, agent ORDER BY rank)
    ), said AS (
        SELECT *, role IN ('system', 'developer') AS instructs,
               row_number() OVER (PARTITION BY id, gist ORDER BY place) AS repeat,
               max(place) FILTER (role = 'assistant' AND place < depth) OVER (PARTITION BY id) AS answered,
               arg_max(gist, place) FILTER (role = 'assistant' AND place < depth) OVER (PARTITION BY id) AS answer,
               min(place) FILTER (role NOT IN ('system', 'developer')) OVER (PARTITION BY id) AS opened
        FROM (SELECT * EXCLUDE (messages), unnest(messages, recursive := true), unnest(range(len(messages))) AS place
              FROM turns)
    ), marked AS (
        SELECT *, place = depth OR CASE
            WHEN instructs THEN is_new
            WHEN grows THEN place > answered
            ELSE is_new OR starts OR coalesce(answer = last_answer AND place > answered, false) END AS is_added
        FROM (SELECT *, rank = min(rank) OVER (PARTITION BY tape_id, agent, gist, repeat) AS is_new FROM said)
    )
    SELECT id, rank, list(place ORDER BY place) FILTER (is_added) AS places, any_value(opened) AS opened,
           bool_or(growth < 0 OR (growth = 0 AND openings > 1) OR (growth >= 0 AND instructs AND is_new)) AS is_recast
    FROM marked GROUP BY id, rank
    """


# A name with no date stands for every release of its model.
_IS_NAMED = r"""(model = name OR regexp_replace(lower(model), '^.*/|[-@](20\d\d-?\d\d-?\d\d|\d{3,4}|latest)$', '', 'g')
                               = regexp_replace(lower(name), '^.*/|-latest$', '', 'g'))"""
_HOSTED = f"""
CREATE VIEW _hosted AS SELECT id, min(name) AS cheaper_model FROM _calls JOIN (
    SELECT model, name FROM (SELECT DISTINCT model FROM _calls), _hosted_models WHERE {_IS_NAMED}
    -- A deployment or an alias answers under another name.
    UNION SELECT model, name FROM (
        SELECT model, json_extract_string(request, '$.model') AS asked FROM _calls
        WHERE position IN (SELECT max(position) FROM _calls GROUP BY model)
    ) JOIN _hosted_models ON asked = name
) USING (model) WHERE served_by = 'teacher' GROUP BY id
"""
_VIEWS = f"""
CREATE VIEW _slices AS
SELECT c.id, l.tape_id, l.split, p.signature, c.timestamp, c.model, {{served_by}} AS served_by, c.request, c.output,
       c.input_tokens, c.cached_tokens, c.output_tokens, c.usage_estimated, c.defect, c.source,
       c.ingested_at, c.position, c.response_id, c.retries, c.api, c.route, c.reason, c.verdicts, c.state, c.version,
       coalesce(c.key_chance, 1) AS key_chance, c.cost, c.seconds, c.scenario, c.seed, c.agent, c.node,
       coalesce(c.cache_write_tokens, 0) AS cache_write_tokens, {TIER} AS tier
FROM _calls c JOIN _links l USING (id) LEFT JOIN _prompts p USING (prompt_id);

-- Earlier tries at the same request: answers on the same tape, and failures just before.
CREATE VIEW _tries AS
WITH calls AS (SELECT id, tape_id, asked, prompt_id, timestamp, c.position FROM _calls c JOIN _links USING (id)),
repeats AS (
    SELECT id, count(*) OVER (PARTITION BY tape_id, asked, prompt_id ORDER BY timestamp, position) - 1 AS tries
    FROM calls WHERE asked <> '' QUALIFY tries > 0
), failures AS (
    SELECT c.id, count(*) AS tries FROM calls c JOIN _quarantine q USING (asked)
    WHERE coalesce(c.timestamp - q.timestamp BETWEEN INTERVAL 0 SECONDS AND INTERVAL {_RETRY_MINUTES} MINUTES, true)
      AND coalesce(c.tape_id = q.tape_id, true)
    GROUP BY c.id
)
SELECT id, sum(tries)::BIGINT AS tries FROM (FROM repeats UNION ALL FROM failures) GROUP BY id;

CREATE VIEW slices AS
SELECT _slices.* REPLACE (request::JSON AS request, output::JSON AS output, verdicts::JSON AS verdicts,
                          greatest(retries, tries, 0) AS retries)
FROM _slices LEFT JOIN _tries USING (id);

-- What was withdrawn counts for nothing, but must still be found to be erased.
CREATE VIEW _attached AS {attached(withdrawn_too=True)};
CREATE VIEW feedback AS SELECT slice_id, tape_id, name, score, value, comment, timestamp, source FROM _attached a
WHERE NOT {is_withdrawn("a")};
-- A gateway that was not told the tape's name has recorded the call under another.
CREATE VIEW _acted AS
SELECT a.* REPLACE (coalesce(c.tape_id, a.tape_id) AS tape_id), a.tape_id AS named_tape FROM _actions a
LEFT JOIN (
    SELECT response_id, min(tape_id) AS tape_id FROM _calls JOIN _links USING (id)
    WHERE response_id IN (SELECT "call" FROM _actions) GROUP BY response_id
) c ON c.response_id = a."call"
WHERE a.tool IS NOT NULL;
CREATE VIEW actions AS SELECT tape_id, step, library, program, tool, arguments, result, timestamp, source FROM _acted;
-- A call's latest label stands. One with no answer withdraws those before it.
CREATE VIEW labels AS
SELECT slice_id, answer::JSON AS answer, source, ingested_at FROM (
    FROM _labels QUALIFY row_number() OVER (PARTITION BY slice_id ORDER BY position DESC, id) = 1
) WHERE answer IS NOT NULL;
CREATE VIEW audits AS SELECT * EXCLUDE (id) FROM _audits;
CREATE VIEW quarantine AS SELECT source, reason, text, timestamp FROM _quarantine WHERE reason IS NOT NULL;
CREATE VIEW signatures AS SELECT id, predecessor, template FROM _signatures;
"""
# Only users ask for it, and every other reader would pay for its planning.
_STEPS = f"""
-- The instructions that open a tape are steps only where it has others too, or a history that was trimmed.
CREATE VIEW steps AS
WITH turns AS (
    SELECT *, coalesce(bool_or(is_recast) OVER (PARTITION BY tape_id), false) AS has_instructions
    FROM ({additions()}) JOIN (SELECT id, tape_id FROM _links) USING (id)
), added AS (
    SELECT * FROM (
        SELECT id, tape_id, rank, agent, node, has_instructions, opened, unnest(places) AS place,
               unnest(list_select(list_append(json_extract(request, '$.messages[*]'), output::JSON),
                                  list_transform(places, lambda place: place + 1))) AS message
        FROM turns JOIN _calls USING (id)
    ) WHERE has_instructions OR place >= opened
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
       row_number() OVER (PARTITION BY tape_id ORDER BY rank, place, kind DESC) - 1 AS step,
       kind, role,
       CASE WHEN kind = 'action' AND json_array_length(message, '$.tool_calls') > 0
            THEN message ->> 'tool_calls' ELSE message ->> 'content' END AS content,
       id AS slice_id, agent, node
FROM kinds;
"""


@contextmanager
def sharing() -> Iterator[None]:
    """Within it, a snapshot is opened once for all its readers, which saves each a tenth of a second."""
    token = _shared.set(opened := dict[str, duckdb.DuckDBPyConnection]())
    try:
        yield
    finally:
        _shared.reset(token)
        for db in opened.values():
            db.close()


@contextmanager
def meanwhile(read: Callable[[], T]) -> Iterator[Future[T]]:
    """Read in another thread during the block. A query on a small table leaves the other cores idle."""
    with ThreadPoolExecutor(1) as pool:
        yield pool.submit(copy_context().run, read)


def connect(snapshot: Snapshot, memory_mb: int | None = None) -> duckdb.DuckDBPyConnection:
    """Work that needs more than `memory_mb` spills to disk."""
    if (opened := _shared.get()) is None:
        return _open(snapshot, memory_mb)
    with _opening:
        if (key := f"{snapshot.root} {snapshot.manifest.id}") not in opened:
            opened[key] = _open(snapshot, None)
        cursor = opened[key].cursor()
    own = f"reader_{uuid.uuid4().hex}"  # For the tables that it makes.
    return cursor.execute(f"CREATE SCHEMA {own}; SET search_path = '{own},main'")


def open_tables(snapshot: Snapshot, memory_mb: int | None = None) -> duckdb.DuckDBPyConnection:
    """Only the stored tables, such as `_calls`. Planning the views over them is half of the time that opening takes."""
    spill = snapshot.root / "spill" / uuid.uuid4().hex
    spill.parent.mkdir(parents=True, exist_ok=True)
    config: Json = {"autoinstall_known_extensions": False, "temp_directory": str(spill), "threads": CORES}
    if memory_mb:
        config |= {"memory_limit": f"{memory_mb}MB", "threads": min(2, CORES), "preserve_insertion_order": False}
    db = duckdb.connect(config=config)
    db.execute("SET enable_progress_bar = false; SET GLOBAL parquet_metadata_cache = true")
    for table, schema in SCHEMAS.items():
        rows = db.from_arrow(schema.empty_table())
        if files := [glob.escape(path) for path in snapshot.paths(table)]:
            stored = db.read_parquet(files, union_by_name=True, hive_partitioning=False)
            newer = (pair for pair in zip(rows.columns, rows.types, strict=True) if pair[0] not in stored.columns)
            stored.project(", ".join(["*", *(f'NULL::{kind} AS "{name}"' for name, kind in newer)])).create_view(
                f"_{table}"
            )
        else:
            rows.create(f"_{table}")
    return db


def _open(snapshot: Snapshot, memory_mb: int | None) -> duckdb.DuckDBPyConnection:
    db = open_tables(snapshot, memory_mb)
    db.execute("CREATE TABLE _hosted_models AS SELECT unnest(?::VARCHAR[]) AS name", [list(snapshot.hosted_models)])
    served_by = (
        "if(c.id IN (SELECT id FROM _hosted), 'student', c.served_by)" if snapshot.hosted_models else "c.served_by"
    )
    return db.execute(f"{_HOSTED}; {_VIEWS.replace('{served_by}', served_by)}")


def query(snapshot: Snapshot, text: str) -> list[Json]:
    """Run one of the user's SELECT statements. It can read the lake and nothing else."""
    with connect(snapshot) as db:
        db.execute(_STEPS)
        db.execute("SET allowed_directories = ?", [[str(snapshot.root), glob.escape(str(snapshot.root))]])
        db.execute("SET enable_external_access = false; SET lock_configuration = true")
        try:
            if [statement.type for statement in db.extract_statements(text)] != [duckdb.StatementType.SELECT]:
                raise InputError("`mera sql` is read-only, and runs one SELECT statement at a time.")
            result = db.sql(text)
            # A projection renames columns that share a name, so that none is lost from a row.
            rows: list[Json] = result.project("*").to_arrow_table().to_pylist()
        except duckdb.Error as error:
            raise InputError(
                f"{error}\nThe tables are `slices` (one row for each call), `steps`, `signatures`, `feedback`, "
                "`labels`, `actions`, `audits` and `quarantine`."
            ) from error
        return rows
