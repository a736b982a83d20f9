"""Build the SkillBook from the train split, with no model."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from itertools import zip_longest

from mera.core.chat import Reply, text_of
from mera.core.slices import Slice
from mera.core.values import Json, parse_container
from mera.core.verdict import Verdict
from mera.models.answers import write_answer
from mera.models.render import render
from mera.skills.book import Skill, SkillBook, SkillSettings
from mera.traces.dataset import Dataset
from mera.verify.agreement import is_free_text, shape_of
from mera.verify.grounding import learn_grounded

_MIN_PITFALL_TAPES = 2
_PITFALL_CHARS = 80


def build_skillbook(
    train: Sequence[tuple[Slice, Verdict]],
    data: Dataset,
    settings: SkillSettings,
    count_tokens: Callable[[str], int],
) -> SkillBook:
    """`train` pairs each slice with the verdict on its recorded answer."""
    groups: dict[str, list[tuple[Slice, Verdict]]] = defaultdict(list)
    for slice, verdict in train:
        groups[slice.signature].append((slice, verdict))
    skills = {}
    for id, group in sorted(groups.items()):
        verified = [slice for slice, verdict in group if verdict.outcome == "pass"]
        if len(verified) < settings.min_examples:
            continue
        skill = Skill(
            signature=data.signatures[id],
            grounded=learn_grounded((slice.request, slice.output) for slice in verified),
            free_text=any(is_free_text(slice.output) for slice in verified),
        )
        pitfalls = _pitfalls(group)[: settings.max_pitfalls]
        exemplars = _exemplars(verified, [slice for slice, _ in group])[: settings.max_exemplars]
        # The name tells the adapter's signatures apart, now that their fixed instructions are left out.
        name = f"Task {id[:4]}."
        for change in _additions(name, _format(verified, group), exemplars, pitfalls):
            if count_tokens((grown := change(skill)).text) <= settings.max_tokens:
                skill = grown
        skills[id] = skill
    return SkillBook(skills=skills, redacted=data.redacted)


def _additions(
    name: str, form: str, exemplars: Sequence[str], pitfalls: Sequence[str]
) -> Iterator[Callable[[Skill], Skill]]:
    """The pieces of a skill's text, most useful first."""
    yield lambda skill: skill.model_copy(update={"instructions": name})
    yield lambda skill: skill.model_copy(update={"instructions": f"{name} {form}"})
    for pair in zip_longest(pitfalls, exemplars):
        for field, text in zip(("pitfalls", "exemplars"), pair, strict=True):
            if text:
                yield _appending(field, text)


def _appending(field: str, text: str) -> Callable[[Skill], Skill]:
    return lambda skill: skill.model_copy(update={field: (*getattr(skill, field), text)})


def _format(verified: Sequence[Slice], group: Sequence[tuple[Slice, Verdict]]) -> str:
    forms = {
        "tool": "a tool's name, then one `key: value` line per argument",
        "json": "JSON",
        "label": "a short label",
        "text": "text",
    }
    shapes = {shape_of(slice.output) for slice in verified}
    mark = "`>` and " if verified[0].request.tools else ""
    wanted = [form if shape == "tool" else mark + form for shape, form in forms.items() if shape in shapes]
    passes = any(verdict.outcome == "unjudged" for _, verdict in group)
    return f"Reply with {', or '.join(wanted)}." + (" Otherwise say nothing." if passes else "")


def _exemplars(verified: Sequence[Slice], everything: Sequence[Slice]) -> list[str]:
    """A short answer of each kind, commonest kind first. An answer that a tool then refused is no example."""
    refused = {(slice.tape_id, reply) for slice in everything for reply, _ in _tool_errors(slice)}
    kinds: dict[object, list[str]] = defaultdict(list)
    for slice in verified:
        chat = render(slice.request, "", ())
        # Only a conversation's first call makes sense without the turns before it.
        if len(chat) == 2 and (slice.tape_id, slice.output) not in refused:
            shape = shape_of(slice.output)
            kind = slice.output.content if shape == "label" else (shape, *(c.name for c in slice.output.tool_calls))
            kinds[kind].append(f"{chat[1].text} =>\n{write_answer(slice.request, slice.output)}")
    # The very shortest are often freaks, so take one a tenth of the way up.
    ranked = sorted(kinds.values(), key=len, reverse=True)
    return [sorted(texts, key=lambda text: (len(text), text))[len(texts) // 10] for texts in ranked]


def _pitfalls(group: Sequence[tuple[Slice, Verdict]]) -> list[str]:
    """Failures that recur: recorded answers that failed a verifier, and calls that a tool refused."""
    failures = set()
    for slice, verdict in group:
        if verdict.outcome == "fail" and not slice.defect:
            failures.add((verdict.reason, slice.tape_id))
        for reply, error in _tool_errors(slice):
            general = re.sub(r"\S*[\d@]\S*", "…", " ".join(error.split()))
            failures.add((f"{reply.tool_calls[0].name} failed with {general}", slice.tape_id))
    counts = Counter(reason[:_PITFALL_CHARS] for reason, _ in sorted(failures))
    return [reason for reason, tapes in counts.most_common() if tapes >= _MIN_PITFALL_TAPES]


def _tool_errors(slice: Slice) -> Iterator[tuple[Reply, str]]:
    """Each single call in the request's history that was answered with an error."""
    reply = Reply()
    for message in slice.request.messages:
        if message["role"] == "assistant":
            reply = Reply.from_message(message)
        elif message["role"] == "tool" and len(reply.tool_calls) == 1 and (error := _error_in(message)):
            yield reply, error


def _error_in(message: Json) -> str | None:
    text = text_of(message)
    if isinstance(result := parse_container(text), dict):
        return str(result["error"]) if result.get("error") else None
    return text if text.lower().startswith("error") else None
