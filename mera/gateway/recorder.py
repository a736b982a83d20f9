"""Write to the journal, redacted. A failure here never fails a call, and is never quiet."""

import logging
import time
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import orjson

from mera.core.values import Json
from mera.gateway.metrics import Metrics
from mera.ingest.formats.spans import rename_sessions
from mera.ingest.journal_import import own_id
from mera.lake.journal import FORMAT_VERSION, JournalWriter
from mera.lake.tapes import hidden
from mera.privacy.detection import Screen, detector
from mera.privacy.redaction import Redactor
from mera.workload.folder import Workload

logger = logging.getLogger(__name__)
_REPEAT_SECONDS = 10


class Recorder:
    def __init__(self, workload: Workload, keys: Sequence[bytes], metrics: Metrics, *, may_wait: bool = False) -> None:
        """Unless it `may_wait` for S3, the supervisor fetches the redaction key for it."""
        self._workload, self._metrics, self._may_wait = workload, metrics, may_wait
        self._journal = JournalWriter(workload.journal)
        self._may_change = detector(workload.settings.privacy.kinds)
        self._screen = Screen(workload.settings.privacy.kinds)
        # As JSON spells them. A short one is a placeholder such as "none", and would blank ordinary words.
        self._keys = [orjson.dumps(key.decode(errors="replace"))[1:-1] for key in keys if len(key) >= 8]
        self._warned = 0.0

    def record(self, kind: str, id: str, started: float, tape: str | None, **parts: Any) -> bool:
        """`parts` are the `request`, and for a call its `response` and `facts`."""
        head = {
            "format_version": FORMAT_VERSION,
            "kind": kind,
            "id": id,
            "time": started,
            "tape": tape and hidden(tape),
            "redacted": [],
        }
        try:
            self._journal.append(self._as_it_is(head, parts) or self._redacted(head, parts))
        except Exception as error:
            self._metrics.count("unrecorded")
            self._metrics.set("not_recording", 1)
            if time.monotonic() > self._warned:
                self._warned = time.monotonic() + _REPEAT_SECONDS
                logger.error("NOT RECORDING: %s. Calls are still answered, and are lost to the lake.", error)
            return False
        if self._warned:
            self._warned = 0
            self._metrics.set("not_recording", 0)
            logger.warning("Recording again.")
        return True

    def rotate(self) -> None:
        self._journal.close()

    @cached_property
    def _redaction_key(self) -> bytes:
        lake = self._workload.lake
        return lake.key_path.read_bytes() if lake.store.is_remote and not self._may_wait else lake.redaction_key()

    def _as_it_is(self, head: Json, parts: Json) -> bytes | None:
        """None if it may hold something to redact."""
        said = parts["request"].copy()
        tools = orjson.dumps(said.pop("tools")) if said.get("tools") else b""
        request, response = orjson.dumps(said), orjson.dumps(parts.get("response"))
        # The facts' names are our own, and `key_chance` reads as the name of a secret.
        facts = orjson.dumps([*parts.get("facts", {}).values()])
        if self._screen.in_repeated(tools) or self._screen.in_call(b"\n".join((request, response, facts))):
            return None
        if tools:
            request = b'%b%b"tools":%b}' % (request[:-1], b"," if said else b"", tools)
        written = {"request": orjson.Fragment(request), "response": orjson.Fragment(response)}
        line = orjson.dumps(head | parts | written, option=orjson.OPT_APPEND_NEWLINE)
        return None if any(key in line for key in self._keys) else line

    def _redacted(self, head: Json, parts: Json) -> bytes:
        redactor = Redactor(self._redaction_key, self._workload.settings.privacy.kinds)
        request = parts["request"]
        if head["kind"] == "spans":  # A stand-in for a tape's name would be another tape.
            rename_sessions(request, lambda name: hidden(name) if self._may_change(orjson.dumps(name)) else name)
        said = {key: value for key, value in request.items() if key != "tools"}
        pieces = (said, parts.get("response"), parts.get("facts"), request.get("tools"))
        texts = [self._without_keys(orjson.dumps(piece)) for piece in pieces]
        said, response, facts, tools = map(orjson.loads, redactor.redact(texts, apart=2))
        fields = {"request": said | ({"tools": tools} if tools else {}), "response": response, "facts": facts}
        if facts:  # The agent's own log of this call will be named before it is redacted.
            facts["alias"] = own_id(request, parts["response"], head["time"])
        return orjson.dumps(head | fields | {"redacted": sorted(redactor.used)}, option=orjson.OPT_APPEND_NEWLINE)

    def _without_keys(self, text: bytes) -> str:
        for key in self._keys:
            text = text.replace(key, b"[key]")
        return text.decode()
