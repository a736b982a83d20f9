"""Counts that hint at how much work a text asks for, whatever it is about."""

import math
import re

PREFIX = "shape "
"""No hashed name starts so, which leaves the scores of a router without these features as they were."""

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
    return {PREFIX + name: math.log1p(count) for name, count in counts.items()}
