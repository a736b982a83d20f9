"""What the traffic lets the gate prove, known before any training, and how much more a margin would take."""

import math
from collections import Counter, defaultdict
from collections.abc import Collection
from itertools import chain, pairwise

from mera.core.chat import Reply, text_of
from mera.core.errors import InputError
from mera.core.values import counted
from mera.gate.alpha_spending import Look
from mera.gate.bounds import Drop
from mera.gate.decide import Decision, GateSettings, points_text, slices_short
from mera.lake.dataset import Dataset
from mera.lake.splits import HELD_OUT
from mera.runtime.scope import MIN_JUDGED_TAPES
from mera.skills.book import SkillBook

_MOST_PIECES = 0.05


def shortfall(data: Dataset, look: Look, settings: GateSettings) -> str:
    """Why even a student that made no error could not be admitted. Empty if it could."""
    perfect = Drop.of((slice.tape_id, 0, slice.weight) for slice in look.slices)
    more = slices_short(perfect, look.level, settings)
    if more is None:
        raise InputError(f"No amount of traffic can prove a {settings.margin_text}. Raise gate.max_quality_drop.")
    if more <= 0:
        return ""
    earlier = look.level.number - 1
    causes = {
        f" They were looked at {counted(earlier, 'time')} before, and each look raises the bar.": earlier,
        " The margin was changed since, which raises it further.": not look.level.is_blind,
        f" {data.seen_in_train:,} held-out calls repeat a training request and don't count.": data.seen_in_train,
        f" {data.superseded:,} held-out calls have a prompt that was since edited.": data.superseded,
    }
    least = points_text(perfect.upper(look.level.deciding_alpha(settings.budget)))
    return (
        f"The gate split has {counted(len(look.slices), 'call')} in {counted(_tapes(look), 'conversation')}, which can "
        f"prove {least} points at best.{''.join(filter(causes.get, causes))} {_how_to_get(more, data, look, settings)}"
    )


def with_advice(decision: Decision, data: Dataset, look: Look, settings: GateSettings) -> Decision:
    if not (more := decision.more_slices):
        return decision
    reason = f"{decision.reason} {_how_to_get(more, data, look, settings)}"
    return decision.model_copy(update={"reason": reason, "more_conversations": _conversations(more, data, look)})


def _tapes(look: Look) -> int:
    return len({slice.tape_id for slice in look.slices})


def _conversations(more_slices: int, data: Dataset, look: Look) -> int:
    """To two figures, since it supposes that the rates so far hold."""
    held_out = sum(len(data.splits[split]) for split in HELD_OUT)
    kept = (held_out + 1) / (held_out + data.seen_in_train + 1)
    each = max(len(look.slices), 1) / max(_tapes(look), 1)
    needed = data.size.tapes_to_ingest(more_slices / each / kept, each)
    unit = 10 ** max(0, int(math.log10(max(needed, 1))) - 1)
    return int(math.ceil(needed / unit) * unit)


def _how_to_get(more: int, data: Dataset, look: Look, settings: GateSettings) -> str:
    text = f"The {settings.margin_text} would take about {_conversations(more, data, look):,} more conversations"
    text += " in the gateway's holdout" * data.sampled
    total = len(look.slices) + more
    return text + (f", and gate.max_slices raised to {total}." if total > settings.max_slices else ".")


def require_splits(data: Dataset, look: Look, settings: GateSettings) -> None:
    """Raise if there is nothing to fit, judge or report on, or if the splits leak into each other."""
    if not data.signatures:
        raise InputError("The lake has no traces. Run `mera ingest PATH` first, or try `mera demo`.")
    if (pieces := _pieces(data)) > _MOST_PIECES * len({slice.tape_id for slice in data.splits["gate"]}):
        raise InputError(
            f"{pieces:,} conversations in the gate split carry on a conversation that is stored under another id, so "
            "a state would be judged on conversations that it learned from. This happens where an agent trims its "
            "history. Log a conversation_id with each call, and ingest into a new workload."
        )
    for split, slices in data.splits.items():
        if not slices:
            step = shortfall(data, look, settings) or "Ingest more conversations."
            raise InputError(f"The {split} split has no usable calls. {step}")


def _pieces(data: Dataset) -> int:
    """Gate tapes that open on an exchange that another tape recorded. A prompt's fixed examples count only once."""
    recorded = defaultdict(set)
    for slice in chain(*data.splits.values()):
        recorded[text_of(slice.request.messages[-1]), slice.output].add(slice.tape_id)
    found = set()
    openings = {slice.tape_id: slice for slice in reversed(data.splits["gate"]) if slice.tape_id in data.midway_tapes}
    for tape_id, opening in openings.items():
        for asked, answer in reversed([*pairwise(opening.request.messages)]):
            if answer["role"] == "assistant":
                exchange = text_of(asked), Reply.from_message(answer)
                found |= {exchange} if recorded[exchange] - {tape_id} else set()
                break
    return len(found)


def require_named_models(look: Look, unnamed: Collection[str]) -> None:
    """The gateway answers only the models that were judged, so calls that name none would promise a false saving."""
    calls = Counter((slice.signature, "model" in slice.as_sent.body) for slice in look.slices)
    # Where most of a signature's calls name a model, they stand for the rest.
    count = sum(n for (signature, is_named), n in calls.items() if not is_named and n > calls[signature, True])
    if count and not unnamed:
        raise InputError(
            f"{count:,} calls in the gate split name no model, and a state stands in only for the models that it was "
            'judged on. Say which one your agent asks for in mera.toml, as in model = "gpt-4o" under [teacher].'
        )


def judged_skills(book: SkillBook, look: Look) -> SkillBook:
    """Only signatures that the gate will see may be served. The others merely warmed up the adapter."""
    tapes = Counter(signature for signature, _ in {(slice.signature, slice.tape_id) for slice in look.slices})
    skills = {id: skill for id, skill in book.skills.items() if tapes[id] >= MIN_JUDGED_TAPES}
    if not skills:
        raise InputError(
            f"No signature with a skill has {MIN_JUDGED_TAPES} conversations in the gate split, so none could be "
            "served. Ingest more calls with the current prompt."
        )
    return book.with_skills(skills)
