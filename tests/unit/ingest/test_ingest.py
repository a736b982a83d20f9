import codecs
import gzip
import json
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from mera.core.chat import Reply, ToolCall
from mera.core.errors import InputError
from mera.ingest import parallel_reading
from mera.ingest.files import entry as limits
from mera.lake.queries import query
from mera.privacy.redaction import PrivacySettings
from tests.helpers import TOOLS, Traces, mera_json, mera_process, order_log, record, request, tool, write_log

pytestmark = pytest.mark.slow
LOG = [*order_log(3), record(request("Grüße, 世界 😀"), "ok")]
LINES = "".join(json.dumps(r, ensure_ascii=False) + "\n" for r in LOG)


def test_ingesting_twice_adds_nothing(traces):
    first, files = traces.add(LOG), traces.lake.head()
    again = traces.add(LOG)
    assert (first.slices, first.tapes, first.duplicates) == (4, 4, 0)
    assert (again.slices, again.tapes, again.duplicates) == (0, 0, 4)
    assert traces.lake.head() == files


def test_the_same_words_on_another_occasion_are_another_call(traces):
    same = [record(request("hi"), "ok", id=id, timestamp=at) for id, at in [("a", 1), ("b", 1), (None, 2), (None, 3)]]
    assert traces.add([*same, record(request("bye"), "ok", id="a")]).slices == 5


@pytest.mark.parametrize(
    "saved",
    [
        gzip.compress(LINES.encode()),
        pa.compress(LINES.encode(), "zstd", asbytes=True),
        b"".join(pa.compress(line.encode(), "zstd", asbytes=True) for line in LINES.splitlines(keepends=True)),
        json.dumps({"data": LOG, "meta": {"page": 1}}).encode(),
        "".join(json.dumps(r | {"latency": float("nan")}) + "\n" for r in LOG).encode(),
        codecs.BOM_UTF8 + LINES.encode(),
        LINES.encode("utf-16"),
        LINES.encode("utf-16-be"),
        LINES.encode("utf-32"),
        gzip.compress(LINES.encode("utf-16")),
        LINES.replace("\n", "\r\n\r\n").encode(),
        LINES.strip().encode(),
        json.dumps(LOG).encode(),
        json.dumps(LOG, indent=2).encode(),
        "\n".join(json.dumps(r, indent=2) for r in LOG).encode(),
        ("[\n" + ",\n".join(map(json.dumps, LOG)) + "\n]\n").encode(),
        ("[" + ",\n".join(map(json.dumps, LOG)) + "]").encode(),
        "\n".join(json.dumps(r, indent=0) for r in LOG).encode(),
    ],
    ids=range(18),
)
def test_a_file_as_people_save_it_reads_like_a_clean_one(traces, saved):
    (traces.folder / "saved").write_bytes(saved)
    result = traces.add_file(traces.folder / "saved")
    assert (result.slices, result.quarantined) == (4, 0)
    assert traces.add(LOG).duplicates == 4


@pytest.mark.parametrize(
    ("line", "reason"),
    [
        (b'{"request": {"messages": [{"role": "us', "not valid JSON"),
        (b"{", "not valid JSON"),
        (b"[INFO] started {pid 7}", "not valid JSON"),
        (b"\xff\xfe garbage", "not valid JSON"),
        (b"42", "not a JSON object"),
        (b'{"messages": [{"role": "user", "content": "hi"}]}', "no assistant message"),
        (b'{"messages": [{"content": "hi"}]}', "`messages[0]` has no `role`"),
        (json.dumps(LOG[0] | {"response": None}).encode(), "the answer is missing"),
        (json.dumps(LOG[0] | {"response": {"error": "overloaded"}}).encode(), "the call failed"),
        (b'{"a":' * 200 + b"1" + b"}" * 200, "nested more than 100"),
        (b"[" * 5000 + b"]" * 5000, ""),
    ],
    ids=range(11),
)
def test_a_bad_line_goes_to_quarantine_once_and_the_rest_is_kept(traces, line, reason):
    lines = LINES.encode().splitlines()
    path = traces.folder / "may.jsonl"
    path.write_bytes(b"\n".join([*lines[:2], line, *lines[2:]]))
    result = traces.add_file(path)
    traces.add_file(path)
    assert (result.slices, result.quarantined) == (4, 1)
    ((source, stored),) = traces.sql("SELECT source, reason FROM quarantine")
    assert source == f"{path} line 3"
    assert reason in stored


def test_a_file_cut_short_keeps_what_is_whole(traces):
    log = order_log(500)
    packed = gzip.compress(write_log(traces.folder / "log", log).read_bytes())
    (traces.folder / "cut.gz").write_bytes(packed[: len(packed) // 2])
    result = traces.add_file(traces.folder / "cut.gz")
    assert 100 < result.slices < 500
    assert "nothing more was read: the file is damaged" in result.problems[-1]
    (traces.folder / "cut.json").write_text(json.dumps(order_log(3, start=900), indent=1)[:-50])
    result = traces.add_file(traces.folder / "cut.json")
    assert (result.slices, result.quarantined) == (2, 1)


def test_an_oversized_record_costs_only_itself(traces, monkeypatch):
    monkeypatch.setattr(limits, "MAX_RECORD_BYTES", 2000)
    result = traces.add([LOG[0], record(request("x" * 5000), "ok"), LOG[1]])
    assert (result.slices, result.quarantined) == (2, 1)
    assert "line 2: over the limit" in result.problems[0]


def test_fine_tuning_gives_a_slice_per_assistant_message_on_one_tape(traces):
    messages = [
        {"role": "user", "content": "Where is A1?"},
        {"role": "assistant", "function_call": {"name": "find_order", "arguments": {"order_id": "A1"}}},
        {"role": "function", "content": "shipped"},
        {"role": "assistant", "content": "It has shipped.", "weight": 0},
    ]
    result = traces.add([{"messages": messages, "functions": [TOOLS[0]["function"]]}])
    assert (result.slices, result.tapes) == (2, 1)
    assert traces.sql("SELECT output->>'$.tool_calls[0].function.arguments', defect FROM slices ORDER BY position") == [
        ('{"order_id":"A1"}', None),
        (None, "weight 0"),
    ]
    assert traces.sql("SELECT kind, role FROM steps ORDER BY step") == [
        ("observation", "user"),
        ("action", "assistant"),
        ("observation", "tool"),
        ("action", "assistant"),
    ]


def test_usage_is_kept_or_else_estimated_and_marked(traces):
    usage = {"prompt_tokens": 90, "completion_tokens": 7, "prompt_tokens_details": {"cached_tokens": 64}}
    traces.add([record(request("a"), "ok", usage=usage), record(request("b" * 400), "ok")])
    rows = traces.sql(
        "SELECT input_tokens, cached_tokens, output_tokens, usage_estimated FROM slices ORDER BY position"
    )
    assert rows == [(90, 64, 7, False), (107, 0, 3, True)]


def test_folders_and_globs_are_expanded_and_a_missing_path_stores_nothing(traces):
    (traces.folder / "in" / "deep").mkdir(parents=True)
    write_log(traces.folder / "in" / "a [1].jsonl", LOG[:1])
    write_log(traces.folder / "in" / "deep" / "b.jsonl", LOG[1:])
    with pytest.raises(InputError, match=r"No trace files at .*nope"):
        traces.add_file(traces.folder / "in", traces.folder / "nope")
    assert traces.add_file(traces.folder / "in" / "*.jsonl").slices == 1
    assert traces.add_file(traces.folder / "in").slices == 3


def test_s3_prefixes_are_read(traces, s3):
    s3.create_bucket(Bucket="traffic")
    s3.put_object(Bucket="traffic", Key="may/1.jsonl.gz", Body=gzip.compress(LINES.encode()))
    s3.put_object(Bucket="traffic", Key="june/1.jsonl", Body=json.dumps(order_log(1, start=7)[0]))
    assert traces.add_file("s3://traffic/may/").slices == 4
    assert traces.add_file("s3://traffic/june/1.jsonl").slices == 1


def test_ingests_side_by_side_lose_and_double_nothing(traces):
    paths = [write_log(traces.folder / f"{n}.jsonl", order_log(100, start=50 * n)) for n in range(4)]
    with ThreadPoolExecutor(4) as pool:
        assert sum(result.slices for result in pool.map(traces.add_file, paths)) == 250
    assert traces.sql("SELECT count(*), count(DISTINCT id) FROM slices") == [(250, 250)]


def test_a_snapshot_does_not_see_later_ingests(traces):
    traces.add(order_log(3))
    snapshot = traces.lake.head()
    traces.add(order_log(9))
    assert query(snapshot, "SELECT count(*) AS n FROM slices") == [{"n": 3}]


def test_a_lake_opens_from_a_folder_with_an_awkward_name(tmp_path):
    folder = tmp_path / "o'brien [x]=1 *"
    folder.mkdir()
    traces = Traces(folder)
    traces.add(LOG)
    assert traces.sql("SELECT count(*) FROM slices") == [(4,)]


def test_the_same_example_under_an_edited_schema_is_a_new_call(traces):
    messages = [*request("hi").messages, {"role": "assistant", "content": "ok"}]
    assert (
        traces.add([{"messages": messages, "tools": [tool("f", x=kind)]} for kind in ("string", "number")]).slices == 2
    )


def test_deep_json_inside_a_string_stays_a_string(traces):
    deep = Reply(tool_calls=(ToolCall("f", '{"a":' * 500 + "1" + "}" * 500),))
    assert traces.add([record(request("hi"), deep), *LOG]).slices == 5
    assert deep.tool_calls[0].parsed is None


def test_an_array_on_one_line_may_be_longer_than_a_record(traces, monkeypatch):
    log = [record(request(f'{n} "}}{{" ' + "\\" * (n % 7)), "ok") for n in range(6000)]
    (traces.folder / "one.json").write_text(json.dumps(log))
    monkeypatch.setattr(limits, "MAX_RECORD_BYTES", 5001)
    result = traces.add_file(traces.folder / "one.json")
    assert (result.slices, result.quarantined) == (6000, 0)


def test_a_file_of_another_kind_is_refused_alone_and_skipped_in_company(traces):
    other = write_log(traces.folder / "other.json", [{"colour": "red"}])
    with pytest.raises(InputError, match=r"other.json can't be ingested: line 1: .*fields: colour"):
        traces.add_file(other)
    result = traces.add_file(other, write_log(traces.folder / "log.jsonl", LOG))
    assert (result.slices, result.quarantined, len(result.refused)) == (4, 0, 1)


def test_a_named_format_is_the_only_one_tried(traces):
    path = write_log(
        traces.folder / "both.jsonl", [{"prompt": "a", "answer": "b", "messages": [], "conversations": []}]
    )
    assert traces.add_file(path).quarantined == 1
    assert traces.add_file(path, format="table").slices == 1
    with pytest.raises(InputError, match="not a record of the format langfuse"):
        traces.add_file(path, format="langfuse")
    with pytest.raises(InputError, match=r"no format 'xml'. Choose from openai"):
        traces.add_file(path, format="xml")


def test_many_small_ingests_are_compacted_and_a_pinned_snapshot_still_reads(traces):
    traces.add(order_log(1))
    traces.lake.pin(pinned := traces.lake.head())
    for n in range(1, 17):
        traces.add(order_log(1, start=n))
    traces.lake.sweep(0)
    assert len(traces.lake.head().paths("calls")) == 2
    assert len(list((traces.lake.root / "calls").iterdir())) == 3
    assert traces.sql("SELECT count(DISTINCT id) FROM slices") == [(17,)]
    assert query(pinned, "SELECT count(*) AS n FROM slices") == [{"n": 1}]


def test_files_from_before_a_column_was_added_still_read(traces):
    traces.add(order_log(3))
    for table, newer in {"calls": ["response_id", "span", "retries"], "links": ["alias", "trace", "cites"]}.items():
        (path,) = traces.lake.head().paths(table)
        pq.write_table(pq.read_table(path).drop(newer), path)
    assert traces.sql("SELECT count(*), sum(retries) FROM slices") == [(3, 0)]
    assert (traces.add(order_log(5)).duplicates, traces.sql("SELECT count(*) FROM slices")) == (3, [(5,)])


def test_workers_store_what_one_process_does(tmp_path, monkeypatch):
    log = [*order_log(2000), *(record(request(f"I am user{n}@shop.com"), "ok") for n in range(50)), *order_log(100)]
    lines = [json.dumps(r) for r in log]
    lines[700:700] = ["{broken", "", json.dumps(order_log(1, start=9000)[0], indent=1), json.dumps({"request": 1})]
    path = tmp_path / "log.jsonl.gz"
    path.write_bytes(gzip.compress("\n".join(lines).encode())[:-9])
    monkeypatch.setattr(parallel_reading, "BLOCK_BYTES", 20_000)
    monkeypatch.setattr("mera.ingest.parallel_reading.CORES", 2)
    monkeypatch.setattr("mera.lake.manifest.Lake.redaction_key", lambda _: b"key")
    stored, taken = [], []
    add_calls = parallel_reading.Writer.add_calls
    monkeypatch.setattr(parallel_reading.Writer, "add_calls", lambda *a: (taken.append(len(a[1])), add_calls(*a)))
    for start in (2**40, 0):
        monkeypatch.setattr(parallel_reading, "START_AFTER_BYTES", start)
        traces = Traces(tmp_path / str(start))
        traces.privacy = PrivacySettings(redact_pii=True)
        result = traces.add_file(path)
        rows = traces.sql("SELECT * EXCLUDE (position, ingested_at) FROM slices ORDER BY id")
        stored.append((result, rows, traces.sql("FROM quarantine ORDER BY 1"), traces.lake.head().manifest.redacted))
    assert sum(taken) > 2000
    assert stored[0] == stored[1]
    assert (stored[0][0].slices, stored[0][0].quarantined) == (2051, 3)


def test_an_ingest_that_is_killed_and_rerun_loses_and_doubles_nothing(tmp_path):
    mera_json("init", tmp_path)
    path = write_log(tmp_path / "log.jsonl", order_log(30_000))
    running = psutil.Popen([sys.executable, "-m", "mera", "-C", tmp_path, "ingest", path])
    while not any(draft.stat().st_size > 2**17 for draft in tmp_path.glob(".mera/lake/calls/.*.tmp")):
        assert running.poll() is None
        time.sleep(0.02)
    children = running.children()
    running.kill()
    _, alive = psutil.wait_procs([running, *children], timeout=10)
    assert [child for child in alive if child.status() != psutil.STATUS_ZOMBIE] == []
    assert mera_json("-C", tmp_path, "sql", "SELECT count(*) AS n FROM slices") == [{"n": 0}]
    with ThreadPoolExecutor(2) as pool:
        results = list(pool.map(lambda _: mera_json("-C", tmp_path, "ingest", path, run=mera_process), range(2)))
    assert sorted((r["slices"], r["duplicates"]) for r in results) == [(0, 30_000), (30_000, 0)]


def test_a_whole_conversations_time_dates_its_calls_and_is_no_part_of_their_ids(traces):
    conversation = {"messages": request("Hi", "Hello", "Bye", "Goodbye").messages}
    traces.add([conversation | {"timestamp": 1_790_000_000}])
    assert traces.sql("SELECT epoch(timestamp) FROM slices") == [(1_790_000_000,)] * 2
    assert traces.add([conversation]).duplicates == 2


def test_batches_share_a_file_and_a_failed_write_stores_nothing(traces, monkeypatch):
    monkeypatch.setattr("mera.lake.writer._BATCH_BYTES", 10_000)
    log = [line | {"feedback": 1} for line in order_log(200)]

    def full_disk(*_):
        raise OSError("No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(pq.ParquetWriter, "write_table", full_disk)
        with pytest.raises(OSError, match="No space"):
            traces.add(log)
    assert traces.add(log).slices == 200
    assert traces.sql("SELECT count(DISTINCT position), (SELECT count(*) FROM feedback) FROM slices") == [(200, 200)]
    assert max(pq.ParquetFile(path).num_row_groups for path in traces.lake.head().paths("calls")) > 1
