"""Read files of true answers into the lake, and write answers so that they can be read again."""

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from mera.core.chat import Reply, ToolCall
from mera.core.errors import InputError
from mera.core.values import dumps, parse_container, too_deep, unquoted
from mera.ingest.files import read_entries
from mera.ingest.files.entry import Entry, UnreadableError
from mera.ingest.sources import Source
from mera.lake.labels import Name, NamedCall, call_at, find_calls, with_labels
from mera.lake.manifest import Lake, Snapshot
from mera.privacy.redaction import PrivacySettings, Redactor

_SHOWN = 5
_FORMULA = r"'*\s*[-=+@]"
"""A spreadsheet would run a cell that starts so. An apostrophe before it keeps it text."""
_RESPELLED = re.compile(r"\d+\.0+|\d([.,]\d+)?[Ee]\+\d+")
"""An id of digits, as pandas or a spreadsheet may save it."""


@dataclass
class ImportedLabels:
    labels: int = 0
    """New or changed."""
    unchanged: int = 0
    blank: int = 0
    unmatched: int = 0
    """Those that name no call in the lake."""
    unreadable: int = 0
    problems: list[str] = field(default_factory=list)
    """The first few of the last two kinds."""

    def note(self, problem: str) -> None:
        self.problems += [problem][: _SHOWN - len(self.problems)]


def as_cell(text: str) -> str:
    return f"'{text}" if re.match(_FORMULA, text) else text


def from_cell(text: str) -> str:
    return re.sub(f"^'(?={_FORMULA})", "", text)


def as_answer(reply: Reply) -> str:
    """As a label is written: the text itself, or a tool call's name and arguments as JSON."""
    calls = [{"name": call.name, "arguments": call.parsed or call.arguments or {}} for call in reply.tool_calls]
    return dumps({"tool_calls": calls}) if calls else reply.content


def import_labels(lake: Lake, sources: Sequence[Source], privacy: PrivacySettings) -> ImportedLabels:
    """All of it lands or none. A later label for a call replaces an earlier one."""
    result, redactor = ImportedLabels(), Redactor(lake.redaction_key(), privacy.kinds)
    rows = {name: (order, answer, entry) for order, (name, answer, entry) in enumerate(_rows(sources, result))}
    with lake.writing() as head:
        found: dict[Name, tuple[str, Reply, Reply | None]] = {}
        for name, call in find_calls(head, list(rows)):
            found[name] = call.id, _redacted(_reply_of(rows[name][1], call.answer), call, redactor), call.label
        labels: dict[str, tuple[Reply | None, str]] = {}
        standing: dict[str, Reply | None] = {}
        for name, (_, _, entry) in sorted(rows.items(), key=lambda row: row[1][0]):
            if name in found:
                id, label, standing[found[name][0]] = found[name]
                labels[id] = label, entry.source.name
            else:
                result.unmatched += 1
                cause = ", which looks as if it was saved as a number" if _RESPELLED.fullmatch(name[1]) else ""
                result.note(f"{entry.where}: no single call in the lake has that {name[0]}{cause}")
        new = {id: label for id, label in labels.items() if label[0] != standing[id]}
        result.labels, result.unchanged = len(new), len(labels) - len(new)
        if new:
            _commit(lake, head, new, redactor)
    return result


def add_label(
    lake: Lake, id: str, position: int, answer: str, source: str, privacy: PrivacySettings, wait_seconds: float
) -> Reply:
    """As a table's cell would be imported. It replaces no label, so that withdrawing it undoes it."""
    if not answer.strip():
        raise InputError("The answer is empty, so no label was stored. Type the right answer, or skip the call.")
    redactor = Redactor(lake.redaction_key(), privacy.kinds)
    with lake.writing(wait_seconds) as head:
        if not (found := call_at(head, id, position)):
            raise InputError("That call is no longer in the lake, so no label was stored.")
        if (call := found[1]).label:
            raise InputError("That call has been given a label meanwhile, so yours was not stored.")
        label = _redacted(_reply_of(answer, call.answer), call, redactor)
        _commit(lake, head, {id: (label, source)}, redactor)
    return label


def _commit(lake: Lake, head: Snapshot, labels: dict[str, tuple[Reply | None, str]], redactor: Redactor) -> None:
    kinds = tuple(sorted({*head.manifest.redacted, *redactor.used}))
    lake.commit(with_labels(head, labels).noting(redacted=kinds))


def cause_of(error: Exception) -> str:
    """Without the advice that the reader of tables gives about a log's columns."""
    return re.sub(r"no prompt and answer among the columns (.*); name them .*", r"its columns are \1", str(error))


def _column(name: object) -> str:
    return re.sub(r"[\s-]+", "_", str(name).strip().lower())


def _is_header(cells: Sequence[str]) -> bool:
    names = set(map(_column, cells))
    return "answer" in names and not names.isdisjoint(("call_id", "tape_id"))


def _rows(sources: Sequence[Source], result: ImportedLabels) -> Iterator[tuple[Name, Any, Entry]]:
    for source in sources:
        try:
            for entry in read_entries(source, _is_header, None, None):
                row = (
                    {_column(key): value for key, value in entry.value.items()} if isinstance(entry.value, dict) else {}
                )
                call, tape = ("" if row.get(key) is None else str(row[key]).strip() for key in ("call_id", "tape_id"))
                if entry.problem or "answer" not in row or not (call or tape):
                    result.unreadable += 1
                    result.note(f"{entry.where}: {entry.problem or 'it needs `answer`, and `call_id` or `tape_id`'}")
                elif too_deep(answer := row["answer"], text := json.dumps(answer, default=str)):
                    result.unreadable += 1
                    result.note(f"{entry.where}: the answer is nested too deeply")
                elif answer is None or not str(answer).strip():
                    result.blank += 1
                else:
                    name: Name = ("call_id", call) if call else ("tape_id", tape)
                    yield name, json.loads(text), Entry(source, entry.place)
        except UnreadableError as error:
            step = "A file of labels is JSONL or a table, with `answer`, and `call_id` or `tape_id`."
            raise InputError(
                f"{source.name} can't be read: {cause_of(error)}. No label was imported. {step}"
            ) from error


def _reply_of(answer: Any, recorded: Reply) -> Reply:
    """A bare name with arguments is a tool call only where the teacher made one. Elsewhere it may be the JSON meant."""
    if isinstance(answer, str):
        answer = from_cell(answer.strip())
    if (truth := _as_teachers_boolean(answer, recorded.content.strip())) is not None:
        return Reply(truth)
    value = parse_container(answer) if isinstance(answer, str) else answer
    if isinstance(value, dict) and (value.get("tool_calls") or value.get("role") == "assistant"):
        if not value.get("tool_calls"):
            return Reply.from_message(value)
        calls = _calls(value["tool_calls"])
    else:
        calls = _calls(value) if recorded.tool_calls else ()
    return Reply(tool_calls=calls) if calls else Reply(answer if isinstance(answer, str) else _spelled(answer))


def _as_teachers_boolean(answer: Any, recorded: str) -> str | None:
    """A spreadsheet turns true into TRUE as it is typed, so the case is taken from the teacher's answer."""
    word = str(answer).lower()
    if {word, recorded.lower()} <= {"true", "false"}:
        return word.upper() if recorded.isupper() else word.title() if recorded.istitle() else word
    return None


def _spelled(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def _calls(value: Any) -> tuple[ToolCall, ...]:
    items = (
        one.get("function", one) if isinstance(one, dict) else one
        for one in (value if isinstance(value, list) else [value])
    )
    calls = list(items)
    if not all(isinstance(one, dict) and isinstance(one.get("name"), str) for one in calls):
        return ()
    return tuple(ToolCall(one["name"], unquoted(one.get("arguments", {}))) for one in calls)


def _redacted(label: Reply, call: NamedCall, redactor: Redactor) -> Reply:
    calls = (ToolCall(one.name, redactor.redact_beside(one.arguments, call.text)) for one in label.tool_calls)
    return Reply(redactor.redact_beside(label.content, call.text), tuple(calls))
