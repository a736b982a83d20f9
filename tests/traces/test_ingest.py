import codecs
import gzip
import json
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mera.core.chat import MalformedError, Reply, ToolCall
from mera.core.errors import InputError
from mera.traces import records
from mera.traces.calls import parse_time
from mera.traces.formats import read_calls
from mera.traces.signatures import Prompt
from mera.traces.sql import query
from tests.helpers import TOOLS, Traces, calls, order_log, record, request, tool, write_log

LOG = [*order_log(3), record(request("Grüße, 世界 😀"), "ok")]
LINES = "".join(json.dumps(r, ensure_ascii=False) + "\n" for r in LOG)


def test_ingesting_twice_adds_nothing(traces):
    first, files = traces.add(LOG), traces.lake.head()
    again = traces.add(LOG)
    assert (first.slices, first.tapes, first.duplicates) == (4, 4, 0)
    assert (again.slices, again.tapes, again.duplicates) == (0, 0, 4)
    assert traces.lake.head() == files


def test_the_same_words_on_another_occasion_are_another_call(traces):
    same = [record(request("hi"), "ok", id=id, timestamp=at) for id, at in [("a", 1), ("b", 1), (None, 1), (None, 2)]]
    assert traces.add([*same, record(request("bye"), "ok", id="a")]).slices == 5


@pytest.mark.parametrize(
    "saved",
    [
        gzip.compress(LINES.encode()),
        codecs.BOM_UTF8 + LINES.encode(),
        LINES.encode("utf-16"),
        LINES.encode("utf-16-be"),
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
    ids=range(13),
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
        (b"42", "neither a log record"),
        (b'{"messages": [{"role": "user", "content": "hi"}]}', "no assistant message"),
        (b'{"messages": [{"content": "hi"}]}', "`messages[0]` has no `role`"),
        (json.dumps({"request": LOG[0]["request"]}).encode(), "no `response`"),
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
    assert "damaged from here on" in result.problems[-1]
    (traces.folder / "cut.json").write_text(json.dumps(order_log(3, start=900), indent=1)[:-50])
    result = traces.add_file(traces.folder / "cut.json")
    assert (result.slices, result.quarantined) == (2, 1)


def test_an_oversized_record_costs_only_itself(traces, monkeypatch):
    monkeypatch.setattr(records, "MAX_RECORD_BYTES", 2000)
    result = traces.add([LOG[0], record(request("x" * 9000), "ok"), LOG[1]])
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


@pytest.fixture
def s3(monkeypatch):
    import boto3
    from moto.server import ThreadedMotoServer

    server = ThreadedMotoServer("127.0.0.1", port=0, verbose=False)
    server.start()
    monkeypatch.setenv("AWS_ENDPOINT_URL", "http://{}:{}".format(*server.get_host_and_port()))
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_DEFAULT_REGION"):
        monkeypatch.setenv(name, "us-east-1")
    yield boto3.client("s3")
    server.stop()


@pytest.mark.slow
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


@pytest.mark.parametrize(
    "value", [1790000000, "1790000000", 1790000000000, 1.79e18, "2026-09-21T14:13:20Z", "2026-09-21 16:13:20+02:00"]
)
def test_times_are_read_in_any_common_spelling(value):
    assert parse_time(value).timestamp() == 1790000000


JSON = st.recursive(
    st.none() | st.booleans() | st.integers(-9, 2**40) | st.text(max_size=5),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(["text", "function", "x"]), inner),
    max_leaves=4,
)


@given(st.data())
def test_any_damage_to_a_record_gives_a_usable_call_or_a_reason(data):
    whole = json.loads(json.dumps(record(request("a", "b", "c", tools=TOOLS[:1]), calls("f", x=1), usage={})))
    holder, key = whole, data.draw(st.sampled_from(list(whole)))
    while isinstance(holder[key], dict | list) and holder[key] and data.draw(st.integers(0, 4)):
        holder = holder[key]
        key = data.draw(st.sampled_from(list(holder) if isinstance(holder, dict) else range(len(holder))))
    holder[key] = data.draw(JSON)
    try:
        (call,) = read_calls(whole)
    except MalformedError as error:
        assert str(error)  # noqa: PT017
    else:
        assert call.id
        assert Prompt.of(call.request).id
        assert call.usage_or_estimate().output_tokens > 0


def test_the_same_example_under_an_edited_schema_is_a_new_call(traces):
    messages = [*request("hi").messages, {"role": "assistant", "content": "ok"}]
    assert (
        traces.add([{"messages": messages, "tools": [tool("f", x=kind)]} for kind in ("string", "number")]).slices == 2
    )


def test_deep_json_inside_a_string_stays_a_string(traces):
    deep = Reply(tool_calls=(ToolCall("f", '{"a":' * 500 + "1" + "}" * 500),))
    assert traces.add([record(request("hi"), deep), *LOG]).slices == 5
    assert deep.tool_calls[0].parsed is None
