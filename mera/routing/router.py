"""The router guesses, from the request alone, how well this student will answer it."""

import math
import re
import zlib
from collections import Counter
from collections.abc import Sequence
from itertools import pairwise
from typing import Literal

from pydantic import Field

from mera.core.chat import Reply, Request, text_of
from mera.core.stored import Record
from mera.models.pinning import BaseModelRef

_WORD, _NUMBER = re.compile(r"[^\W\d]+"), re.compile(r"\d+(?:[.,/]\d+)*")
_COUNTED = {
    "sentences": re.compile(r"[.?!](?:\s|$)"),
    "clauses": re.compile(r"[,;:]\s"),
    "lines": re.compile(r"\n"),
    "questions": re.compile(r"\?"),
    "fractions": re.compile(r"\d[./]\d|%"),
    "operators": re.compile(r"[=+*^<>|\\_]"),
    "brackets": re.compile(r"[(\[{]"),
    "capitals": re.compile(r"\b[A-Z]"),
}
_CUES = {
    "spelled": "one two three four five six seven eight nine ten eleven twelve twenty thirty hundred thousand "
    "million dozen",
    "ratios": "half twice thrice double doubled doubles triple tripled triples third thirds quarter quarters times "
    "percent percentage",
    "comparisons": "than more less fewer most least same equal equally",
    "conditions": "if unless except but however only otherwise either instead",
    "negations": "not no never none without cannot",
    "sequence": "first second then next last before after until ago already now remaining rest left",
    "quantifiers": "each every per all both",
}
"""English alone. Each is too rare to learn from a few hundred calls, and their kind is not."""
_KIND_OF = {word: kind for kind, words in _CUES.items() for word in words.split()}


def shape_of(text: str) -> dict[str, float]:
    words, numbers = _WORD.findall(text.lower()), _NUMBER.findall(text)
    counts = {name: float(len(pattern.findall(text))) for name, pattern in _COUNTED.items()} | {
        "characters": len(text),
        "words": len(words),
        "repeats": len(words) - len(set(words)),
        "word length": sum(map(len, words)) / max(1, len(words)),
        "numbers": len(numbers),
        "distinct numbers": len(set(numbers)),
        "longest number": max(map(len, numbers), default=0),
    }
    cues = Counter(map(_KIND_OF.get, words))
    counts |= {kind: cues[kind] for kind in _CUES}
    return {name: math.log1p(count) for name, count in counts.items()}


SHAPE, PIECE = "shape ", "piece "
"""These start the names that are not a word's. No hash starts so, so a router of words alone never meets them."""
_MAX_CHARS = 2000
_PIECE_CHARS = 4


class RoutingSettings(Record, frozen=True):
    max_slices: int = Field(1000, ge=1, description="The most recent calls in the calibrate split to use.")
    embedding_model: str = Field(
        "sentence-transformers/all-MiniLM-L6-v2",
        description="A Hugging Face text encoder or a local folder, kept only if it beats the words. Empty: none.",
    )


def latest_text(request: Request) -> str:
    """What is embedded."""
    return text_of((request.conversation or request.messages)[-1])[:_MAX_CHARS]


def features(request: Request, signature: str) -> dict[str, float]:
    """Where the conversation stands, the words of its first and latest message, and the latest's pieces and shape.

    Words are hashed, so a stored router holds none of the users' words.
    """
    conversation = request.conversation or request.messages
    previous = next((m for m in reversed(conversation) if m["role"] == "assistant"), {})
    called = ",".join(call.name for call in Reply.from_message(previous).tool_calls)
    step = f"{signature} {conversation[-1]['role']} {called}"
    last = text_of(conversation[-1])
    found = {
        step: 1.0,
        f"turns {len(conversation).bit_length()}": 1.0,
        f"length {len(last).bit_length()}": 1.0,
    }
    texts = {"last": last, "first": text_of(conversation[0])} if len(conversation) > 1 else {"last": last}
    for place, text in texts.items():
        words = re.findall(r"\w+", re.sub(r"\d+", "0", text[:_MAX_CHARS].lower()))
        grams = {*words, *map(" ".join, pairwise(words))}
        found |= {f"{step} {place} {gram}": len(grams) ** -0.5 for gram in sorted(grams)}
    pieces = _pieces(last[:_MAX_CHARS])
    return (
        {_hashed(name): value for name, value in found.items()}
        | {PIECE + _hashed(f"{step} {piece}"): len(pieces) ** -0.5 for piece in pieces}
        | {SHAPE + name: value for name, value in shape_of(last[:_MAX_CHARS]).items()}
    )


def _pieces(text: str) -> list[str]:
    """Runs of characters, which see stems, punctuation and the form of numbers."""
    words = {f" {word} " for word in re.sub(r"\d", "0", text.lower()).split()}
    return sorted({word[i : i + _PIECE_CHARS] for word in words for i in range(max(1, len(word) - _PIECE_CHARS + 1))})


def _hashed(name: str) -> str:
    return f"{zlib.crc32(name.encode()):x}"


class Router(Record, frozen=True):
    """A linear model, as plain numbers. Its scores lie between 0 and 1."""

    bias: float = 0.0
    weights: dict[str, float] = {}  # noqa: RUF012
    embedder: BaseModelRef | None = None
    embedding_weights: tuple[float, ...] = ()

    def score(self, features: dict[str, float], embedding: Sequence[float] = ()) -> float:
        logit = self.bias + sum(self.weights.get(name, 0.0) * value for name, value in features.items())
        if self.embedding_weights:
            logit += sum(weight * value for weight, value in zip(self.embedding_weights, embedding, strict=True))
        return (1 + math.tanh(logit / 2)) / 2


class Threshold(Record, frozen=True):
    """What one tier must reach."""

    min_router_score: float = 0.0
    """Below this the tier is not tried."""
    min_confidence: float | None = None
    """Below this its answer is dropped."""

    def trusts(self, confidence: float) -> bool:
        return self.min_confidence is None or confidence >= self.min_confidence


RouterKind = Literal["student_first", "lexical", "embedding", "embedding_and_lexical"]


class RouterCandidate(Record, frozen=True):
    kind: RouterKind
    cost: float
    """Of the cascade, cross-validated, as a share of always asking the teacher."""
    auc: float | None = None
    """Of its scores for whether the student is right. None with no router, or with only one outcome."""
    saving_low: float | None = None
    """The lower confidence limit of its saving over the one that was to be kept before it."""


class RouterComparison(Record, frozen=True):
    candidates: tuple[RouterCandidate, ...]
    """Simplest first."""
    kept: RouterKind
