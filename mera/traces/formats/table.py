"""Rows of prompts and answers, from CSV, Parquet or flat JSON records."""

import re
from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import Any

from mera.core.errors import InputError
from mera.core.values import Json
from mera.traces.calls import Item, Origin, call_of
from mera.traces.dialects.answers import Answer, answer_of
from mera.traces.dialects.usage import counted
from mera.traces.files.entry import Entry
from mera.traces.formats.reader import Reader
from mera.traces.formats.scores import feedback_in
from mera.traces.loose import as_count, as_list, as_name, as_object, as_text, decoded, objects

COLUMNS = {
    "prompt": ("prompt", "messages", "request", "question", "input", "query", "user_message", "instruction", "user"),
    "answer": ("answer", "response", "completion", "output", "reply", "assistant"),
    "context": ("context",),
    "system": ("system", "system_prompt", "instructions"),
    "tools": ("tools",),
    "model": ("model",),
    "timestamp": ("timestamp", "created_at", "datetime", "date"),
    "time": ("time",),
    "tape": ("tape_id", "conversation_id", "session_id", "thread_id"),
    "id": ("response_id", "id"),
    "input_tokens": ("input_tokens", "prompt_tokens"),
    "cached_tokens": ("cached_tokens",),
    "output_tokens": ("output_tokens", "completion_tokens"),
    "finish_reason": ("finish_reason",),
    "error": ("error",),
    "feedback": ("feedback", "rating", "score"),
}
"""Each field, and the names that are taken for it when no mapping is given."""
_TEXTS, _SPEAKERS = ("prompt", "answer", "context"), ("user", "assistant")
_EXCEL_1970 = 25569


class TableReader(Reader):
    def __init__(self, mapping: Sequence[str] = ()) -> None:
        self._given: dict[str, str] = {}
        for pair in mapping:
            field, _, name = (text.strip() for text in pair.partition("="))
            field = next((known for known, names in COLUMNS.items() if field.lower() in (known, *names)), "")
            if not (field and name):
                raise InputError(f"The column mapping {pair!r} must be FIELD=NAME. The fields: {', '.join(COLUMNS)}.")
            self._given[field] = _plain(name)
        self._columns = lru_cache(64)(self._match)

    def is_header(self, names: Sequence[str]) -> bool:
        return self._columns(tuple(names)).keys() >= {"prompt", "answer", *self._given}

    def recognises(self, record: Json) -> bool:
        return self.is_header(tuple(record))

    def _match(self, names: tuple[str, ...]) -> dict[str, str]:
        spelled = {_plain(name): name for name in reversed(names)}
        columns = {field: spelled[name] for field, name in self._given.items() if name in spelled}
        for field, usual in COLUMNS.items():
            free = (spelled[name] for name in usual if name in spelled and spelled[name] not in columns.values())
            if field not in self._given and (name := next(free, None)):
                columns[field] = name
        # Alpaca's layout: the input is what the instruction is applied to.
        if "instruction" in spelled and _plain(columns.get("prompt", "")) == "input" and "prompt" not in self._given:
            columns |= {"prompt": spelled["instruction"], "context": spelled["input"]}
        return columns

    def read(self, entry: Entry) -> Iterable[Item]:
        row = {field: entry.value[name] for field, name in self._columns(tuple(entry.value)).items()}
        row |= {field: _fact(cell) for field, cell in row.items() if field not in _TEXTS}
        origin = Origin(entry.where, entry.source.clock.read(_time(row)), as_name(row.get("tape")))
        prompt, written = row["prompt"], row["answer"]
        if not _is_structured(prompt):
            text = "\n\n".join(filter(str.strip, map(as_text, (prompt, row.get("context")))))
            earlier = [
                turn
                for pair in as_list(entry.value.get("history"))
                for turn in zip(_SPEAKERS, as_list(pair), strict=False)
            ]
            prompt = [{"role": role, "content": said} for role, said in (*earlier, ("user", text))] if text else None
        if str(row.get("error")).lower() in ("0", "false"):
            del row["error"]
        answer = answer_of(written) if as_text(written).strip() else Answer()
        answer.id, answer.model = answer.id or as_name(row.get("id")), answer.model or as_name(row.get("model"))
        answer.finish, answer.error = answer.finish or row.get("finish_reason"), answer.error or row.get("error")
        tokens = (_number(row.get(field)) for field in ("input_tokens", "output_tokens", "cached_tokens"))
        answer.usage = answer.usage or counted(*tokens)
        settings = {field: row[field] for field in ("system", "tools", "model") if row.get(field)}
        return (call_of(origin, prompt, answer, settings), *feedback_in(row, origin))


def _plain(name: str) -> str:
    return re.sub(r"[\s_-]+", "_", name.strip().casefold())


def _is_structured(prompt: Any) -> bool:
    """Messages or a whole request. Any other JSON in a cell is what the user sent."""
    if isinstance(value := decoded(prompt), dict):
        return "messages" in value or as_object(value).keys() >= {"model", "input"}
    return any("role" in message for message in objects(value)[:1])


def _number(cell: Any) -> int:
    """A count of tokens is whole, so a mark between groups of three digits can only be a separator."""
    if isinstance(cell, str) and re.fullmatch(r"\d[.,]\d+[eE]\+?0?\d", cell):
        return round(float(cell.replace(",", ".")))
    if isinstance(cell, str):
        cell = re.sub(r"[.,]0{1,2}$|[.,'\u2019\s](?=\d{3}(\D|$))", "", cell.strip())
    return as_count(cell)


def _fact(cell: Any) -> Any:
    """Databases and spreadsheets have many ways to write nothing."""
    if isinstance(cell, str) and (cell := cell.strip()).lower() in ("null", "none", "nan", "n/a", "\\n", "-"):
        return None
    return cell


def _time(row: Json) -> Any:
    cell = row.get("timestamp") or row.get("time")
    if row.get("timestamp") and re.match(r"\d\d?:\d\d", str(row.get("time"))) and ":" not in str(cell):
        return f"{cell} {row['time']}"
    # Spreadsheets count days from 1900.
    if re.fullmatch(r"[3-6]\d{4}([.,]\d+)?", text := as_name(cell) or ""):
        return round((float(text.replace(",", ".")) - _EXCEL_1970) * 86400)
    return cell
