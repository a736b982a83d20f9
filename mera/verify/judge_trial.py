"""Measure a judge against labelled examples, and refuse one that is not shown to be good enough."""

import math
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, ValidationError

from mera.core.chat import Reply, Request
from mera.core.errors import InputError, MeraError
from mera.core.values import Json, digest, parse_container
from mera.providers.teacher import TeacherError
from mera.verify.agreement import is_free_text
from mera.verify.files import PinnedFile, read_lines
from mera.verify.judge import PROMPT, Errors, Judge, JudgeModel, Measurement, judgement
from mera.verify.settings import VerifySettings

_ALPHA = 0.05


def _as_body(request: Any) -> Json:
    listed = parse_container(request) if isinstance(request, str) else None  # A table's cell.
    if isinstance(listed, list) and listed and all(isinstance(one, dict) and "role" in one for one in listed):
        request = listed
    messages = [{"role": "user", "content": request}] if isinstance(request, str) else request
    messages = messages.get("messages") if isinstance(messages, dict) else messages
    if not (isinstance(messages, list) and messages and all(isinstance(m, dict) and "role" in m for m in messages)):
        raise ValueError("it must be text, a list of messages, or a request with `messages`")
    return {"messages": messages}


class _Line(BaseModel):
    request: Annotated[Any, AfterValidator(_as_body)]
    reply: str
    key: str
    label: bool | Literal["pass", "fail", ""]
    """Empty until someone has marked it."""


@dataclass(frozen=True)
class _Example:
    request: Request
    reply: Reply
    key: Reply
    is_right: bool


def pin_judge(settings: VerifySettings, root: Path, teacher: JudgeModel | None) -> Judge | None:
    if not settings.judge_examples:
        return None
    file = PinnedFile.pin(settings.judge_examples, root, "verify.judge_examples")
    examples = _read_examples(file.find())
    _require_enough(file.find(), examples, settings)
    if teacher is None or not (where := teacher.whereabouts(root)):
        raise InputError(
            "verify.judge_examples is set, and there is no teacher to be the judge. "
            "Set teacher.base_url and teacher.max_dollars, or teacher.local_model."
        )
    model = teacher.model_for(settings.judge_model)
    if not model:
        raise InputError("The judge needs a model. Set verify.judge_model.")
    if settings.judge_model not in (None, model):
        raise InputError(f"verify.judge_model is {settings.judge_model}, but [teacher] asks only {model}. Unset one.")

    prompt = settings.judge_prompt or PROMPT
    passed = _passes(teacher, model, prompt, examples)
    measured = Measurement(
        examples_sha256=file.sha256,
        false_passes=_errors([passes for passes, e in zip(passed, examples, strict=True) if not e.is_right]),
        missed_passes=_errors([not passes for passes, e in zip(passed, examples, strict=True) if e.is_right]),
    )
    most_false, most_missed = settings.judge_max_false_pass, settings.judge_max_missed_pass
    if measured.false_passes.at_most > most_false or measured.missed_passes.at_most > most_missed:
        raise InputError(
            f"{model} may not judge. {measured} verify.judge_max_false_pass is {most_false:.1%} and "
            f"verify.judge_max_missed_pass is {most_missed:.1%}. Label more examples, or choose a better judge."
        )
    return Judge(model=model, prompt=prompt, measured=measured, where=where)


def _read_examples(path: Path) -> list[_Example]:
    """Repeats are left out, and so are those that would never reach the judge. Neither is evidence."""
    examples: dict[str, _Example] = {}
    for number, line in _read_table(path) if path.suffix.lower() == ".csv" else read_lines(path, _Line):
        example = _Example(Request(line.request), Reply(line.reply), Reply(line.key), line.label in (True, "pass"))
        if (
            line.label == ""
            or line.reply.strip() == line.key.strip()
            or not is_free_text(example.key)
            or example.request.has_media
        ):
            continue
        first = examples.setdefault(digest([line.request, line.reply.strip(), line.key.strip()]), example)
        if first.is_right != example.is_right:
            raise InputError(f"{path} line {number} repeats an example with the other label. Remove one of them.")
    return list(examples.values())


def _read_table(path: Path) -> Iterator[tuple[int, _Line]]:
    from mera.ingest.files import read_entries  # These load the lake, which serving does without.
    from mera.ingest.files.entry import UnreadableError
    from mera.ingest.labels import cause_of, from_cell
    from mera.ingest.sources import Source

    wanted = _Line.model_fields.keys()
    try:
        for entry in read_entries(Source(str(path)), lambda cells: wanted <= {*map(str.strip, cells)}, "table", None):
            if entry.problem:
                raise InputError(f"{entry.where}: {entry.problem}.")
            cells = {name: from_cell(text) for name, text in entry.value.items()}
            yield int(entry.place.split()[-1]), _Line.model_validate(cells | {"label": cells["label"].strip().lower()})
    except ValidationError as error:
        rule = "`label` must be pass, fail or empty, and `request` text or a list of messages"
        raise InputError(f"{entry.where} can't be read: {rule}.") from error
    except (UnreadableError, KeyError) as error:
        raise InputError(f"{path} can't be read: {cause_of(error)}. It needs {', '.join(wanted)}.") from error


def _require_enough(path: Path, examples: list[_Example], settings: VerifySettings) -> None:
    """Before any call is paid for: with fewer, not even a faultless judge could be shown to meet the limits."""
    right = sum(example.is_right for example in examples)
    limits = (settings.judge_max_false_pass, settings.judge_max_missed_pass)
    least_wrong, least_right = (math.ceil(math.log(_ALPHA) / math.log1p(-limit)) for limit in limits)
    if len(examples) - right < least_wrong or right < least_right:
        raise InputError(
            f"{path} has {len(examples) - right} wrong and {right} right answers, and measuring a judge takes at least "
            f"{least_wrong} and {least_right}. Label more. Repeats, replies that equal their key, and keys that are "
            "not free text don't count."
        )


def _passes(teacher: JudgeModel, model: str, prompt: str, examples: list[_Example]) -> list[bool]:
    def passes(example: _Example) -> bool:
        return judgement(teacher, model, prompt, example.request, example.reply, example.key).outcome == "pass"

    try:
        with ThreadPoolExecutor(teacher.max_calls) as pool:
            return list(pool.map(passes, examples))
    except TeacherError as error:
        raise MeraError(f"The judge could not be measured, so it may not grade. {error}") from error


def _errors(erred: list[bool]) -> Errors:
    """With the Clopper-Pearson bound."""
    from scipy.special import betaincinv

    made, of = sum(erred), len(erred)
    return Errors(made=made, of=of, at_most=1 if made == of else float(betaincinv(made + 1, of - made, 1 - _ALPHA)))
