"""A load generator and an upstream that are cheap enough to leave the cores to the proxy between them.

`python -m benchmarks.load PORT` runs the upstream.
"""

import asyncio
import re
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import count
from typing import Any

import orjson
import uvloop

from mera.demo.traffic import generate

KEY = "sk-benchmark-1234"
CHUNKS = 20
_LENGTH = re.compile(rb"(?i)\r\ncontent-length: *(\d+)")
_HEAD = {"id": "chatcmpl-@", "created": 1, "model": "teacher"}
_USAGE = {"prompt_tokens": 900, "completion_tokens": CHUNKS, "total_tokens": 900 + CHUNKS}
_numbers = count()


def _answer() -> bytes:
    choice = {"index": 0, "message": {"role": "assistant", "content": "word " * CHUNKS}, "finish_reason": "stop"}
    return orjson.dumps(_HEAD | {"object": "chat.completion", "choices": [choice], "usage": _USAGE})


def _events() -> bytes:
    deltas = [
        ({"role": "assistant", "content": "word "}, None),
        *[({"content": "word "}, None)] * (CHUNKS - 1),
        ({}, "stop"),
    ]
    head = _HEAD | {"object": "chat.completion.chunk"}
    chunks = (head | {"choices": [{"index": 0, "delta": delta, "finish_reason": end}]} for delta, end in deltas)
    return b"".join(b"data: %b\n\n" % orjson.dumps(chunk) for chunk in chunks) + b"data: [DONE]\n\n"


class _Messages(asyncio.Protocol):
    """Calls `whole` with each HTTP message."""

    def connection_made(self, transport: Any) -> None:
        self.transport, self._data = transport, b""

    def data_received(self, data: bytes) -> None:
        self._data += data
        head, found, body = self._data.partition(b"\r\n\r\n")
        length = found and _LENGTH.search(head)
        if len(body) >= int(length[1]) if length else body.endswith(b"0\r\n\r\n"):
            self._data = b""
            self.whole(head, body)

    def whole(self, head: bytes, body: bytes) -> None:
        raise NotImplementedError


class _Upstream(_Messages):
    answer, events = _answer(), _events()

    def whole(self, head: bytes, body: bytes) -> None:
        streams = b'"stream":true' in body or b'"stream": true' in body
        kind, text = (b"text/event-stream", self.events) if streams else (b"application/json", self.answer)
        text = text.replace(b"@", b"%024d" % next(_numbers))
        self.transport.write(
            b"HTTP/1.1 200 OK\r\ncontent-type: %b\r\ncontent-length: %d\r\n\r\n%b" % (kind, len(text), text)
        )


@dataclass
class Result:
    latencies: list[float] = field(default_factory=list)
    failed: int = 0
    seconds: float = 0

    @property
    def per_second(self) -> float:
        return len(self.latencies) / self.seconds

    def milliseconds(self, quantile: float) -> float:
        return sorted(self.latencies)[int(quantile * (len(self.latencies) - 1))] * 1000


class _Client(_Messages):
    def __init__(self, next_request: Callable[[], bytes | None], result: Result, on_reply: Any) -> None:
        self.done = asyncio.get_running_loop().create_future()
        self._next_request, self._result, self._on_reply = next_request, result, on_reply

    def send(self) -> None:
        if request := self._next_request():
            self._sent = time.perf_counter()
            self.transport.write(request)
        else:
            self.done.set_result(None)
            self.transport.close()

    def whole(self, head: bytes, body: bytes) -> None:
        if head.startswith(b"HTTP/1.1 200") and (b"[DONE]" in body or b'"choices"' in body[:200]):
            self._result.latencies.append(time.perf_counter() - self._sent)
            self._on_reply(head)
        else:
            self._result.failed += 1
        self.send()

    def connection_lost(self, error: Exception | None) -> None:
        if not self.done.done():
            self._result.failed += 1
            self.done.set_result(None)


def help_desk_request(stream: bool) -> bytes:
    """About 4 KB: the demo's instructions and tools, with a long message. `@@` is replaced by a serial number."""
    body = next(generate(1))["request"] | {"model": "teacher", "stream": stream}
    body["messages"][-1]["content"] += " Ticket @@." + " It has been a while, and I would like to know more." * 38
    return orjson.dumps(body)


def run_load(
    port: int,
    body: bytes,
    connections: int,
    *,
    seconds: float = 1e9,
    requests: int = 10**9,
    on_reply: Callable[[bytes], object] = len,
) -> Result:
    """Each connection sends its next request when the last has been answered."""
    result, sent, started = Result(), count(), time.perf_counter()
    head = (
        b"POST /v1/chat/completions HTTP/1.1\r\nHost: 127.0.0.1\r\nContent-Type: application/json\r\n"
        b"Authorization: Bearer %b\r\nContent-Length: %%d\r\n\r\n%%b" % KEY.encode()
    )

    def next_request() -> bytes | None:
        if next(sent) >= requests or time.perf_counter() - started > seconds:
            return None
        text = body.replace(b"@@", b"%d" % next(_numbers))
        return head % (len(text), text)

    async def one() -> None:
        loop = asyncio.get_running_loop()
        _, client = await loop.create_connection(lambda: _Client(next_request, result, on_reply), "127.0.0.1", port)
        client.send()
        await client.done

    async def every() -> None:
        await asyncio.gather(*(one() for _ in range(connections)))

    uvloop.run(every())
    result.seconds = time.perf_counter() - started
    return result


async def _serve(port: int) -> None:
    await (await asyncio.get_running_loop().create_server(_Upstream, "127.0.0.1", port, backlog=1024)).serve_forever()


if __name__ == "__main__":
    uvloop.run(_serve(int(sys.argv[1])))
