"""Labels from their file to the grade and the training target."""

import json
from dataclasses import replace

import pytest

from mera.core.chat import Reply
from mera.core.errors import InputError
from mera.gate.decide import drop_of
from mera.gate.replay import Grading
from mera.ingest.labels import as_answer, as_cell, import_labels
from mera.ingest.sources import find_sources
from mera.lake.forget import Selection, forget
from mera.lake.labels import labels_in, withdraw
from mera.report.schema import score
from mera.runtime.attempts import Attempt, CascadeResult
from mera.verify.verifiers import Verifiers
from tests.helpers import calls, mera, order_log, record, request, write_log
from tests.unit.gate.priced import PRICING
from tests.unit.privacy.test_redaction import everything_stored

pytestmark = pytest.mark.slow


def imported(traces, rows, name="labels.jsonl"):
    path = traces.folder / name
    path.write_bytes(rows) if isinstance(rows, bytes) else write_log(path, rows)
    return import_labels(traces.lake, find_sources([str(path)], any_suffix=True), traces.privacy)


def standing(traces):
    return [as_answer(label.answer) for label in labels_in(traces.lake.head())]


def labelled(traces, answer_of, label, verifiers=Verifiers()):  # noqa: B008
    """The first of 40 calls gets the label."""
    system = "Say red, green or violet."
    traces.add([record(request(f"Q{n}", system=system), answer_of(n), session_id=f"s{n}") for n in range(40)])
    imported(traces, [{"tape_id": "s0", "answer": label}])
    data = verifiers.with_usable_labels(traces.dataset())
    (slice,) = (s for some in data.splits.values() for s in some if s.request.messages[-1]["content"] == "Q0")
    return slice, data


def colour(n):
    return ["red", "green"][n % 2]


def reasoned(n):
    return (
        "```json\n" + json.dumps({"why": f"It is so, for reason {n}.", "sure": n / 50, "colour": colour(n)}) + "\n```"
    )


def test_a_tapes_label_is_for_its_last_call_and_any_of_its_names_will_do(traces):
    turns = [
        record(request("Hi"), "a", "r1", session_id="7"),
        record(request("Hi", "a", "More"), "b", "r2", session_id="7"),
    ]
    traces.add(turns[::-1])
    ((last, tape),) = traces.sql("SELECT id, tape_id FROM slices WHERE response_id = 'r2'")
    for n, name in enumerate([{"tape_id": 7}, {"tape_id": tape}, {"call_id": last}, {"call_id": "r2"}]):
        assert imported(traces, [name | {"answer": f"c{n}"}]).labels == 1
        assert traces.sql("SELECT slice_id, answer ->> 'content' FROM labels") == [(last, f"c{n}")]
    assert imported(traces, [{"call_id": last, "answer": "c3"}]).unchanged == 1


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_a_table_as_a_spreadsheet_saves_it_reads_like_jsonl(traces, encoding):
    traces.add([record(request(f"Q{n}"), "a", session_id=f"s{n}") for n in range(4)])
    table = f"Tape ID;note;Answer\r\ns0;;café\r\ns1;x;{as_cell('=1+1')}\r\ns2;later;\r\nnobody;;b\r\n;;b\r\n"
    found = imported(traces, table.encode(encoding), "labels.csv")
    assert (standing(traces), found.blank, found.unmatched, found.unreadable) == (["café", "=1+1"], 1, 1, 1)
    assert "labels.csv line 5: no single call" in found.problems[-1]


@pytest.mark.parametrize(
    "answer",
    [
        {"name": "find_order", "arguments": {"order_id": "B"}},
        '[{"name": "find_order", "arguments": "{\\"order_id\\": \\"B\\"}"}]',
        calls("find_order", order_id="B").to_message(),
        as_answer(calls("find_order", order_id="B")),
    ],
)
def test_a_tool_call_may_be_written_in_any_usual_way(traces, answer):
    traces.add([order_log(1)[0] | {"session_id": "s"}])
    imported(traces, [{"tape_id": "s", "answer": answer}])
    assert standing(traces) == [as_answer(calls("find_order", order_id="B"))]


@pytest.mark.parametrize(
    ("teachers", "typed", "kept"),
    [("true", "FALSE", "false"), ("True", False, "False"), ("FALSE", "true", "TRUE"), ("yes", "TRUE", "TRUE")],
)
def test_true_and_false_take_the_teachers_case(traces, teachers, typed, kept):
    traces.add([record(request("Q"), teachers, session_id="s")])
    imported(traces, [{"tape_id": "s", "answer": typed}])
    assert standing(traces) == [kept]


def test_a_table_that_names_no_call_is_told_why(traces):
    traces.add([record(request("Q"), "a", session_id="1001")])
    assert "saved as a number" in imported(traces, b"tape_id,answer\n1001.0,b\n", "labels.csv").problems[0]
    with pytest.raises(InputError, match=r"read: its columns are 'id', 'label'\. No label"):
        imported(traces, b"id,label\n1001,b\n", "labels.csv")


def test_the_commands_show_the_labels_that_do_not_count_and_what_to_do_next(tmp_path):
    def run(*arguments):
        return mera(*arguments, cwd=tmp_path)

    (tmp_path / "mera.toml").write_text("")
    log = [record(request(f"Q{n}"), colour(n), session_id=f"s{n}") for n in range(40)]
    run("ingest", write_log(tmp_path / "log.jsonl", log))
    assert run("labels", "list").stdout.endswith("Next: mera labels import FILE\n")
    (tmp_path / "mine.csv").write_text("tape_id,answer\ns0,Green\n")
    assert "Green   red" in run("labels", "import", "mine.csv").stdout
    assert run("labels", "list").stdout.endswith("Next: mera cycle --quick\n")
    assert "End the name in .csv or .jsonl" in run("labels", "export", "all.xlsx").stderr
    assert "Withdrew 1 label." in run("labels", "withdraw", "--source", "./mine.csv").stdout


def test_withdrawal_spares_a_pinned_snapshot_and_forgetting_does_not(traces):
    traces.add([record(request(f"Q{n}"), "a", session_id=f"s{n}") for n in range(3)])
    imported(traces, [{"tape_id": "s0", "answer": "Zebedee"}, {"tape_id": "s1", "answer": "b"}])
    imported(traces, [{"tape_id": "s2", "answer": "c"}], "late.jsonl")
    traces.lake.pin(pinned := traces.lake.head())
    with pytest.raises(InputError, match="'s9' has no label, so none was withdrawn"):
        withdraw(traces.lake, ["s1", "s9"], [])
    assert (withdraw(traces.lake, ["s0"], ["late.jsonl"]), standing(traces), len(labels_in(pinned))) == (2, ["b"], 3)
    forget(traces.lake, Selection(("s0",)))
    assert "Zebedee" not in everything_stored(traces.lake.root)


def test_a_label_gets_the_stand_ins_of_its_call_and_no_stand_in_for_a_stand_in(traces):
    card, password = "4111 1111 1111 1111", "hunter2!x9"
    asked = request(f"My card is {card} and my password is {password}")
    traces.add([record(asked, json.dumps({"card": card, "word": password}), session_id="s")])
    ((stored,),) = traces.sql("SELECT output ->> 'content' FROM slices")
    for answer in (json.dumps({"card": card, "word": password}), stored):
        imported(traces, [{"tape_id": "s", "answer": answer}])
        assert standing(traces) == [stored]
    assert not {card, password} & {text for text in (card, password) if text in everything_stored(traces.lake.root)}


@pytest.mark.parametrize(
    ("answer_of", "label", "counts"),
    [
        (colour, "green", True),
        (colour, "violet", True),
        (colour, "Green", False),
        (colour, {"colour": "green"}, False),
        (colour, "?", False),
        (colour, "Q0", False),
        (colour, "viol", False),
        (lambda n: str(n % 3), "7", True),
        (lambda n: str(n % 3), "2.0", False),
        (lambda n: str(n % 3), "n/a", False),
        (reasoned, {"why": "The teacher is right here.", "sure": 0, "colour": "red"}, False),
        (reasoned, "green", False),
        (reasoned, {"colour": "green"}, False),
        (lambda n: json.dumps({"sum": str(n)}), {"sum": 99}, False),
        (lambda n: json.dumps({"sum": str(n)}), {"sum": "99"}, True),
        (lambda n: f"The answer is {n}, I think.", "99", False),
    ],
)
def test_a_label_that_no_answer_could_match_does_not_count(traces, answer_of, label, counts):
    slice, data = labelled(traces, answer_of, label)
    assert (slice.label is not None, sum(data.unusable_labels.values())) == (counts, not counts)


def test_a_label_corrects_the_target_and_keeps_the_ignored_fields_that_are_not_prose(traces):
    def target(label, *ignored):
        verifiers = Verifiers(ignore_fields=ignored)
        ((slice, verdict),) = verifiers.verify_recorded([replace(first, label=Reply(json.dumps(label)))])
        return slice.output.content if verdict.outcome == "pass" else None

    first, _ = labelled(traces, reasoned, "red")
    assert target({"colour": "red"}, "why", "sure") == reasoned(0)
    assert target({"colour": "green"}, "why", "sure") is None
    assert (
        target({"colour": "green", "why": "x"}, "why", "sure")
        == '```json\n{"colour": "green", "why": "x", "sure": 0.0}\n```'
    )


@pytest.mark.parametrize(
    ("state", "label", "drop"),
    [
        ("red", None, 0),
        ("green", None, 1),
        ("green", "red", 1),
        ("green", "green", -1),
        ("green", "violet", 0),
        ("red", "green", 0),
    ],
)
def test_both_are_graded_against_a_label_and_without_one_the_state_loses(traces, state, label, drop):
    async def answer(asked):
        return CascadeResult((Attempt("experiences", "", Reply(state), 0.0, passed=True, is_final=True),))

    slice = replace(labelled(traces, colour, "red")[0], label=label and Reply(label))
    (outcome,) = outcomes = Grading(Verifiers().grade()).replay(answer, [slice], "")
    assert (drop_of(outcomes).observed, outcome.disagrees) == (drop, state != "red")
    assert score(outcomes, PRICING).accuracy == (label and float(state == label))
