"""Tiny students with an adapter and a state, for the tests of the back ends."""

import asyncio
import functools
from dataclasses import dataclass
from pathlib import Path

import pytest

from mera.models.pinning import Limits, StudentSettings, pin_student
from mera.models.prompts import render
from mera.runtime.state import State, save_state
from mera.skills.book import SkillBook
from mera.tiers.decoder.adapter import hash_adapter
from mera.tiers.decoder.backends.settings import RemoteSettings
from mera.tiers.decoder.tier import DecoderBackend, decoder_spec, unpack
from mera.tiers.protocol import TierSpec
from tests.helpers import files_of, request

LIMITS = Limits(prompt_tokens=200, answer_tokens=16)
# Characters of several bytes span tokens, which llama.cpp reports differently.
ANSWERS = {"where is A1?": "find order", "say hi": "héllo €", "hi<|im_end|>": "no", "more": "and more " * 12}
CHATS = [render(request(text), "Be brief.", ()) for text in ANSWERS]


@dataclass(frozen=True)
class Student:
    base: Path
    adapter: Path
    spec: TierSpec

    @property
    def probe(self):
        return unpack(self.spec)[1].probe

    def save(self, states):
        return save_state(files_of(State(skillbook=SkillBook(skills={}), tiers=(self.spec,)), self.adapter), states)

    def connect(self, url=None, **settings):
        return asyncio.run(DecoderBackend(RemoteSettings(url=url, **settings)).connect(self.spec, self.adapter))

    def answers(self, url=None, **settings):
        model = self.connect(url, **settings)
        try:
            return complete(model, CHATS)
        finally:
            asyncio.run(model.close())

    def changed(self, **changes):
        kept = {"base": self.spec.base, "backend": self.spec.backend, "files": self.spec.files, "probe": self.probe}
        return Student(self.base, self.adapter, decoder_spec(limits=LIMITS, **kept | changes))


@functools.cache
def student(base, *, seed=0, epochs=30, learning_rate=2e-3):
    from mera.models.tokens import ChatTokenizer
    from mera.models.weights import backend_name
    from mera.tiers.decoder.train.settings import TrainSettings
    from mera.tiers.decoder.train.sft import train_adapter
    from mera.tiers.decoder.train.tokenized import Example

    tokenizer, adapter = ChatTokenizer(base), base.with_name(f"{base.name}-{seed}-{epochs}-{learning_rate}")
    pairs = zip(CHATS, ANSWERS.values(), strict=True)
    examples = [Example(text, tokenizer.prompt(chat), tokenizer.answer(text)) for chat, text in pairs]
    done = train_adapter(base, examples, TrainSettings(learning_rate=learning_rate, epochs=epochs, seed=seed), adapter)
    pinned = pin_student(StudentSettings(model=str(base)), base)
    spec = decoder_spec(pinned, LIMITS, backend_name(), hash_adapter(adapter), done.probe)
    return Student(base, adapter, TierSpec.model_validate_json(spec.model_dump_json()))


def complete(model, chats):
    async def together():
        return await asyncio.gather(*map(model.complete, chats))

    return asyncio.run(together())


def assert_same(got, expected, tolerance):
    assert [(c.text, c.finished, c.input_tokens, c.output_tokens) for c in got] == [
        (c.text, c.finished, c.input_tokens, c.output_tokens) for c in expected
    ]
    assert [c.confidence for c in got] == pytest.approx([c.confidence for c in expected], abs=tolerance)
