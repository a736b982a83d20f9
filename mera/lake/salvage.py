"""Put a damaged lake together again from the files that are left.

`mera forget` erases a call from every stored file, so nothing here can bring one back.
"""

from collections.abc import Collection, Iterable
from contextlib import suppress
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc

from mera.lake.manifest import Lake, Manifest, Snapshot, files_of
from mera.lake.parquet import SCHEMAS, ids_in, read_parquet, write_parquet
from mera.lake.signature_index import with_signatures
from mera.privacy.detection import Kind
from mera.storage.store import DamagedError

MINED = ("prompts", "signatures")
"""The tables that can be worked out again from the calls."""


def rebuild_head(lake: Lake, unreadable: Collection[Path], redacted: Iterable[Kind]) -> str:
    """Says how. The `unreadable` files are listed too, so that they are named next. Hold the lake's lock."""
    store, replica = lake.store, None
    with suppress(DamagedError):
        replica = store.load(Manifest, store.replica(lake.head_path))
    pins = {}
    for path, written in lake.pins().items():
        with suppress(DamagedError):
            pins[written, path] = store.load(Manifest, path) or Manifest()
    if replica:
        # An earlier release commits without the replica, and leaves files that nothing here accounts for.
        (copied,) = store.listing(store.replica(lake.head_path)).values()
        older, unlisted = [pin for (written, _), pin in pins.items() if written <= copied], lake.unlisted()
        if all(path.name in unlisted for path in lake.files().keys() - files_of(lake.root, replica, *older)):
            store.set_aside(lake.head_path)
            store.save(replica, lake.head_path)
            return "It was restored from its replica."
    kinds = {*redacted, *(kind for one in (replica, *pins.values()) if one for kind in one.redacted)}
    named = {*unreadable, *(files_of(lake.root, replica) - lake.files().keys() if replica else ())}
    snapshot = _listing(Snapshot(lake.root, Manifest(redacted=tuple(sorted(kinds))).reissued()), named)
    snapshot, unlinked = _gathered(lake, snapshot, named, keeps_unlinked=any(_is(path, "links") for path in named))
    store.set_aside(lake.head_path)
    store.save(snapshot.manifest, lake.head_path)
    if not any(path.parent.name not in MINED for path in named):
        lake.commit(with_signatures(lake.stored_head()))
    return f"It was rebuilt from the lake's files.{_unlinked(unlinked)}"


def mine_again(lake: Lake, path: Path, manifest: Manifest) -> None:
    """Write a file of one of the `MINED` tables anew, from the calls of a snapshot that lists it."""
    table, calls = path.parent.name, {name: files for name, files in manifest.files.items() if name not in MINED}
    mined = with_signatures(lake.fetched(Snapshot(lake.root, manifest).noting(files=calls)))
    lake.store.set_aside(path)
    write_parquet(path, table, (piece for new in mined.paths(table) for piece in read_parquet(Path(new), table)))
    lake.store.publish(path)
    for new in (new for name in MINED for new in mined.paths(name)):
        Path(new).unlink()


def go_on_without(lake: Lake, lost: Collection[Path]) -> str:
    """Take files out of the head, and put back each of their rows that an older file still has."""
    head = lake.stored_head()
    kept = {path for path in files_of(lake.root, head.manifest) if path not in lost and path.parent.name not in MINED}
    snapshot, unlinked = _gathered(lake, _listing(head.noting(files={}), kept), lost)
    text = f"Rows that other files still had were put back.{_unlinked(unlinked)}"
    if any(_is(path, "links") for path in lost):
        text += " Links are also the record of forgotten calls, so repeat `mera forget` after any ingest of old logs."
    if any(_is(path, "calls") for path in lost):
        if head.manifest.edition:
            text += " An ingest won't bring the lost calls back, since they can't be told from forgotten ones."
        else:  # Nothing was ever forgotten, so a link without its call only keeps that call from returning.
            snapshot = _only(lake, snapshot, "links", _ids(lake, snapshot, "calls"))[0]
            text += " Ingest your logs again to bring the lost calls back."
    lake.commit(with_signatures(lake.fetched(snapshot)))
    return text


def _gathered(
    lake: Lake, snapshot: Snapshot, unsound: Collection[Path], *, keeps_unlinked: bool = False
) -> tuple[Snapshot, int]:
    """With each row that only an unlisted file has, and the number of calls that were left out for want of a link."""
    listed, stored = files_of(lake.root, snapshot.manifest), lake.files()
    # The newest goes first, since it is the one from which a row has expired.
    others = sorted(stored.keys() - listed - {*unsound}, key=lambda path: -stored[path])
    for table in SCHEMAS.keys() - MINED:
        seen = {id for path in listed - {*unsound} if _is(path, table) for id in ids_in(lake.store.fetch(path))}
        for path in (lake.store.fetch(path) for path in others if _is(path, table)):
            ids = set(ids_in(path))
            if ids.isdisjoint(seen):
                snapshot = _listing(snapshot, [path])
            elif ids - seen:
                snapshot = _published(lake, snapshot.adding(table, _rows(path, ids - seen)), table)
            seen |= ids
    if keeps_unlinked or any(_is(path, "calls") for path in listed & {*unsound}):
        return snapshot, 0
    return _only(lake, snapshot, "calls", _ids(lake, snapshot, "links"))


def _only(lake: Lake, snapshot: Snapshot, table: str, wanted: set[str]) -> tuple[Snapshot, int]:
    """A file that loses rows is also set aside whole. Gives their number."""
    dropped = 0
    for path in map(Path, snapshot.paths(table)):
        if unwanted := set(ids_in(lake.store.fetch(path))) - wanted:
            lake.store.upload(path, lake.store.aside(path))
            snapshot = _published(lake, snapshot.adding(table, _rows(path, wanted), replacing=[str(path)]), table)
            dropped += len(unwanted)
    return snapshot, dropped


def _published(lake: Lake, snapshot: Snapshot, table: str) -> Snapshot:
    for path in {*map(Path, snapshot.paths(table))} - lake.store.listing(lake.root / table).keys():
        if path.exists():
            lake.store.publish(path)
    return snapshot


def _listing(snapshot: Snapshot, paths: Iterable[Path]) -> Snapshot:
    files = dict(snapshot.manifest.files)
    for path in sorted(paths):
        files[path.parent.name] = (*files.get(path.parent.name, ()), path.name)
    return snapshot.noting(files=files)


def _ids(lake: Lake, snapshot: Snapshot, table: str) -> set[str]:
    return {id for path in snapshot.paths(table) for id in ids_in(lake.store.fetch(Path(path)))}


def _rows(path: Path, ids: set[str]) -> Iterable[pa.Table]:
    wanted = pa.array(ids, pa.string())
    return (piece.filter(pc.is_in(piece["id"], wanted)) for piece in read_parquet(path, path.parent.name))


def _is(path: Path, table: str) -> bool:
    return path.parent.name == table


def _unlinked(count: int) -> str:
    text = f" {count:,} calls have no link to a conversation, and were set aside. Ingest their logs again."
    return text if count else ""
