"""The tier as a cycle fits it and a gateway runs it, on a tiny encoder with random weights."""

import asyncio
import json
import random
import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing
from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch
import transformers

from mera.core import progress
from mera.core.chat import Reply, Request
from mera.core.errors import InputError
from mera.core.values import file_digest
from mera.models.pinning import BaseModelRef
from mera.tiers.encoder import pretrained, tagging
from mera.tiers.encoder.kind import EncoderKind, EncoderSettings
from mera.tiers.encoder.network import Backbone
from mera.tiers.encoder.vectors import WINDOW, TextEncoder, open_tokenizer
from mera.tiers.protocol import Declined, TrainingData
from mera.verify.verifiers import Verifiers
from tests.helpers import Traces, calls, record, request, skillbook, tool
from tests.unit.tiers.encoder.test_shapes import name

pytestmark = pytest.mark.slow
TOOLS = [tool("book", ["who", "day"], who="string", day="string", seats="integer")]
TEAMS = {"invoice": "billing", "password": "security", "cancel": "returns"}
CUDA = pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"))


def sorting(n):
    topic = list(TEAMS)[n % 3]
    return [record(request(f"{topic} {topic} {n} {topic}", system="Name the team."), TEAMS[topic], id=f"s{n}")]


def booking(n, month=1):
    """The name comes in the first turn, and the day in the second."""
    rng = random.Random(n)
    today, seats, is_tomorrow = rng.randint(1, 27), rng.choice([None, 2, 3]), rng.random() < 0.5
    system = f"You book tables. Today is 2026-{month:02}-{today:02}."
    opening = f"book a table for {name(n)}" + {None: "", 2: ", two of us", 3: ", 3 of us"}[seats]
    turns = [opening, "Which day is it for?", "tomorrow" if is_tomorrow else "today"]
    arguments = {"who": name(n), "day": f"2026-{month:02}-{today + is_tomorrow:02}"} | (
        {"seats": seats} if seats else {}
    )
    return [
        record(request(opening, system=system, tools=TOOLS), turns[1], conversation_id=f"b{n}"),
        record(request(*turns, system=system, tools=TOOLS), calls("book", **arguments), conversation_id=f"b{n}"),
    ]


def data_of(folder, records):
    (traces := Traces(folder)).add(records)
    data = traces.dataset()
    splits = (Verifiers().verify_recorded(data.splits[split]) for split in ("train", "calibrate"))
    return TrainingData(skillbook(data), *splits)


def fitted(kind, data, folder):
    folder.mkdir()
    said = {}
    with progress.watching(lambda stage, done, detail: said.update({stage: detail})):
        result = kind.fit(data, folder)
    spec = result.spec.model_copy(update={"files": {path.name: file_digest(path) for path in folder.iterdir()}})

    def ask(*records):
        async def all_at_once():
            tier = await replace(kind, cache=None).open(spec, folder, data.book)
            asked = [Request(one["request"]) for one in records]
            try:
                return await asyncio.gather(*(tier.propose(one, data.book.match(one)) for one in asked))
            finally:
                await tier.close()

        return asyncio.run(all_at_once())

    return SimpleNamespace(result=result, spec=spec, said=said, ask=ask)


def share_right(ask, records):
    keys = [Reply.from_message(one["response"]["choices"][0]["message"]) for one in records]
    return np.mean([getattr(one, "reply", None) == key for one, key in zip(ask(*records), keys, strict=True)])


@pytest.fixture(scope="module")
def kind(tiny, tmp_path_factory):
    return EncoderKind(EncoderSettings(model=str(tiny("bert"))), cache=tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="module")
def labels(tmp_path_factory):
    return data_of(tmp_path_factory.mktemp("labels"), [one for n in range(300) for one in sorting(n)])


@pytest.fixture(scope="module")
def bookings(tmp_path_factory):
    records = [one for n in range(300) for one in (*booking(n, 1 + n % 2), *sorting(n))]
    return data_of(tmp_path_factory.mktemp("bookings"), records)


@pytest.fixture(scope="module")
def both(kind, bookings, tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tagging, "_LEAST_LESSONS", 5000)
        return fitted(kind, bookings, tmp_path_factory.mktemp("both") / "tier")


def test_each_prompt_gets_the_method_that_suits_it(both):
    assert sorted(both.spec.options["methods"].values()) == ["linear", "tagger"]
    assert share_right(both.ask, [one for n in range(300, 330) for one in sorting(n)]) >= 0.9


def test_it_copies_new_names_from_an_earlier_turn_and_counts_days_from_a_new_today(both):
    assert share_right(both.ask, [booking(n, month=7)[1] for n in range(1000, 1050)]) >= 0.9


def test_it_leaves_alone_the_turns_where_the_teacher_speaks(both):
    answers = both.ask(*(booking(n)[0] for n in range(1000, 1020)))
    assert {answer.reason for answer in answers} == {"the teacher would write its own answer"}


def test_an_answer_does_not_depend_on_its_batch_and_a_long_input_is_declined(both):
    records = [booking(1000)[1], sorting(1000)[0], booking(1001)[1]]
    (long := booking(1002)[1])["request"]["messages"][1]["content"] *= 1000
    *together, declined = both.ask(*records, long)
    for one, (alone,) in zip(together, map(both.ask, records), strict=True):
        assert (one.reply, one.confidence) == (alone.reply, pytest.approx(alone.confidence, abs=1e-4))
    assert declined == Declined("input too long")


def test_calibration_sees_answers_from_folds_that_never_learned_the_call(kind, tmp_path):
    noise = [record(request(name(n)), random.Random(-n).choice("ab")) for n in range(90)]
    data = data_of(tmp_path, noise)
    data = replace(data, train=data.train[:30], calibrate=[*data.train[30:], *data.calibrate])
    done = fitted(kind, data, tmp_path / "tier")
    held_out = np.mean([done.result.held_out[slice.id].reply == slice.output for slice, _ in data.calibrate])
    assert held_out < 0.7 < share_right(done.ask, [record(slice.request, slice.output) for slice, _ in data.calibrate])


@pytest.mark.parametrize("device", ["cpu", CUDA])
def test_fine_tuning_is_kept_where_it_does_better(kind, bookings, tmp_path, monkeypatch, device):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: device == "cuda")
    monkeypatch.setattr(tagging, "_LEAST_LESSONS", 0)
    monkeypatch.setattr(tagging, "_TRIAL_LESSONS", 10)
    monkeypatch.setattr(tagging, "_TUNING_EPOCHS", 12)
    done = fitted(kind, bookings, tmp_path / "tier")
    assert sorted(done.spec.options["methods"].values()) == ["fine-tuned", "linear"]
    assert done.spec.files["tuned.weights"] != done.spec.files["frozen.weights"]
    curve = done.result.curves["fine_tuning_loss"]
    assert curve[-1][1] < curve[0][1]
    assert share_right(done.ask, [booking(n)[1] for n in range(1000, 1050)]) >= 0.5


def test_a_second_fit_embeds_only_what_is_new_and_a_damaged_cache_is_replaced(kind, labels, tmp_path):
    kind = replace(kind, cache=tmp_path / "cache")
    first = fitted(kind, replace(labels, train=labels.train[10:]), tmp_path / "1")
    assert int(fitted(kind, labels, tmp_path / "2").said["Embedding"].split()[-3]) in range(1, 11)
    (kind.cache / "vectors.sqlite").write_bytes(b"torn" * 1000)
    next(kind.cache.glob("*/frozen.weights")).write_bytes(b"")
    assert fitted(kind, replace(labels, train=labels.train[10:]), tmp_path / "3").spec.files == first.spec.files
    with closing(sqlite3.connect(kind.cache / "vectors.sqlite")) as db:
        assert db.execute("SELECT count(*) FROM vectors").fetchone()[0] > 100


@pytest.mark.parametrize(
    ("config", "dtype", "is_traced"),
    [({}, torch.float32, False), ({}, torch.float16, False), ({"hidden_act": "relu"}, torch.float32, True)],
)
def test_the_export_gives_torchs_vectors_for_every_token_of_a_long_text(tiny, tmp_path, config, dtype, is_traced):
    source = shutil.copytree(tiny("bert"), tmp_path / "model")
    model = transformers.BertModel.from_pretrained(source, **config)
    torch.manual_seed(0)
    for weight in model.parameters():  # A new model's biases and norms would hide a mistake in them.
        weight.data += torch.randn_like(weight) / 20
    model.to(dtype).save_pretrained(source)
    base = pretrained.pin_encoder(EncoderSettings(model=str(source)), tmp_path, [])
    with mock.patch.object(Backbone, "export", autospec=True, side_effect=Backbone.export) as traced:
        folder = pretrained.exported(base, tmp_path / "cache")
    assert traced.called == is_traced
    tokenizer = open_tokenizer(folder)
    assert 3 not in tokenizer.encode("[SEP]", add_special_tokens=False).ids
    text = tuple(random.Random(0).choices(range(4, 100), k=2 * WINDOW))
    rows = TextEncoder(folder / pretrained.FROZEN, tokenizer, "").encode([text], by_token=True)[text]
    with torch.no_grad():
        states = Backbone(source).eval()(torch.tensor([[2, *text[:WINDOW], 3], [2, *text[WINDOW:], 3]]))
    assert np.allclose(rows, torch.cat([states[:, :1].mean(0), *states[:, 1:-1]]), atol=5e-3)


@pytest.mark.parametrize(
    ("texts", "model"),
    [
        (["please send me the invoice", "Book a table for Zbigniew Brzezinski"], pretrained.ENGLISH),
        (["please send me the invoice"] * 3 + ["wo ist meine rechnung"], pretrained.MULTILINGUAL),
        (["請求書を送ってください"], pretrained.MULTILINGUAL),
    ],
)
def test_the_language_of_the_log_chooses_the_model(tiny, monkeypatch, texts, model):
    monkeypatch.setattr(pretrained, "pin_model", lambda name, *_: BaseModelRef(name=name, revision="0"))
    monkeypatch.setattr(BaseModelRef, "folder", lambda self: tiny("bert"))
    assert pretrained.pin_encoder(EncoderSettings(), tiny("bert"), texts).name == model


def test_without_the_hub_the_default_steps_aside_and_a_named_model_is_an_error(labels, tiny, tmp_path, monkeypatch):
    def offline(*_, **__):
        raise OSError("no route")

    monkeypatch.setattr("huggingface_hub.snapshot_download", offline)
    assert "no route" in EncoderKind().fit(labels, tmp_path).reason
    for model in ("no/such", "./gone", str(tiny("llama"))):
        with pytest.raises(InputError, match=r"encoder\.model"):
            EncoderKind(EncoderSettings(model=model)).fit(labels, tmp_path)


def test_a_log_with_no_shape_that_it_can_build_gives_no_tier(kind, tmp_path):
    records = [record(request(name(n)), json.dumps({"summary": f"About {name(-n - 1)}"})) for n in range(60)]
    assert "no prompt's answers" in kind.fit(data_of(tmp_path, records), tmp_path).reason


def test_a_head_that_learned_single_messages_declines_a_conversation(both):
    asked = record(request("do nothing", "Yes?", "invoice invoice 5 invoice", system="Name the team."), "billing")
    assert both.ask(asked) == [Declined("input of another shape")]


def test_a_plain_bert_is_exported_without_torch(tiny, tmp_path):
    code = (
        "import sys, pathlib; from mera.tiers.encoder import fitting; root = pathlib.Path.cwd()\n"
        "fitting.exported(fitting.pin_encoder(fitting.EncoderSettings(model=sys.argv[1]), root, []), root)\n"
        "sys.exit('torch' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code, tiny("bert")], cwd=tmp_path, check=True)
