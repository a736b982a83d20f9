"""When a gateway looks at edited prompts."""

import logging
import multiprocessing
import os
import sys
import time
from pathlib import Path

from mera.core.errors import MeraError
from mera.core.processes import end_with_parent
from mera.gateway.worker import log_to_stderr
from mera.lake.queries import open_tables
from mera.release.edit_proof import follow_edits
from mera.release.live import LiveRecord
from mera.runtime.attempts import UNKNOWN
from mera.workload.folder import Workload

logger = logging.getLogger(__name__)
_LEAST_UNKNOWN, _EDITS_IDLE_SECONDS = 20, 600
_EDITS_REST = 9
"""Times as long as the last look at edited prompts took, so that they get at most a tenth of a core."""


class EditFollower:
    """Mining the lake and running the champion take a process of their own, which gives its memory back."""

    def __init__(self, workload: Workload) -> None:
        self._workload, self._seen, self._rests_until, self._has_failed = workload, (0, 0), 0.0, False
        self._counted: tuple[set[tuple[str, str]], int] = set(), 0

    def __call__(self) -> None:
        champion, started = LiveRecord(self._workload.store).read().champion, time.monotonic()
        if champion and started > self._rests_until:
            unknown = self.unknown_calls()
            # Now and then without new calls too, since a conversation counts only once it has been quiet.
            is_due = (champion.version, unknown) != self._seen or started > self._rests_until + _EDITS_IDLE_SECONDS
            if unknown >= _LEAST_UNKNOWN and is_due:
                context = multiprocessing.get_context("spawn")
                (process := context.Process(target=_follow_edits, args=(self._workload.root,), daemon=True)).start()
                process.join()
                self._seen, self._has_failed = (champion.version, unknown), process.exitcode != 0
                self._rests_until = time.monotonic() + _EDITS_REST * (time.monotonic() - started)
        if champion and self._has_failed:
            raise MeraError("`mera canary check` gives the cause")

    def unknown_calls(self) -> int:
        """Only the files that are new since the last count are read, unless one has gone or changed."""
        lake, (counted, unknown) = self._workload.lake, self._counted
        head = lake.stored_head()
        if (files := {(name, head.manifest.edition) for name in head.manifest.files.get("calls", ())}) != counted:
            if not counted <= files:
                counted, unknown = set(), 0
            new = lake.fetched(head).noting(files={"calls": tuple(name for name, _ in files - counted)})
            with open_tables(new) as db:
                unknown += db.execute("SELECT count(*) FROM _calls WHERE reason = ?", [UNKNOWN]).fetchall()[0][0]
            self._counted = files, unknown
        return unknown


def _follow_edits(root: Path) -> None:
    end_with_parent()
    os.nice(10)
    log_to_stderr()
    try:
        for text in follow_edits(Workload.open(root)):
            logger.info("%s", text)
    except MeraError as error:
        sys.exit(str(error))
