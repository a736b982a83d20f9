"""Counts that hint at how much work a text asks for, whatever it is about."""

import math
import re
from collections import Counter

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
