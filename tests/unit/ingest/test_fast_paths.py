"""Each shortcut gives what the plain path does, on seeded random input."""

import json
import multiprocessing
import random
import re

import pytest

from mera.core.chat import gist
from mera.core.values import digest
from mera.ingest import repeated_tools
from mera.ingest.files.json_records import parse
from mera.ingest.identity import is_random, name_after
from mera.ingest.mailboxes import Mailboxes
from mera.ingest.sources import Source
from mera.privacy.detection import Screen, detector
from mera.privacy.redaction import PrivacySettings
from mera.providers import mending


def nested(depth):
    return [nested(depth - 1)] if depth else []


def test_a_line_parses_the_same_when_its_tools_are_known(monkeypatch):
    monkeypatch.setattr(repeated_tools, "_LEARN_EVERY", 2)
    rng, source, known = random.Random(0), Source("log"), repeated_tools.RepeatedTools()
    lists = [[{"name": "é", "n": n}] for n in (1, 1.0, True, 2**70, float("nan"))]
    lists += [[], None, "x", 1, nested(97), nested(98), nested(99)]
    seen, shared = [], 0
    for number in range(4000):
        tools, other = rng.choice(lists), rng.choice([*lists, nested(120), "\ud83d"])
        record = rng.choice(
            [
                {"request": {"messages": [], "tools": tools}, "response": other},
                {"tools": tools, "messages": other},
                {"tools": tools, "request": {"tools": other}},
                {"metadata": {"tools": tools}, "request": other},
                {'my "tools': tools, "tools": other},
                {"request": json.dumps({"tools": tools})},
                [{"tools": tools}],
            ]
        )
        raw = json.dumps(record, separators=rng.choice([(",", ":"), (", ", ": ")])).encode()
        raw = rng.choice([raw, raw, raw, raw[: rng.randrange(len(raw))], raw[:-1] + b',"tools":2}'])
        entry = known.parse(source, number, raw)
        assert repr(entry) == repr(parse(source, number, raw))
        if isinstance(entry.value, dict) and isinstance(listed := entry.value.get("tools"), list):
            shared += any(listed is earlier for earlier in seen[-50:])
            seen.append(listed)
    assert shared > 20


def test_a_remembered_name_is_the_digest_of_the_gist():
    rng = random.Random(0)
    texts = ["", " a ", "a", "{}", '{"b":1, "a":2}', '{"a":1}', '{"a":true}', "x" * 5000]
    for _ in range(3000):
        calls = [{"function": {"name": rng.choice(["f", ""]), "arguments": rng.choice(texts)}} for _ in range(2)]
        content = rng.choice([None, None, rng.choice(texts), [{"text": "a"}, {"type": "image"}]])
        message = {"role": rng.choice(["user", "assistant"]), "content": content}
        message |= rng.choice([{}, {"tool_calls": calls[: rng.randrange(3)]}])
        name = rng.choice(["", "before"])
        assert name_after(name, message) == digest([name, gist(message)])


def test_an_id_is_random_by_the_pattern_that_stored_ids_were_made_with():
    rng, pattern = random.Random(0), re.compile(r"[A-Za-z0-9]{16}|[0-9a-f]{8}-[0-9a-f]{4}-")
    for _ in range(5000):
        id = "".join(rng.choices("a1Z-_é²", [20, 20, 3, 2, 1, 1, 1], k=rng.randrange(30)))
        assert is_random(id) == bool(pattern.search(id))


def test_the_screen_finds_what_one_search_of_the_whole_does():
    rng, kinds = random.Random(0), PrivacySettings(redact_pii=True).kinds
    pieces = ["password", "token", "--api-key", "value", "name", ":", "=", " ", " is ", "\n", '"', "'", "}", ",", "{"]
    pieces += ["hunter22", "sk-", "a1b2c3d4e5f6g7h8i9", "4111 1111 ", "1111 1111", "a@", "b.com", "curl -u ", "hello"]
    screen, search, found = Screen(kinds), detector(kinds), 0
    for _ in range(20_000):
        texts = ["".join(rng.choices(pieces, k=rng.randrange(4))) for _ in range(rng.randrange(1, 4))]
        text = json.dumps([{"role": "user", "content": text} for text in texts], separators=(",", ":")).encode()
        assert screen.in_call(text) == screen.in_repeated(text) == bool(search(text))
        found += screen.in_call(text)
    assert 200 < found < 10_000


@pytest.mark.parametrize("model", ["gpt-5", "gemini-3", "mistral-large", "deepseek-reasoner", "claude"])
def test_no_rule_for_turns_changes_a_request_that_has_none(model):
    messages = [{"role": "system", "content": "a"}, {"role": "user", "content": "b"}]
    body = {"model": model, "messages": messages, "tools": [{}], "thinking": {"type": "enabled"}}
    assert all(rule.mend(body) == body for rule in mending._TURN_RULES)
    assert mending.Mender("http://127.0.0.1").mend(body).body == body


@pytest.mark.parametrize("size", [0, 900, 2000, 200_000])
def test_a_letter_arrives_whether_or_not_it_fits_its_box(size):
    mail, value = Mailboxes(multiprocessing.get_context("spawn"), 2, 1000), [(1, b"x" * size, True)]
    letter, other = mail.post(0, value), mail.post(1, "other")
    assert (mail.open(letter), mail.open(other), bool(letter.size)) == (value, "other", size < 1000)
