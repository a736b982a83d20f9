"""The student in this process."""

from functools import lru_cache, partial
from pathlib import Path

import torch

from mera.core.processes import return_freed_memory
from mera.models.pinning import Limits
from mera.models.prompts import fixed_parts
from mera.models.protocol import Chat, Completion
from mera.models.threads import dismiss_helpers
from mera.models.tokens import ChatTokenizer
from mera.models.weights import backend_name, load_base
from mera.tiers.decoder.adapter import Probe, check_probe, probe_prompts
from mera.tiers.decoder.engine.adapting import merge_adapter, read_probe
from mera.tiers.decoder.engine.batching import Engine, batch_for
from mera.tiers.decoder.engine.drafts import Form
from mera.tiers.decoder.engine.fused import FusedTrees
from mera.tiers.decoder.engine.passes import in_int8, trees_for

_FORM_CHARS = 100


class LocalModel:
    """`backend` is the one that the state was judged on. If that is int8, so is this, on any CPU."""

    def __init__(
        self, base: Path, adapter: Path | None, limits: Limits, probe: Probe | None = None, backend: str = ""
    ) -> None:
        self.backend = backend_name()
        self._tokenizer = ChatTokenizer(base)
        self._limits = limits
        network = load_base(base)
        if adapter:  # Only the report's untrained arms have none.
            prompts = probe.prompts if probe else probe_prompts(self._tokenizer)
            bare = read_probe(network, prompts)
            network = merge_adapter(network, adapter)
            seen = Probe(prompts=prompts, bare=bare, adapted=read_probe(network, prompts))
            check_probe(probe, seen, adapter, self.backend)
        if isinstance(trees := trees_for(network), FusedTrees):
            is_int8 = backend == backend_name(torch.int8)
            if is_int8 and (rounded := in_int8(network, probe_prompts(self._tokenizer)[0])):
                trees, self.backend = rounded, backend
            else:
                trees.pack()
        dismiss_helpers()
        self._engine = Engine(batch_for(network, trees), self._tokenizer.terminator, limits.answer_tokens)
        del network  # In int8 the engine needs only its embeddings.
        return_freed_memory()
        self._forms = lru_cache(256)(partial(_forms, self._tokenizer))

    async def complete(self, chat: Chat, /) -> Completion:
        prompt = self._tokenizer.prompt_within(chat, self._limits.prompt_tokens)
        forms = self._forms(fixed_parts(chat[0].request)) if chat[0].request else []
        return self._tokenizer.completion(prompt, await self._engine.decode(prompt, forms))

    async def close(self) -> None:
        await self._engine.close()


def _forms(tokenizer: ChatTokenizer, parts: tuple[tuple[str, tuple[str, ...]], ...]) -> list[Form]:
    def encode(text: str) -> list[int]:
        return tokenizer.encode(text[:_FORM_CHARS])

    forms = (Form(encode(opening), tuple(map(encode, fields))) for opening, fields in parts)
    return sorted(forms, key=lambda form: -len(form.opening))  # One name may be the start of another.
