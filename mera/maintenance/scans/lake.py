"""Damage to the lake: its head, its redaction key, its snapshots and their tables."""

from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path

from mera.cycle.checkpoint import discard_unfinished
from mera.lake.manifest import Manifest, files_of, is_key
from mera.lake.parquet import is_readable
from mera.lake.salvage import MINED, go_on_without, mine_again, rebuild_head
from mera.maintenance.scans.damage import Damage, Scan
from mera.storage.store import DamagedError


class LakeScan(Scan):
    def lake(self) -> Iterator[Damage]:
        lake, store = self._workload.lake, self._store
        unreadable = {path for path in lake.files() if not self._is_sound(path, is_readable)}
        if problem := self._problem(lake.head_path, lake.stored_head):
            kinds = self._workload.settings.privacy.kinds
            yield self._damage(lake.head_path, problem, lambda: rebuild_head(lake, unreadable, kinds))
        yield from self._key()
        pins = {}
        for path in sorted({*store.list_replicated(lake.pin_path("").parent), *self._expected_pins()}):
            if problem := self._document_problem(path):
                steps = self._from_copies(path)
                yield self._damage(path, problem, *steps, last_resort=partial(self._give_up, path))
            with suppress(DamagedError):
                pins[path] = store.load(Manifest, path) or Manifest()
        if not (head := self._head()):
            return
        manifests, stored = [head, *pins.values()], lake.files().keys()
        unsound = (unreadable & stored) | (files_of(lake.root, *manifests) - stored)
        for path in sorted(unsound, key=lambda path: (path.parent.name in MINED, path)):
            problem = "can't be read" if path in stored else "is missing"
            if listing := next((one for one in manifests if path in files_of(lake.root, one)), None):
                steps = partial(self._mine_again, path, listing), partial(self._table_from_backup, path)
                yield self._damage(path, problem, *steps, last_resort=partial(self._lose_table, path, pins))
            else:
                yield self._damage(path, problem, partial(self._set_aside, path, "No snapshot needed it."))

    def _expected_pins(self) -> Iterator[Path]:
        for report in () if self._workload.settings.lake.keep_days else self._cycles_reports():
            yield self._workload.lake.pin_path(report["snapshot"])

    def _mine_again(self, path: Path, manifest: Manifest) -> str | None:
        with suppress(DamagedError):
            if path.parent.name in MINED:
                mine_again(self._workload.lake, path, manifest)
                return "It was mined again from the calls."
        return None

    def _table_from_backup(self, path: Path) -> str | None:
        has_no_text = path.parent.name in ("links", "audits")
        return self._from_backup(path) if has_no_text or self._backup_has_nothing_forgotten() else None

    def _lose_table(self, path: Path, pins: dict[Path, Manifest]) -> str:
        lake, text = self._workload.lake, "It is not in the head."
        if path in (listed := files_of(lake.root, lake.stored_head().manifest)):
            lost = {one for one in {*listed, *lake.files()} if not self._is_sound(one, is_readable)}
            text = go_on_without(lake, lost)
        for pin in (pin for pin, manifest in pins.items() if path in files_of(lake.root, manifest)):
            self._give_up(pin)
            discard_unfinished(self._workload)
            text += f" The snapshot {pin.stem} can no longer be read."
        self._store.set_aside(path)
        return text

    def _key(self) -> Iterator[Damage]:
        store, path, head = self._store, self._workload.lake.key_path, self._head()
        try:
            key = store.read_replicated(path)
        except DamagedError:
            key = b""
        if key is not None and is_key(key):
            if store.is_remote and path.exists() and path.read_bytes() != key:
                path.unlink()  # Only this machine's copy, which is fetched again.
        elif key is not None or (head and head.redacted):
            problem = "is not a whole key" if store.listing(path) else "is missing"
            steps = self._from_copies(path)
            yield self._damage(path, problem, *steps, last_resort=self._new_key)

    def _new_key(self) -> str:
        lake = self._workload.lake
        for path in (lake.key_path, self._store.replica(lake.key_path)):
            self._store.set_aside(path)
        lake.make_key()
        return "There is a new key, so a value that was seen before will get another stand-in."
