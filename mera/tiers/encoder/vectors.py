"""The exported text encoder on ONNX Runtime, and the caches of its vectors."""

import hashlib
import sqlite3
import time
from array import array
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from tokenizers import Tokenizer

from mera.core.private import FILE_MODE, make_folders
from mera.models.sessions import open_session

Tokens = tuple[int, ...]
Vectors = NDArray[np.float16]
"""A text's vector, and then one for each token where those are wanted. Caches hold half precision, so all do."""
TOKENIZER_FILE = "tokenizer.json"
WINDOW = 126
"""The tokens that are encoded together. A longer text takes several windows, so none of it is cut."""
_BATCH_TOKENS = 1024
_REMEMBERED_ROWS = 32_768
_CACHE_DAYS = 30


def open_tokenizer(folder: Path) -> Tokenizer:
    tokenizer = Tokenizer.from_file(str(folder / TOKENIZER_FILE))
    tokenizer.no_padding()
    tokenizer.no_truncation()
    tokenizer.encode_special_tokens = True  # A user who writes [SEP] has written text.
    return tokenizer


def frame_of(tokenizer: Tokenizer) -> tuple[int, int]:
    """The tokens that the model expects before and after a text."""
    first, last = tokenizer.encode("").ids
    return first, last


def windows_of(tokens: Tokens) -> list[Tokens]:
    """Of about equal length."""
    size = -(-len(tokens) // -(-len(tokens) // WINDOW))
    return [tokens[start : start + size] for start in range(0, len(tokens), size)]


class TextEncoder:
    """For one thread at a time."""

    def __init__(self, path: Path, tokenizer: Tokenizer, name: str, cache: Path | None = None) -> None:
        """`name` must change with the weights."""
        self._session, self._frame = open_session(path), frame_of(tokenizer)
        self._cache = VectorCache(cache, name) if cache else None
        self._recent: dict[tuple[Tokens, bool], Vectors] = {}
        self._recent_rows = 0
        self.width: int = self._session.get_outputs()[0].shape[-1]
        self.encoded = 0
        """How many texts it has run the model on."""

    def encode(
        self, texts: Iterable[Tokens], *, by_token: bool, tell: Callable[[float], None] = lambda done: None
    ) -> dict[Tokens, Vectors]:
        wanted = dict.fromkeys(text for text in texts if text)
        found = {text: self._recent[text, by_token] for text in wanted if (text, by_token) in self._recent}
        if self._cache:
            found |= self._cache.read([text for text in wanted if text not in found], by_token, self.width)
        new = self._run([text for text in wanted if text not in found], by_token, tell)
        if self._cache:
            self._cache.write(new, by_token)
        self.encoded += len(new)
        self._remember(found | new, by_token)
        return found | new

    def _remember(self, vectors: dict[Tokens, Vectors], by_token: bool) -> None:
        """A conversation's next call repeats all of its messages."""
        for text, rows in vectors.items():
            self._recent_rows += len(rows) * (self._recent.pop((text, by_token), None) is None)
            self._recent[text, by_token] = rows
            while self._recent_rows > _REMEMBERED_ROWS:
                self._recent_rows -= len(self._recent.pop(next(iter(self._recent))))

    def _run(self, texts: Sequence[Tokens], by_token: bool, tell: Callable[[float], None]) -> dict[Tokens, Vectors]:
        # Windows of one length need no padding, so a vector does not depend on its company.
        by_length: dict[int, list[Tokens]] = defaultdict(list)
        for window in dict.fromkeys(window for text in texts for window in windows_of(text)):
            by_length[len(window)].append(window)
        (first, last), total, done = self._frame, sum(size * len(some) for size, some in by_length.items()), 0
        rows: dict[Tokens, Vectors] = {}
        for size, windows in by_length.items():
            step = _BATCH_TOKENS // (size + 2)
            for batch in (windows[start : start + step] for start in range(0, len(windows), step)):
                (states,) = self._session.run(None, {"tokens": np.array([(first, *one, last) for one in batch])})
                kept = states[:, : 1 + size * by_token]
                rows.update((window, one.astype(np.float16)) for window, one in zip(batch, kept, strict=True))
                tell((done := done + size * len(batch)) / total)
        return {text: _joined([rows[window] for window in windows_of(text)]) for text in texts}


def _joined(windows: Sequence[Vectors]) -> Vectors:
    if len(windows) == 1:
        return windows[0]
    whole = np.mean([window[:1] for window in windows], axis=0, dtype=np.float32).astype(np.float16)
    return np.concatenate([whole, *(window[1:] for window in windows)])


class VectorCache:
    """On disk, by a hash of the model and the tokens. Whatever goes wrong with it, vectors are computed again."""

    def __init__(self, folder: Path, model: str) -> None:
        self._path, self._model = folder / "vectors.sqlite", model.encode()

    def read(self, texts: Sequence[Tokens], by_token: bool, width: int) -> dict[Tokens, Vectors]:
        found = {}
        with suppress(sqlite3.Error, OSError), self._opened() as db:
            for text in texts:
                key = self._key(text, by_token)
                row = db.execute("SELECT rows FROM vectors WHERE key = ?", [key]).fetchone()
                if row and len(row[0]) == 2 * width * (1 + len(text) * by_token):
                    found[text] = np.frombuffer(row[0], np.float16).reshape(-1, width)
                    db.execute("UPDATE uses SET day = ? WHERE key = ?", [_day(), key])
        return found

    def write(self, vectors: dict[Tokens, Vectors], by_token: bool) -> None:
        keyed = {self._key(text, by_token): rows for text, rows in vectors.items()}
        with suppress(sqlite3.Error, OSError), self._opened() as db:
            db.executemany("INSERT OR REPLACE INTO vectors VALUES (?, ?)", ((k, v.tobytes()) for k, v in keyed.items()))
            db.executemany("INSERT OR REPLACE INTO uses VALUES (?, ?)", ((key, _day()) for key in keyed))
            stale = [_day() - _CACHE_DAYS]
            db.execute("DELETE FROM vectors WHERE key IN (SELECT key FROM uses WHERE day < ?)", stale)
            db.execute("DELETE FROM uses WHERE day < ?", stale)

    def _key(self, text: Tokens, by_token: bool) -> bytes:
        return hashlib.sha256(self._model + bytes([by_token]) + array("q", text).tobytes()).digest()[:16]

    @contextmanager
    def _opened(self) -> Iterator[sqlite3.Connection]:
        make_folders(self._path.parent)
        self._path.touch(FILE_MODE)
        try:
            with closing(sqlite3.connect(self._path)) as db, db:
                db.executescript(
                    "CREATE TABLE IF NOT EXISTS vectors (key BLOB PRIMARY KEY, rows BLOB);"
                    "CREATE TABLE IF NOT EXISTS uses (key BLOB PRIMARY KEY, day INTEGER) WITHOUT ROWID;"
                    "CREATE INDEX IF NOT EXISTS by_day ON uses (day);"
                )
                yield db
        except sqlite3.DatabaseError as error:
            if not isinstance(error, sqlite3.OperationalError):  # It is damaged, and not only busy or out of room.
                self._path.unlink(missing_ok=True)
            raise


def _day() -> int:
    return int(time.time() // 86_400)
