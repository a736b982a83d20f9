"""Which slices each state learned from, so that forgetting one can name the states that hold it."""

from collections.abc import Set
from dataclasses import dataclass
from pathlib import Path

from mera.core.stored import Document
from mera.traces.dataset import Dataset


class _Learned(Document, frozen=True):
    slices: tuple[str, ...]


@dataclass(frozen=True)
class Lineage:
    root: Path

    def record(self, state: str, data: Dataset) -> None:
        """The router is fitted on the calibrate split, so that counts too."""
        ids = tuple(slice.id for split in ("train", "calibrate") for slice in data.splits[split])
        _Learned(slices=ids).save(self.root / f"{state}.json")

    def learned_from(self, state: str, slice_ids: Set[str]) -> bool | None:
        """None where the state has no record."""
        path = self.root / f"{state}.json"
        return not slice_ids.isdisjoint(_Learned.load(path).slices) if path.exists() else None
