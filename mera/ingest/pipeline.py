"""Read trace files into the lake: all of an ingest lands or none of it, and no call lands twice."""

import gc
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial

from mera.core.chat import Reply
from mera.core.slices import Slice
from mera.core.values import counted, dumps
from mera.ingest.formats.reader import MISSHAPEN, reason_for
from mera.ingest.identity import link_of
from mera.ingest.parallel_reading import ParallelReader
from mera.ingest.reading import Reading
from mera.ingest.records import Action, Call, Feedback, Item, Refused, Rejected
from mera.ingest.responses_history import earlier_turns
from mera.ingest.rows import RowMaker, usage_or_estimate
from mera.ingest.settings import IngestSettings
from mera.ingest.sources import Source
from mera.lake.manifest import Lake
from mera.lake.signature_index import with_signatures
from mera.lake.tapes import assign_tapes
from mera.lake.writer import Writer
from mera.privacy.redaction import PrivacySettings, Redactor
from mera.signatures.tools import Frame

_SHOWN = 5
_LIST_QUARANTINE = 'sql "SELECT source, reason FROM quarantine"'


@dataclass
class Ingested:
    slices: int = 0
    """New ones."""
    tapes: int = 0
    """Those that gained a slice."""
    duplicates: int = 0
    quarantined: int = 0
    """Bad records in this input, whether or not an earlier ingest met them too."""
    problems: list[str] = field(default_factory=list)
    """The first few of those."""
    feedback: int = 0
    refused: list[str] = field(default_factory=list)
    """Files that hold no call, each with the cause."""

    @property
    def summary(self) -> str:
        return self.text("mera {}".format)

    def text(self, command: Callable[[str], str]) -> str:
        """`command` spells a command to suggest, given what follows `mera`."""
        counts = f"{counted(self.slices, 'new call')} in {counted(self.tapes, 'conversation')}"
        counts += f", {counted(self.duplicates, 'duplicate')}"
        feedback = f", {counted(self.feedback, 'piece')} of feedback" if self.feedback else ""
        lines = [f"{counts}, {self.quarantined:,} quarantined{feedback}."]
        if not (self.slices or self.duplicates or self.quarantined or self.feedback):
            lines.append("The input holds no model call. For spans, check that your tracer records model calls.")
        lines += [f"{problem}. Kept in quarantine." for problem in dict.fromkeys(self.problems)]
        if self.problems:
            lines.append(f"To list them all: {command(_LIST_QUARANTINE)}")
        lines += [f"Skipped {refusal}." for refusal in self.refused[:_SHOWN]]
        if len(self.refused) > _SHOWN:
            lines.append(f"Skipped {len(self.refused) - _SHOWN:,} more files; --json lists them.")
        return "\n".join(lines)


def ingest(
    lake: Lake,
    sources: Sequence[Source],
    settings: IngestSettings = IngestSettings(),  # noqa: B008
    privacy: PrivacySettings = PrivacySettings(),  # noqa: B008
) -> Ingested:
    key = lake.redaction_key()
    rows = RowMaker(Redactor(key, privacy.kinds))
    with lake.writing() as head, rare_collections():
        with Writer(head, lake.gate_share) as writer:
            with ParallelReader(writer, settings, key, privacy.kinds) as parallel:
                result = _write(Reading(settings, parallel).read(sources, partial(earlier_turns, head)), rows, writer)
            snapshot = writer.finish(rows.redactor.used | parallel.redacted)
        result.slices, result.tapes, result.duplicates = writer.slices, writer.tapes, writer.duplicates
        if snapshot != head:
            lake.commit((with_signatures(snapshot) if result.slices else snapshot).compacted())
    return result


def _write(items: Iterable[Item], rows: RowMaker, writer: Writer) -> Ingested:
    result = Ingested()
    for item in items:
        if isinstance(item, Call):
            try:
                writer.add_call(*rows.linked(item))
                continue
            except MISSHAPEN as error:
                item = Rejected(item.origin, reason_for(error), dumps([item.request.body, item.output]))
        if isinstance(item, Rejected):
            writer.add("quarantine", row := rows.rejected(item))
            result.quarantined += 1
            if len(result.problems) < _SHOWN:
                result.problems.append(f"{row['source']}: {row['reason'].rstrip('.')}")
        elif isinstance(item, Feedback):
            writer.add("feedback", rows.feedback(item))
            result.feedback += 1
        elif isinstance(item, Action):
            writer.add("actions", rows.action(item))
        else:
            result.refused.append(f"{item.source}: {item.reason}")
    return result


@contextmanager
def rare_collections() -> Iterator[None]:
    """Parsed JSON has no cycles, and searching it for them would take a third of an ingest's time."""
    thresholds = gc.get_threshold()
    gc.set_threshold(1_000_000)
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)


def read_slices(sources: Sequence[Source], settings: IngestSettings) -> tuple[list[Slice], list[str]]:
    """Slices straight from files, stored nowhere and so not redacted, and what couldn't be read.

    They have tapes, but no signature yet.
    """
    calls, problems = {}, []
    for item in Reading(settings).read(sources):
        if isinstance(item, Call):
            link = link_of(item, frame := Frame.of(item.request))
            calls[link.id] = (link, item, usage_or_estimate(item, frame))
        elif isinstance(item, Rejected | Refused):
            problems.append(f"{item.source if isinstance(item, Refused) else item.origin.source}: {item.reason}")
    assign_tapes([], [link for link, _, _ in calls.values()])
    slices = [
        Slice(link.id, str(link.tape_id), "", c.request, Reply.from_message(c.output), usage, c.defect, model=c.model)
        for link, c, usage in calls.values()
    ]
    return slices, problems
