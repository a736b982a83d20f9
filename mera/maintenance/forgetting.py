"""Forget calls, and find the states that learned from them."""

import shutil
from collections.abc import Set
from contextlib import closing
from dataclasses import dataclass

from mera.core.artifacts import ARTIFACTS, Artifact
from mera.core.errors import InputError
from mera.core.stored import Document
from mera.cycle.checkpoint import discard_unfinished
from mera.lake.forget import Selection, forget
from mera.lake.manifest import Snapshot
from mera.lake.queries import connect
from mera.lake.response_store import ResponseStore
from mera.release.artifacts import stored_versions
from mera.release.versions import open_registry
from mera.storage.store import SET_ASIDE, Store
from mera.teacher.budget import cache_in, clear_cache
from mera.workload.folder import Workload
from mera.workload.runs import forget_causes

_ERASED = "SELECT id FROM _links ANTI JOIN _calls USING (id) WHERE id IN (SELECT unnest(?::VARCHAR[]))"


@dataclass(frozen=True)
class TrainedState:
    version: int | None
    content_hash: str
    aliases: list[str]
    certain: bool
    """False for a state with no record of what it learned from."""
    of: Artifact = "cascade"


@dataclass(frozen=True)
class Forgetting:
    slices: int
    tapes: int
    quarantined: int
    feedback: int
    states: list[TrainedState]
    dry_run: bool


class _Seen(Document, frozen=True):
    edition: str = ""


def forget_in(workload: Workload, selection: Selection, *, dry_run: bool) -> Forgetting:
    if former := workload.former_lake:
        raise InputError(f"{former} is from before services.store was set, and may hold the calls. Delete it first.")
    # A running cycle has the calls in memory, and would train on them after they were gone.
    with workload.lock("cycle", wait=False):
        workload.absorb(open_too=True)
        found = forget(workload.lake, selection, dry_run=True)
        if found.unknown:
            raise InputError(
                f"There is no conversation {found.unknown[0]!r}, so nothing was removed. "
                "`mera tape list` shows the conversations and their ids."
            )
        # First: with MLflow down, the list would be lost for good.
        states = [state for artifact in ARTIFACTS for state in _trained_on(workload, artifact, found.slice_ids)]
        if not dry_run:
            discard_unfinished(workload)  # Its exemplars and its adapter may hold the calls.
            if found.slice_ids or found.quarantined:
                _empty_caches(workload)
                forget_causes(workload.store)
            for store in (workload.store, Store(workload.local)):  # A damaged file can't be edited, and may hold them.
                store.remove(store.root / SET_ASIDE)
            workload.mistakes.forget(found.slice_ids)
            with closing(ResponseStore(workload.local)) as responses:
                responses.forget(found.slice_ids | found.quarantined_calls)
            found = forget(workload.lake, selection)
    return Forgetting(len(found.slice_ids), found.tapes, found.quarantined, found.feedback, states, dry_run)


def follow_erasures(workload: Workload, head: Snapshot) -> None:
    """Empty this machine's caches if another has forgotten calls since they were last emptied."""
    here, path = Store(workload.local), workload.local / "edition.json"
    if workload.store.is_remote and (here.load(_Seen, path) or _Seen()).edition != head.manifest.edition:
        _empty_caches(workload)
        with closing(ResponseStore(workload.local)) as responses, connect(head) as db:
            responses.forget([id for (id,) in db.execute(_ERASED, [responses.call_ids()]).fetchall()])
        _Seen(edition=head.manifest.edition).save(path)


def _empty_caches(workload: Workload) -> None:
    """Whole: a distilled answer may quote any call that the teacher was shown, and answers copy from requests."""
    clear_cache(cache_in(workload.local))
    shutil.rmtree(workload.replays, ignore_errors=True)
    if workload.log.exists():  # A traceback may quote a call.
        workload.log.write_bytes(b"")


def _trained_on(workload: Workload, artifact: Artifact, slice_ids: Set[str]) -> list[TrainedState]:
    names = stored_versions(workload, artifact) if slice_ids else []
    learned = {
        name: answer for name in names if (answer := workload.lineage.learned_from(name, slice_ids)) is not False
    }
    if not learned:
        return []
    registry = open_registry(workload, artifact)
    numbers, aliases = registry.numbers_by_state(), registry.aliases()
    states = [
        TrainedState(
            number, name, [alias for alias, n in aliases.items() if n and n == number], bool(certain), artifact
        )
        for name, certain in learned.items()
        for number in numbers.get(name, [None])
    ]
    return sorted(states, key=lambda state: state.version or 0)
