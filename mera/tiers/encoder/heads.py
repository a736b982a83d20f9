"""The two heads as they serve. Each turns a request's vectors into an answer, with its chance of being right."""

import json
import math
import zlib
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from safetensors.numpy import load_file

from mera.core.chat import Reply
from mera.models.sessions import open_session
from mera.tiers.encoder.batches import arrays_of, distinct, stacked
from mera.tiers.encoder.fields import ABSENT, Field
from mera.tiers.encoder.normalising import MAX_MEANINGS
from mera.tiers.encoder.passages import Passage
from mera.tiers.encoder.shapes import Form
from mera.tiers.encoder.vectors import Tokens, Vectors

Floats = NDArray[np.floating[Any]]
_SOURCES = 16
"""How many of a field's likeliest sources are read. Those that give the same value add up."""


class Answer(NamedTuple):
    reply: Reply | None
    """None where the teacher would speak, or give something else that can't be built."""
    confidence: float = 0.0


class _Value(NamedTuple):
    text: str
    """As JSON. Empty where the field is absent."""
    chance: float
    place: int = 0


def _answer(form: Form, chance: float, values: Sequence[_Value | None]) -> Answer:
    if None in values:
        return Answer(None)
    given = {field.path: one for field, one in zip(form.fields, values, strict=True) if one and one.text}
    if not form.is_whole(given):
        return Answer(None)
    reply = form.build(
        {path: json.loads(one.text) for path, one in given.items()},
        {path: one.place for path, one in given.items() if one.place},
    )
    return Answer(reply, chance * math.prod(one.chance for one in values if one))


def _chosen(field: Field, choice: int, passages: Sequence[Passage]) -> str:
    return "" if choice == ABSENT else json.dumps(field.chosen(choice, passages))


def pooled(passages: Sequence[Passage], vectors: Mapping[Tokens, Vectors], width: int, parts: int) -> Floats:
    """What a linear head reads: the last message, and with two `parts` the mean of all before it."""
    rows = np.array([vectors[p.tokens][0] if p.tokens else np.zeros(width) for p in passages], np.float32)
    rows /= np.linalg.norm(rows, axis=1, keepdims=True).clip(1e-9)
    earlier = rows[:-1].mean(0) if len(rows) > 1 else np.zeros(width, np.float32)
    return np.concatenate([rows[-1], earlier][:parts])


def terms_of(passage: Passage) -> list[int]:
    """Hashes of its tokens, and of each two in a row."""
    tokens = [abs(token) for token in passage.tokens]
    return sorted({zlib.crc32(str(term).encode()) for term in (*tokens, *pairwise(tokens))})


def weighted_terms(passage: Passage, terms: NDArray[np.uint32], rarity: Floats) -> tuple[NDArray[np.intp], Floats]:
    """The places of its known terms, and their weights, which have length 1."""
    own = np.array(terms_of(passage), np.uint32)
    places = np.searchsorted(terms, own).clip(max=len(terms) - 1)
    places = places[terms[places] == own]
    return places, rarity[places] / max(1e-9, float(np.linalg.norm(rarity[places])))


class LinearHead:
    """A softmax for the form, and one for each field of each form. A weight matrix's last row is its bias.

    Each has a second matrix for the last message's own words.
    """

    def __init__(self, forms: Sequence[Form], weights: Mapping[str, NDArray[Any]]) -> None:
        self.forms, self.weights = forms, weights

    def parts(self, width: int) -> int:
        return (len(self.weights["form"]) - 1) // width

    def answer(self, passages: Sequence[Passage], features: Floats) -> Answer:
        words = weighted_terms(passages[-1], self.weights["terms"], self.weights["rarity"])
        number, chance = self._best("form", features, words)
        if not number:
            return Answer(None)
        form, values = self.forms[number - 1], list[_Value | None]()
        for place, field in enumerate(form.fields):
            choice, sure = self._best(f"{number} {place}", features, words)
            try:
                values.append(_Value(_chosen(field, choice, passages), sure))
            except LookupError:
                return Answer(None)
        return _answer(form, chance, values)

    def _best(self, name: str, features: Floats, words: tuple[NDArray[np.intp], Floats]) -> tuple[int, float]:
        weights = self.weights[name]
        scores = (features @ weights[:-1] + weights[-1]).astype(np.float64)
        scores += words[1] @ self.weights[f"{name} words"][words[0]]
        return int(scores.argmax()), float(1 / np.exp(scores - scores.max()).sum())


class TaggerHead:
    def __init__(self, path: Path, signatures: Sequence[Sequence[Form]]) -> None:
        self._session, self._vocabulary = open_session(path), load_file(path.with_suffix(".safetensors"))["features"]
        self._forms = [form for own in signatures for form in (None, *own)]
        self._choices = max((len(f.allowed) for form in self._forms if form for f in form.fields), default=0)

    def answer(
        self, signature: int, passages: Sequence[Passage], vectors: Mapping[Tokens, Vectors], width: int
    ) -> Answer:
        inputs = arrays_of([passages], 1, self._vocabulary) | {"signatures": np.array([signature])}
        inputs["vectors"] = stacked(distinct([passages]), vectors, width).astype(np.float32)
        (by_form,), (by_field,) = self._session.run(None, inputs)
        if (form := self._forms[by_form.argmax()]) is None:
            return Answer(None)
        places = [(passage, at) for passage in passages for at in range(len(passage))] if form.fields else []
        values = [self._value(field, row, passages, places) for field, row in zip(form.fields, by_field, strict=False)]
        return _answer(form, float(_chances(by_form).max()), values)

    def _value(
        self, field: Field, scores: Floats, passages: Sequence[Passage], places: Sequence[tuple[Passage, int]]
    ) -> _Value | None:
        chances, widths = _chances(scores), (len(scores) - self._choices) // len(places) - MAX_MEANINGS
        likeliest = np.argpartition(-chances, min(_SOURCES, len(chances) - 1))[:_SOURCES]
        totals: dict[str | None, float] = defaultdict(float)
        found_at: dict[str | None, int] = {}
        for source in sorted(likeliest[chances[likeliest] > 1e-7].tolist(), key=lambda source: -chances[source]):
            (row, position), text = divmod(source - self._choices, len(places)), None
            passage, at = places[position]
            with suppress(LookupError):
                if row < 0:
                    text = _chosen(field, source, passages)
                elif row < widths:
                    text = json.dumps(field.copied(passage, at, row + 1))
                else:
                    text = json.dumps(field.normalised(passage, at, row - widths))
            totals[text] += chances[source]
            found_at.setdefault(text, position * (row >= 0))
        best = max(totals, key=totals.__getitem__, default=None)
        return None if best is None else _Value(best, totals[best], found_at[best])


def _chances(scores: Floats) -> NDArray[np.float64]:
    """In double precision, so that answers that are all but certain still have an order."""
    raised = np.exp(scores.astype(np.float64))
    chances: NDArray[np.float64] = raised / raised.sum()
    return chances
