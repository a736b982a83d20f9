"""Where a text holds a secret, an e-mail address, a phone number or a card number.

The text may be JSON, or JSON inside JSON, so the patterns allow for escapes. RE2 keeps the search linear.
"""

import re
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cache, lru_cache
from typing import Any, Literal

import re2

from mera.privacy import labels

Kind = Literal["secret", "labelled", "email", "phone", "card"]
"""A "labelled" value is a secret that only `labels` finds.

A state names the kinds that its signatures were masked with, and must go on masking the same places. So what finds
more than before is a new kind.
"""
SECRETS: frozenset[Kind] = frozenset(("secret", "labelled"))

PREFIX = (
    r"sk-(?:proj-|svcacct-|admin-|or-v1-|lf-|ant-[a-z]+\d\d-)?|[sr]k_(?:live|test)_|whsec_|gsk_|xai-|pplx-|nvapi-|tvly-"
    r"|hf_|r8_|gh[pousr]_|github_pat_|glpat-|xox[a-z]-|xapp-|npm_|pypi-|lsv2_[a-z]{2}_|shp[a-z]{2}_|AIza|GOCSPX-"
)
"""How the keys of well-known services begin."""
_BEFORE = r"(?:^|\\[nrt]|[^\w\\])"
_QUOTE = r"""\\*["']"""
_GAP = r"(?:[\s*]|\\+[nt])*"
_IS = rf"(?:{_QUOTE})?{_GAP}(?::|=>?|>){_GAP}(?:\[ ?)?"
_PASSWORD = r"(?i:pass(?:word|wd|phrase|code)|pwd)"
_KEY = (
    r"(?i:(?:api|access|secret|private|account|subscription|master|auth|license|signing)[ _-]?key|secret|token"
    r"|credentials?|cookie|signature|sig)"
)
_BASE64 = r"[\w.~+/=-]"
_PHONE_WORDS = (
    r"(?i:(?:phone|mobile|whatsapp|fax|\btel|\bcell|\bsms|\bcall|\btext|\breach|my number)(?:[_ -]?(?:number|no|num))?)"
)
_THEN = r"""(?: (?:me|us|is|at|on|to|back))*[\\"':=#. ]*"""
_L, _ENDS = r"\p{Latin}0-9", r"""\s"'\\,;()\[\]{}<"""
_GROUPS = r"[2-6]\d{3}(?:[\pZ.-]\d{4}[\pZ.-]\d{4}[\pZ.-]\d{4}|[\pZ-]\d{6}[\pZ-]\d{4,5}|\d{9,15})"
# The lengths that each network issues. It goes by the first two digits, which a stand-in keeps.
_ISSUED = re.compile(
    r"4\d{12}(?:\d{3}){0,2}|(?:2[2-7]|5[1-5])\d{14}|3[47]\d{13}|3[0689]\d{12}(?:\d\d)?|(?:35|5[0678]|6\d)\d{14}(?:\d{3})?"
)
_CODE = re.compile(r"\\+u([0-9a-fA-F]{4})")
_FRACTION = re.compile(r"-[\d.]+|-?[\d.]*[.eE][-+]?[\d.eE+-]+")
_NOT_SECRETS = frozenset(
    "string password required optional null none true false redacted secret example hidden unknown reset".split()  # noqa: SIM905
)
_DATE = re.compile(r"\d\d?[./-]\d\d?[./-]\d{4}(?!\d)|\d{4}[./-]\d\d?[./-]\d\d?(?!\d)|\d{1,3}(\.\d{1,3}){3}$")
_SEAM = b'"},{"role"'
"""Between two messages. No pattern may match across the whole of it, so each side is searched with it alone."""
_REMEMBERED_BYTES = 2**17
ESCAPE = re.compile(r"(\\+(?:u[0-9a-fA-F]{4}|[^\\])?)")


@dataclass(frozen=True)
class Found:
    start: int
    end: int
    kind: Kind


def digits_of(value: str) -> str:
    return re.sub(r"[^0-9]", "", value)


def luhn_sum(digits: str) -> int:
    return sum(sum(divmod(int(d) * (1 + i % 2), 10)) for i, d in enumerate(reversed(digits))) % 10


def _is_mixed(value: str) -> bool:
    """A name in a program, such as `api_key`, has no digit."""
    return any(map(str.isdigit, value)) and any(map(str.isalpha, value)) and not _FRACTION.fullmatch(value)


def _looks_random(value: str) -> bool:
    rest = re.sub(f"^(?:{PREFIX})", "", value)
    return any(map(str.isdigit, rest)) or re.search(r"[A-Za-z]{16}", rest) is not None


def _is_password(value: str) -> bool:
    return (
        value.lower() not in _NOT_SECRETS
        and any(map(str.isalnum, value))
        and not value.startswith(("<", "$", "{{", "/"))
        and value.count(" ") < 3
    )


def _is_bare_password(value: str) -> bool:
    return _is_password(value) and re.search(r"[0-9!@#$%^&*]", value) is not None and not _FRACTION.fullmatch(value)


def _is_card(value: str) -> bool:
    """One number in ten passes the Luhn check by chance, so that alone would take timestamps and order numbers."""
    return _ISSUED.fullmatch(digits := digits_of(value)) is not None and luhn_sum(digits) == 0


def _is_long_card(value: str) -> bool:
    """Not one of 16 digits with its security code."""
    return _is_card(value) and not _is_card(value[:-4])


def _is_phone(value: str) -> bool:
    return 7 <= len(digits_of(value)) <= 15 and not _DATE.match(value)


def _is_national(value: str) -> bool:
    return _is_phone(value) and 9 <= len(digits_of(value)) <= 12


_Rule = tuple[Kind, str, Callable[[str], object]]
_RULES: tuple[_Rule, ...] = (
    ("secret", r"PRIVATE KEY(?: BLOCK)?-----((?:[\w+/=\s:,]|-\w|\\+[nr/])+)", re.compile(r"[\w+/]{20}").search),
    ("secret", rf"{_BEFORE}((?:{PREFIX})[\w-]{{16,}})", _looks_random),
    ("secret", rf"{_BEFORE}((?:AKIA|ASIA)[0-9A-Z]{{16}})\b", bool),
    ("secret", rf"{_BEFORE}(eyJ[\w-]{{8,}}\.[\w-]{{8,}}\.[\w-]*|(?:SG|ya29)\.[\w.-]{{30,}})", bool),
    ("secret", r"hooks\.slack\.com\\*/services\\*/((?:\w|\\*/){20,})", bool),
    ("secret", r"""://[^\s:/@"'\\]*:([^\s/"\\,]{3,})@""", _is_password),
    ("secret", rf"(?i:bearer) ({_BASE64}{{12,}})", _looks_random),
    ("secret", rf"(?i:authorization){_IS}(?:{_QUOTE})?(?:Basic |Token |Api-Key )?({_BASE64}{{12,}})", bool),
    ("secret", rf"{_KEY}(?:{_IS}| is )(?:{_QUOTE})?({_BASE64}{{12,}})", _is_mixed),
    ("secret", rf"""{_PASSWORD}{_IS}(?:\\*")+([^\s"\\,:}}\]][^\n"\\]{{3,}})""", _is_password),
    ("secret", rf"""{_PASSWORD}{_IS}'([^\s'"\\][^\n'"\\]{{3,}})'""", _is_password),
    ("secret", rf"""{_PASSWORD}(?:{_IS}| is:? )'?([^{_ENDS}]{{3,}}[^{_ENDS}.])""", _is_bare_password),
    ("secret", rf"PASSW(?:OR)?D=([^{_ENDS}]{{4,}})", _is_password),
    ("secret", r"[?&]key=([\w-]{12,})", _is_mixed),
    ("secret", rf"""(?i:cookie){_IS}(?:{_QUOTE})?[\w.-]+=([^\n"'\\]{{8,}})""", bool),
    ("email", rf"(?:^|\\[nrt]|[^{_L}_\\])([{_L}_][{_L}_.%+'-]*(?:@|%40)(?:[{_L}-]+\.)+\p{{Latin}}{{2,}})", bool),
    ("card", rf"(?:\b|\\[nrt])({_GROUPS})\b", _is_card),
    ("card", rf"\b\d{{4}} ({_GROUPS})\b", _is_card),  # After a year, which the last rule takes in.
    ("card", r"\b([3-6]\d{3}(?:[ -]\d{4}){3}[ -]\d{3})\b", _is_long_card),
    ("phone", rf"{_BEFORE}(\+\d{{1,3}}(?:[ .-]?\(\d{{1,4}}\))?(?:[ .-]?\d){{6,12}})\b", _is_phone),
    ("phone", rf"{_BEFORE}((?:1[ .-])?(?:\(\d{{3}}\) ?|\d{{3}}[ .-])\d{{3}}[ .-]\d{{4}})\b", _is_phone),
    ("phone", rf"{_BEFORE}(\(?0\d{{1,4}}\)?(?:[ .-]\d{{2,8}}){{1,4}})\b", _is_national),
    ("phone", rf"""{_PHONE_WORDS}{_THEN}(\(?\d(?:[ ().-]{{0,2}}\d){{6,14}})\b""", _is_phone),
)  # fmt: skip


@cache
def _compiled(pattern: str | bytes) -> Any:
    options = re2.Options()
    options.max_mem = 64 * 2**20
    return re2.compile(pattern, options)


@cache
def detector(kinds: frozenset[Kind]) -> Callable[[bytes], object]:
    """One quick pass that is true of every text in which `find` finds something, and of few others."""
    patterns = [pattern for kind, pattern, _ in _RULES if kind in kinds]
    patterns += labels.PATTERNS if "labelled" in kinds else ()
    patterns += [_CODE.pattern] if patterns else []
    search: Callable[[bytes], object] = _compiled("|".join(patterns).encode()).search if patterns else lambda _: None
    return search


class Screen:
    """The `detector`, for the JSON of calls. What they repeat from one to the next is searched once."""

    def __init__(self, kinds: frozenset[Kind]) -> None:
        self._search = search = detector(kinds)
        self._remembered = lru_cache(256)(lambda text: bool(search(text)))

    def in_repeated(self, text: bytes) -> bool:
        """For a text that is likely to come again, such as a list of tools."""
        return self._remembered(text) if len(text) <= _REMEMBERED_BYTES else bool(self._search(text))

    def in_call(self, text: bytes) -> bool:
        """For one that is likely to come again as far as its first message, which holds the instructions."""
        if (seam := text.find(_SEAM, 0, _REMEMBERED_BYTES)) < 0:
            return bool(self._search(text))
        return self._remembered(text[: seam + len(_SEAM)]) or bool(self._search(text[seam:]))


def find(text: str, kinds: Iterable[Kind]) -> list[Found]:
    """In order, with no overlaps."""
    wanted = frozenset(kinds)
    plain = unescaped(text)
    found = without_overlaps(_candidates(plain, wanted)) if detector(wanted)(plain.encode()) else []
    if not found or len(plain) == len(text):
        return found
    # Each escape is one character of the plain text, and shifts all that follows it.
    places, shifts = [0], [0]
    for code in _CODE.finditer(text):
        places.append(code.start() - shifts[-1] + 1)
        shifts.append(shifts[-1] + len(code[0]) - 1)
    ends = ([place + shifts[bisect_right(places, place) - 1] for place in (item.start, item.end)] for item in found)
    return [Found(start, end, item.kind) for (start, end), item in zip(ends, found, strict=True)]


def unescaped(text: str) -> str:
    """Python's `json` writes every letter beyond ASCII as an escape. What can't stand bare in JSON becomes a break."""

    def char(code: re.Match[str]) -> str:
        letter = chr(int(code[1], 16))
        return "\x7f" if letter < " " or letter in '"\\' or "\ud800" <= letter <= "\udfff" else letter

    return _CODE.sub(char, text) if "\\u" in text else text


def _candidates(text: str, wanted: frozenset[Kind]) -> Iterator[Found]:
    encoded = text.encode()
    kinds = {kind for kind in wanted if detector(frozenset([kind]))(encoded)}
    for kind, pattern, accepts in _RULES:
        for match in _compiled(pattern).finditer(text) if kind in kinds else ():
            start, end = match.span(1)
            value = text[start:end]
            if kind == "secret" and (field := re.search(r"&\w+=", value)):  # The next field of a query.
                value, end = value[: field.start()], start + field.start()
            if kind in ("phone", "card") and is_inside_a_number(text, start, end, hyphens=kind == "phone"):
                continue
            if accepts(value):
                yield Found(start, end, kind)
    if "labelled" in kinds:
        yield from (Found(start, end, "labelled") for start, end in labels.labelled_values(text))


def is_inside_a_number(text: str, start: int, end: int, *, hyphens: bool = True) -> bool:
    """Such as a decimal's digits, or one group of an order number or a UUID."""
    before, after = text[max(0, start - 2) : start], text[end : end + 2]
    if hyphens and (re.fullmatch(r"\w-", before, re.ASCII) or re.fullmatch(r"-\w", after, re.ASCII)):
        return True
    return bool(re.fullmatch(r"\d[.:]", before) or re.fullmatch(r"[.:]\d", after))


def without_overlaps(found: Iterable[Found]) -> list[Found]:
    kept: list[Found] = []
    for item in sorted(found, key=lambda item: (item.start, -item.end)):
        if not kept or item.start >= kept[-1].end:
            kept.append(item)
        elif item.end > kept[-1].end and (both := {item.kind, kept[-1].kind}) <= SECRETS:
            kept[-1] = Found(kept[-1].start, item.end, "labelled" if "labelled" in both else "secret")
    return kept


def identity(kind: Kind, value: str) -> str:
    """What two spellings of one value have in common."""
    if kind in ("phone", "card"):
        return digits_of(value)[-9:] if kind == "phone" else digits_of(value)
    return value.lower().replace("%40", "@") if kind == "email" else "".join(filter(str.isalnum, ESCAPE.sub("", value)))


def values_in(text: str, kinds: Iterable[Kind]) -> set[tuple[Kind, str]]:
    """A secret is one value, however it was found."""
    return {
        ("secret" if item.kind in SECRETS else item.kind, identity(item.kind, unescaped(text[item.start : item.end])))
        for item in find(text, kinds)
    }


def masked(text: str, kinds: Iterable[Kind]) -> str:
    """The same for a text and for its redacted form, and of the same length."""
    pieces, done = [], 0
    for item in find(text, kinds):
        parts = ESCAPE.split(text[item.start : item.end])
        parts[::2] = [re.sub(r"[^\W_]", "x", part) for part in parts[::2]]
        pieces += [text[done : item.start], *parts]
        done = item.end
    return "".join([*pieces, text[done:]])
