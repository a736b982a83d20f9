"""The decoder as a tier: how a state stores it, how it is loaded, and what it proposes."""

import asyncio
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from mera.core.chat import Request
from mera.core.errors import BrokenStateError, InputError, NewerFormatError
from mera.core.slices import Usage
from mera.core.stored import Record
from mera.models.pinning import BaseModelRef, Limits
from mera.models.prompts import RENDERING, read_answer
from mera.models.protocol import PromptTooLongError, ServingModel
from mera.signatures.matching import Match
from mera.skills.book import SkillBook
from mera.tiers.decoder.adapter import Probe
from mera.tiers.decoder.backends.cache import CachedModel
from mera.tiers.decoder.backends.settings import RemoteSettings
from mera.tiers.protocol import DECODER, Declined, Proposal, Tier, TierBackend, TierSpec


class DecoderOptions(Record, frozen=True):
    limits: Limits
    probe: Probe | None = None
    """What training saw."""
    rendering: int = RENDERING
    decoding: Literal["greedy"] = "greedy"


def decoder_spec(
    base: BaseModelRef, limits: Limits, backend: str, files: dict[str, str], probe: Probe | None = None
) -> TierSpec:
    options = DecoderOptions(limits=limits, probe=probe).model_dump(mode="json")
    return TierSpec(name=DECODER, base=base, backend=backend, files=files, options=options)


def unpack(spec: TierSpec) -> tuple[BaseModelRef, DecoderOptions]:
    options = DecoderOptions.model_validate(spec.options)
    if options.rendering != RENDERING:
        raise NewerFormatError(f"The state renders prompts in form {options.rendering}. Upgrade mera-ops.")
    assert spec.base
    return spec.base, options


def retrained(spec: TierSpec, files: dict[str, str], probe: Probe | None) -> TierSpec:
    base, options = unpack(spec)
    return decoder_spec(base, options.limits, spec.backend, files, probe)


def load_model(spec: TierSpec, adapter: Path) -> ServingModel:
    """In this process, verified and probed."""
    from mera.tiers.decoder.backends.local import LocalModel

    base, options = unpack(spec)
    spec.verify(adapter)
    return LocalModel(base.folder(), adapter, options.limits, options.probe, spec.backend)


class Decoder(Tier):
    def __init__(self, book: SkillBook, model: ServingModel) -> None:
        self._book, self.model, self.backend = book, model, model.backend

    async def propose(self, request: Request, match: Match) -> Proposal | Declined:
        try:
            completion = await self.model.complete(self._book.prompt(request, match))
        except PromptTooLongError:
            return Declined("prompt too long")
        usage = Usage(completion.input_tokens, completion.output_tokens)
        if not completion.finished:
            return Declined("answer too long", usage)
        if (reply := read_answer(request, completion.text)) is None:
            return Declined("answer unreadable", usage)
        return Proposal(reply, completion.confidence, usage)

    async def close(self) -> None:
        await self.model.close()


@dataclass
class DecoderBackend(TierBackend):
    """On the remote server if there is one, and else in this process."""

    remote: RemoteSettings = field(default_factory=RemoteSettings)
    cache: Path | None = None
    """Where its answers are kept from one replay to the next."""

    async def open(self, spec: TierSpec, folder: Path, book: SkillBook) -> Tier:
        try:
            model = await self.connect(spec, folder)
        except InputError as error:  # The base model is missing or unreadable.
            raise BrokenStateError(str(error)) from error
        return Decoder(book, CachedModel(model, spec, self.cache) if self.cache else model)

    async def connect(self, spec: TierSpec, adapter: Path) -> ServingModel:
        if not self.remote.url:
            return await asyncio.to_thread(load_model, spec, adapter)
        from mera.tiers.decoder.backends.remote import RemoteModel

        base, options = unpack(spec)
        model = await asyncio.to_thread(
            lambda: RemoteModel(base.tokenizer_folder(), adapter, options.limits, options.probe, self.remote)
        )
        return await model.open()
