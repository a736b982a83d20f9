"""Pass a large value to another process through shared memory. A pipe would take it 64 KB at a time."""

import pickle
from dataclasses import dataclass
from multiprocessing.context import BaseContext
from typing import Generic, TypeVar, cast

import pyarrow as pa

T = TypeVar("T")


@dataclass(frozen=True)
class Letter(Generic[T]):
    """Small enough for a pipe, unless its value did not fit the box."""

    box: int
    size: int = 0
    value: T | None = None


class Mailboxes:
    """A process gets them as it starts. A box may be used again once its letter has been opened."""

    def __init__(self, context: BaseContext, count: int, size: int) -> None:
        self._boxes = [context.RawArray("B", size) for _ in range(count)]

    def post(self, box: int, value: T) -> Letter[T]:
        writer = pa.FixedSizeBufferWriter(pa.py_buffer(self._boxes[box]))
        try:
            pickle.dump(value, writer, pickle.HIGHEST_PROTOCOL)
        except OSError:
            return Letter(box, value=value)
        return Letter(box, writer.tell())

    def open(self, letter: Letter[T]) -> T:
        return cast(
            T, pickle.loads(memoryview(self._boxes[letter.box])[: letter.size]) if letter.size else letter.value
        )
