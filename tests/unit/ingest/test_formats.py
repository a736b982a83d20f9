import json
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mera.core.errors import InputError
from mera.ingest.files import plugins
from mera.ingest.files.entry import Entry
from mera.ingest.reading import Reading
from mera.ingest.records import Call, Rejected
from mera.ingest.rows import RowMaker
from mera.ingest.settings import IngestSettings
from mera.ingest.sources import Source, find_sources
from mera.lake.parquet import table_of
from mera.privacy.redaction import Redactor
from tests.helpers import ROOT
from tests.unit.ingest import producers as p

SAMPLES = ROOT.parent / "shared/data/traces"
NO_USAGE, NO_CALL_IDS = ("finetune", "sharegpt", "hermes"), ("sharegpt", "hermes")


def read(folder, made, **settings):
    return list(Reading(IngestSettings(**settings)).read(find_sources([str(p.save(folder, made))])))


def reasons(folder, made):
    return [item.reason if isinstance(item, Rejected) else item.defect for item in read(folder, made)]


@pytest.mark.parametrize("name", p.FORMATS)
def test_the_same_calls_come_out_of_every_format(tmp_path, name):
    items = [item for item in read(tmp_path, p.FORMATS[name]()) if isinstance(item, Call | Rejected)]
    calls = sorted(items, key=lambda call: len(call.request.messages))
    messages = json.loads(json.dumps(p.MESSAGES).replace(p.CALL_ID, "call_0")) if name in NO_CALL_IDS else p.MESSAGES
    assert [(c.request.messages, c.request.body["tools"], c.output, c.defect) for c in calls] == [
        (messages[:turn], p.TOOLS, messages[turn], None) for turn in p.TURNS
    ]
    assert {key for call in calls for key in call.request.body} <= {"model", "messages", "tools"}
    if name not in NO_USAGE:
        tokens = [(sent, 0 if name == "tapeagents" else cached, out) for sent, cached, out in p.TOKENS.values()]
        assert [(c.usage.input_tokens, c.usage.cached_tokens, c.usage.output_tokens) for c in calls] == tokens


def test_a_call_counts_once_however_many_formats_describe_it(traces):
    names = [name for name in p.FORMATS if name.startswith(("log", "batch", "anthropic", "genai", "mlflow", "litellm"))]
    results = [traces.add_file(p.save(traces.folder / name, p.FORMATS[name]())) for name in names]
    assert [(r.slices, r.tapes, r.duplicates) for r in results] == [(2, 1, 0), *[(0, 0, 2)] * (len(names) - 1)]
    # With no response id, a call is still known by the id of its tool call, or by its time.
    assert traces.add_file(p.save(traces.folder / "anonymous", p.langfuse())).duplicates == 2


def test_usage_is_estimated_alike_however_arguments_are_spaced(traces):
    spaced = json.loads(json.dumps(p.MESSAGES).replace('\\":\\"', '\\":        \\"').replace("Help", "HELP"))
    traces.add(
        [
            {"messages": spaced[:3]},
            {"messages": [*p.MESSAGES[:2], p.MESSAGES[2] | {"tool_calls": [p.CALL | {"id": "c"}]}]},
        ]
    )
    assert traces.sql("SELECT count(*), count(DISTINCT output_tokens) FROM slices") == [(2, 1)]


def changed(records, old, new):
    text = json.dumps(records)
    assert old in text
    return json.loads(text.replace(old, new))


def without(style, *keys):
    return lambda turn: {key: value for key, value in style(turn).items() if not key.startswith(keys)}


@pytest.mark.parametrize(
    ("made", "reason"),
    [
        (p.otlp(p.genai_new, droppedAttributesCount=3), "its source lost data"),
        (p.flat_spans(without(p.genai_old, "gen_ai.prompt.0")), "its source lost data"),
        (p.otlp(lambda t: p.genai_new(t) | {"gen_ai.input.messages": '[{"role": "us'}), "its source clipped"),
        (p.otlp(without(p.genai_new, "gen_ai.input")), "the prompt is missing"),
        (p.otlp(without(p.genai_new, "gen_ai.output")), "the answer is missing"),
        (p.otlp(p.genai_facts, status={"code": 2, "message": "overloaded"}), "the call failed: overloaded"),
        (changed(p.flat_spans(p.openinference), p.QUESTION, "__REDACTED__"), "clipped or hid"),
        (changed(p.litellm(), p.QUESTION, "Wh... (litellm_truncated skipped 9 chars) ..."), "clipped or hid"),
        (changed(p.langfuse(), p.QUESTION, "<truncated due to size exceeding limit>"), "clipped or hid"),
        (p.langsmith()[1::2], "the answer is missing"),
        (p.log(response=lambda t: json.dumps(p.chat_response(t))[:-9]), "the answer is clipped"),
        (p.log(response=lambda t: {"status_code": 429, "body": "slow down"}), "the call failed: HTTP 429 slow down"),
        (p.log(lambda t: p.responses_request(4, chained=True), p.chat_response), "missing its history"),
        ([p.chat_response(turn) for turn in p.TURNS], "the prompt is missing"),
    ],
    ids=range(14),
)
def test_a_call_that_is_not_whole_goes_to_quarantine_once(tmp_path, made, reason):
    items = read(tmp_path, made)
    assert [type(item) for item in items] == [Rejected, Rejected]
    assert all(reason in item.reason for item in items)


@pytest.mark.parametrize(
    ("response", "defect"),
    [
        (changed(p.chat_response(4), '"stop"', '"length"'), "cut off at the token limit"),
        (p.anthropic_response(4) | {"stop_reason": "max_tokens"}, "cut off at the token limit"),
        (
            p.responses_response(4) | {"incomplete_details": {"reason": "max_output_tokens"}},
            "cut off at the token limit",
        ),
        (p.sse(p.chunks(4)[:2], ""), "cut off before its end"),
        (p.sse(p.anthropic_events(4)[:3], ""), "cut off before its end"),
        (p.sse([*p.chunks(4)[:2], {"error": {"message": "gone"}}]), "cut off by an error"),
        (p.sse(p.chunks(4)).replace('"It has"', '"It'), "cut off before its end"),
        (p.sse(p.chunks(4)[:3]), None),
        (p.sse(p.chunks(4), ""), None),
    ],
    ids=range(9),
)
def test_an_answer_that_was_cut_off_is_kept_with_its_defect(tmp_path, response, defect):
    assert reasons(tmp_path, [{"request": p.chat_request(4), "response": response}]) == [defect]


def test_failures_and_repeats_count_as_retries(traces):
    first, second = p.log()
    failed = first | {"response": {"error": {"message": "overloaded"}}}
    again = second | {"response": second["response"] | {"id": "again", "created": p.START + 9}}
    told = {"request": {"body": p.chat_request(2) | {"messages": ["Hi"]}, "headers": {"X-Stainless-Retry-Count": "3"}}}
    log = [failed | {"timestamp": p.START - 3600}, failed | {"timestamp": p.START}, first, second, again, first | told]
    assert traces.add(log).quarantined == 2
    assert traces.sql("SELECT retries FROM slices ORDER BY position") == [(1,), (0,), (1,), (3,)]


def test_feedback_finds_its_call_or_its_tape_whichever_comes_first(traces):
    scores = [
        {"traceId": "t", "name": "helpful", "value": 0.5},
        {"traceId": "t", "observationId": "o4", "name": "tone", "value": 1},
    ]
    assert traces.add(scores).feedback == 2
    traces.add([*p.langfuse(), *scores, {"prompt": "Hi", "answer": "Hello", "rating": "4"}])
    query = """SELECT name, score, s.output->>'content', f.tape_id IN (SELECT tape_id FROM slices)
               FROM feedback f LEFT JOIN slices s ON s.id = slice_id ORDER BY name"""
    assert traces.sql(query) == [
        ("feedback", 4, "Hello", True),
        ("helpful", 0.5, None, True),
        ("tone", 1, p.CLOSING, True),
    ]


@pytest.mark.parametrize(
    "part",
    [
        {"type": "image_url", "image_url": {"url": "data:image/png;base64," + "QUJD" * 999}},
        {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "QUJD" * 999}},
        {"type": "input_audio", "input_audio": {"format": "wav", "data": "QUJD" * 999}},
        {"inlineData": {"mimeType": "audio/wav", "data": "QUJD" * 999}},
    ],
    ids=range(4),
)
def test_media_is_kept_as_a_reference(tmp_path, part):
    asked = {"messages": [{"role": "user", "content": [{"type": "text", "text": "What is this?"}, part]}]}
    (call,) = read(tmp_path, [{"request": asked, "response": p.chat_response(4)}])
    assert call.request.has_media
    assert "sha256" in (text := json.dumps(call.request.body))
    assert "QUJD" not in text


def test_pretty_printed_json_after_a_comment_is_not_taken_for_a_table(tmp_path):
    log = [{"request": {"messages": [{"role": "user", "content": "Hi"}]}, "response": "Hello"}]
    (path := tmp_path / "export.json").write_text(f"// Exported in May\n{json.dumps(log, indent=2)}")
    comment, call = Reading(IngestSettings()).read(find_sources([str(path)]))
    assert (comment.text.strip(), call.output["content"]) == ("// Exported in May", "Hello")


def test_a_tools_own_model_call_is_not_taken_for_the_call_above_it(tmp_path):
    outer, wrapper, inner, tool, _ = p.flat_spans(p.genai_new)
    tool |= {"parent_id": outer["context"]["span_id"], "attributes": {"gen_ai.operation.name": "execute_tool"}}
    assert reasons(tmp_path, [outer, wrapper, inner, tool]) == [None, None]


def test_batches_that_reuse_ids_are_paired_by_name_and_never_by_guess(tmp_path):
    def half(turn):
        return [{"custom_id": "1", "body": p.chat_request(turn)}], [
            {"custom_id": "1", "response": p.chat_response(turn)}
        ]

    (in2, out2), (in4, out4) = half(2), half(4)
    named = {"a_input.jsonl": in2, "a_output.jsonl": out2, "b_input.jsonl": in4, "b_output.jsonl": out4}
    assert [(len(c.request.messages), c.output) for c in read(tmp_path / "1", named)] == [
        (t, p.MESSAGES[t]) for t in p.TURNS
    ]
    (doubt, *_) = read(tmp_path / "2", {"a.jsonl": in2, "b.jsonl": in4, "c.jsonl": out4})
    assert "2 files could hold its request" in doubt.reason
    with pytest.raises(InputError, match="holds only requests"):
        read(tmp_path / "3", in2)


def test_hermes_tools_come_from_the_system_prompt_and_python_spelling_is_read(tmp_path):
    system = f"Signatures are in <tools></tools> tags:\n<tools>\n{p.TOOLS[0]}\n</tools>"
    answers = [
        "<think>Hm.</think>On it.<tool_call>{'name': 'find', 'arguments': {}}</tool_call>",
        '<tool_call>{"name": "fi',
    ]
    made = [
        {"conversations": [{"from": "system", "value": system}, {"from": "gpt", "value": text}]} for text in answers
    ]
    good, cut = read(tmp_path, made)
    assert (good.request.body["tools"], good.output["content"], good.output["reasoning_content"]) == (
        p.TOOLS,
        "On it.",
        "Hm.",
    )
    assert (good.defect, cut.defect) == (None, "holds a tool call that can't be read")


def test_a_users_reader_is_found_through_its_entry_point(traces, monkeypatch):
    (info := traces.folder / "arrows-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: arrows\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[mera.readers]\narrows = arrows_reader:read\n")
    example = (ROOT / "docs/reference/formats.md").read_text().partition("```python\n")[2].partition("```")[0]
    (traces.folder / "arrows_reader.py").write_text(example)
    monkeypatch.syspath_prepend(traces.folder)
    monkeypatch.setattr(plugins, "installed", plugins.installed.__wrapped__)
    (path := traces.folder / "may.arrows").write_text("2+2 => 4\n3+3 => 6\n")
    assert (traces.add_file(path).slices, traces.add(p.log()).slices) == (2, 2)
    path.write_text("1+1 => 2\nno arrow\n")
    with pytest.raises(InputError, match=r"The reader 'arrows' failed on .*ValueError"):
        traces.add_file(path, format="arrows")
    assert traces.sql("SELECT count(*) FROM slices") == [(4,)]


@pytest.mark.skipif(not SAMPLES.exists(), reason="the public samples are not in ../shared/data/traces")
def test_every_public_sample_has_its_manifests_count():
    for sample in json.loads((SAMPLES / "MANIFEST.json").read_text()):
        name = str(SAMPLES / sample["file"])
        paths = {name, name.replace(".response.", ".request."), name.replace("groq-output", "groq-input")}
        items = Reading(IngestSettings()).read(find_sources(sorted(paths)))
        if not sample["llm_calls"] or "tau1" in name:
            with pytest.raises(InputError, match=r"only requests|lost its tool calls"):
                list(items)
            continue
        found = [item for item in items if isinstance(item, Call | Rejected)]
        assert len(found) == sample["llm_calls"], name
        if all(isinstance(item, Call) for item in found):
            assert sum(len(call.output.get("tool_calls", ())) for call in found) == sample["tool_calls"], name


KEYS = st.sampled_from(["text", "function", "type", "role", "content", "name", "id", "parts", "x"])
JSON = st.recursive(
    st.none() | st.booleans() | st.integers(-9, 2**40) | st.text(max_size=5) | st.sampled_from(["{}", "[1]", "tool"]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(KEYS, inner, max_size=3),
    max_leaves=4,
)
RECORDS = {name: made for name, make in p.FORMATS.items() if isinstance(made := make(), list)}
RECORDS |= {
    name: [r for file in p.FORMATS[name]().values() for r in file] for name in ("batch", "otlp logs", "separate chunks")
}


def damaged(value, data):
    """With one value replaced, at any depth, even inside JSON that is held as text."""
    if isinstance(value, str) and value.startswith(('{"', '[{"')):
        return json.dumps(damaged(json.loads(value), data))
    if not (isinstance(value, dict | list) and value and data.draw(st.integers(0, 9)) < 9):
        return data.draw(JSON)
    key = data.draw(st.sampled_from(list(value) if isinstance(value, dict) else range(len(value))))
    value[key] = damaged(value[key], data)
    return value


@settings(max_examples=300)
@given(st.sampled_from(sorted(RECORDS)), st.data())
def test_any_damage_to_a_record_gives_calls_that_can_be_stored_or_a_reason(name, data):
    records = damaged(json.loads(json.dumps(RECORDS[name])), data)
    reading, rows = Reading(IngestSettings()), RowMaker(Redactor(b"", frozenset(["secret"])))
    entries = [
        Entry(Source(str(Path("none/calls"))), "line 1", r) for r in (records if isinstance(records, list) else [])
    ]
    for item in reading.finished(item for entry in entries for item in reading.entry(entry) or ()):
        if isinstance(item, Call):
            assert table_of([rows.linked(item)[1]], "calls")["output_tokens"][0].as_py() > 0
        elif isinstance(item, Rejected):
            assert not rows.rejected(item)["reason"].startswith("an unexpected layout")


def only(tmp_path, made):
    (call,) = read(tmp_path, made)
    return [message["content"] for message in (*call.request.messages, call.output)]


def answered(*blocks):
    return p.anthropic_response(4) | {"content": [{"type": "text", "text": text} for text in blocks]}


@pytest.mark.parametrize(
    ("made", "texts"),
    [
        (
            [{"system": "Be brief", "messages": ["Hi"], "response": answered("It is ", "green", ".")}],
            ["Be brief", "Hi", "It is green."],
        ),
        (
            [{"user": "u17", "user_message": "Hi", "reply": '{"type": "bot"}', "error": "false"}],
            ["Hi", '{"type": "bot"}'],
        ),
        ([{"prompt": "List", "answer": "[]"}], ["List", "[]"]),
        (
            [{"system": "S", "instruction": "Sum", "input": "1 2", "history": [["a", "b"]], "output": 3}],
            ["S", "a", "b", "Sum\n\n1 2", "3"],
        ),
        (
            [
                {
                    "messages": [{"role": "tool", "content": [{"text": "good", "stars": 5}]}, p.MESSAGES[4]],
                    "max_tokens": 9,
                }
            ],
            ['[{"text":"good","stars":5}]', p.CLOSING],
        ),
        ([{"prompt": "Infinity", "answer": "inf"}], ["Infinity", "inf"]),
        ([{"request": {"input": "inf"}, "response": answered("Yes")}], ["inf", "Yes"]),
    ],
    ids=range(7),
)
def test_no_part_of_a_prompt_or_an_answer_is_lost_or_added(tmp_path, made, texts):
    assert only(tmp_path, made) == texts


@pytest.mark.parametrize(
    ("made", "reason"),
    [
        ([{"request": p.chat_request(2), "response": "Rate limited", "status": "error"}], "the call failed"),
        ([{"request": p.chat_request(2), "response": "<html>502</html>"}], "the answer is missing"),
        ([{"request": {"messages": [{"role": "user"}]}, "response": "Hi"}], "missing the user's text"),
        ([{"request": p.responses_request(2) | {"conversation": "c"}, "response": "Hi"}], "only the provider holds"),
        ([{"request": {"prompt": "Sum up", "document": "..."}, "response": "Hi"}], "a function's arguments"),
        ([{"prompt": "a", "answer": "b", "time": "2026-03-14 10:00 IST"}], "can't be read"),
        (
            [{"conversations": [{"from": "human", "value": "a"}, {"from": "gpt", "value": "b", "weight": 0}]}],
            "weight 0",
        ),
        (
            [
                *({"custom_id": "1", "body": p.chat_request(t)} for t in p.TURNS),
                {"custom_id": "1", "response": p.chat_response(2)},
            ],
            "several requests have its id",
        ),
    ],
    ids=range(8),
)
def test_what_could_teach_a_wrong_answer_is_set_aside(tmp_path, made, reason):
    (found,) = reasons(tmp_path, made)
    assert reason in found


def test_another_call_inside_a_calls_span_is_a_call_of_its_own(tmp_path):
    outer, _, inner, *_ = p.flat_spans(p.genai_new)
    assert reasons(tmp_path, [outer, inner | {"parent_id": outer["context"]["span_id"]}]) == [None, None]
