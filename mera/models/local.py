"""The student in this process. Calls that arrive together are decoded together."""

import asyncio
from dataclasses import dataclass
from pathlib import Path

from mera.models.decoding import Decoded, decode_plain, decode_tree
from mera.models.network import load_base, merge_adapter, supports_trees
from mera.models.protocol import Chat, Completion, PromptTooLongError
from mera.models.student import Limits
from mera.models.tokens import ChatTokenizer
from mera.models.tree import PrefixTree

# Every answer in a batch attends over the whole tree, so past this size a batch costs more than it shares.
_BATCH_PROMPTS, _BATCH_NODES = 48, 1024


@dataclass(frozen=True)
class _Job:
    prompt: list[int]
    result: asyncio.Future[Decoded]


class LocalModel:
    def __init__(self, base: Path, adapter: Path, limits: Limits) -> None:
        self._tokenizer = ChatTokenizer(base)
        self._network = merge_adapter(load_base(base), adapter)
        self._packs = supports_trees(self._network)
        self._limits = limits
        self._waiting: list[_Job] = []
        self._worker: asyncio.Task[None] | None = None

    async def complete(self, chat: Chat, /) -> Completion:
        prompt = self._tokenizer.prompt(chat)
        if len(prompt) > self._limits.prompt_tokens:
            raise PromptTooLongError
        job = _Job(prompt, asyncio.get_running_loop().create_future())
        self._waiting.append(job)
        if self._worker is None or self._worker.done():
            self._worker = asyncio.create_task(self._work())
        decoded = await job.result
        finished = decoded.tokens[-1] == self._tokenizer.terminator
        text = self._tokenizer.decode(decoded.tokens[:-1] if finished else decoded.tokens)
        return Completion(text, decoded.log_probability, finished, len(prompt), len(decoded.tokens))

    async def _work(self) -> None:
        while batch := self._take_batch():
            outcomes: list[Decoded] | Exception
            try:
                outcomes = await asyncio.to_thread(self._decode, [job.prompt for job in batch])
            except Exception as error:
                outcomes = error
            for index, job in enumerate(batch):
                if job.result.cancelled():
                    continue
                if isinstance(outcomes, Exception):
                    job.result.set_exception(outcomes)
                else:
                    job.result.set_result(outcomes[index])

    def _take_batch(self) -> list[_Job]:
        # Neighbours in this order share the longest prefixes.
        self._waiting = sorted((job for job in self._waiting if not job.result.done()), key=lambda job: job.prompt)
        tree, size = PrefixTree(), 0
        for job in self._waiting[: _BATCH_PROMPTS if self._packs else 1]:
            if size and len(tree) + tree.growth(job.prompt) > len(self._waiting[0].prompt) + _BATCH_NODES:
                break
            tree.add(job.prompt)
            size += 1
        batch, self._waiting = self._waiting[:size], self._waiting[size:]
        return batch

    def _decode(self, prompts: list[list[int]]) -> list[Decoded]:
        stop = (self._tokenizer.terminator, self._limits.answer_tokens)
        if self._packs:
            return decode_tree(self._network, prompts, *stop)
        return [decode_plain(self._network, prompt, *stop) for prompt in prompts]
