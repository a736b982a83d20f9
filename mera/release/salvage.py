"""Work out a damaged live record again, from its replica, the history, and what MLflow was last told."""

from collections.abc import Mapping
from contextlib import suppress
from functools import partial

from mera.core.artifacts import Artifact
from mera.release import changes, history
from mera.release.history import Event
from mera.release.live import Change, Live, LiveRecord, Released
from mera.release.mirror import last_copied
from mera.storage.store import DamagedError, Store


def salvage(record: LiveRecord, known: Mapping[int, Released]) -> tuple[Live, bool]:
    """The record, and whether it is sure to be the one that was lost. If not, nothing in it may be served.

    `known` gives the states behind version numbers. It is needed only for changes that the replica lacks.
    """
    store, live = record.store, Live()
    with suppress(DamagedError):
        live = store.load(Live, store.replica(record.path)) or live
    known = {**known, **{one.version: one for one in (*live.released, *live.rolled_back)}}
    events, (copied, stages) = history.read(store), last_copied(store)
    latest = max(live.revision, copied, *(event.revision for event in events))
    is_sure = all(gap <= live.revision for gap in history.gaps(events, latest))
    is_sure &= live.revision > 0 or (bool(events) and _ends_whole(store))

    def released(version: int) -> Released:
        return known.get(version) or Released.by_number(version)

    for event in events:
        if event.revision > live.revision:
            change = _change(live, event, released(event.version or 0), record.artifact)
            is_sure &= change is not None
            live = live.after(change.fields if change else {}, event)
    if not is_sure:  # Any version that was ever live may have been rolled back in what is missing.
        ever = {event.version for event in events if event.version and event.action != "refuse"}
        ever |= {*stages, *live.former_champions}
        served = (live.aliases["champion"], live.aliases["canary"])
        barred = (one for one in map(released, sorted(ever)) if one.version not in served)
        gone = (*live.rolled_back, *(one for one in barred if not live.was_rolled_back(one)))
        live = live.model_copy(update={"rolled_back": gone, "previous": None, "revision": latest})
    if live.previous and not live.previous.is_known:
        live = live.model_copy(update={"previous": None})
    return live, is_sure and all(one.is_known for one in live.released)


def _ends_whole(store: Store) -> bool:
    with suppress(DamagedError):
        return (store.read(history.path_in(store)) or b"").endswith(b"\n")
    return False


def _change(live: Live, event: Event, released: Released, artifact: Artifact) -> Change | None:
    """None if the event does not follow from this record."""
    match event.action:
        case "promote":
            change = changes.promotion(live, released)
            return Change("promote", released.version, change.text, change.fields | {"champion_since": event.time})
        case "canary":  # The history has no share, so it earns its traffic again.
            return changes.canary_start(live, released, 0)
        case "rollback":
            # The history doesn't name the kill switch. Where its text would be the same, it is taken to be that.
            rollback = partial(changes.rollback, live, artifact=artifact)
            tried = (rollback(to_teacher=True), rollback(version=event.version))
            return next((change for change in tried if change and change.text == event.text), None)
        case "withdraw":
            roles = ("champion", "canary", "previous")
            alias = next((name for name in roles if live.aliases[name] == event.version), None)
            if event.reason == changes.DELETED:
                return changes.deletion(live, alias) if alias else None
            return changes.withdrawal(live, alias) if alias and alias != "previous" else None
        case "step" | "refuse":
            return Change(event.action, event.version, event.text, {})
