"""How the live versions are doing, for `mera status` and the dashboard."""

from dataclasses import dataclass

from mera.release.live import Live
from mera.release.verdicts import Evidence, Ruling
from mera.traces.lake import Snapshot
from mera.workload.coverage import Coverage, coverage
from mera.workload.folder import Workload
from mera.workload.watching import rulings

_HALTED = "The kill switch was used. Nothing is released automatically until a person releases a version."


@dataclass(frozen=True)
class Standing:
    judged: dict[str, tuple[Evidence, Ruling]]
    """By alias."""
    coverage: Coverage | None
    warnings: list[str]


def standing_of(workload: Workload, snapshot: Snapshot, live: Live) -> Standing:
    covered = coverage(workload, snapshot, live.champion) if live.champion else None
    judged = {
        "champion" if released == live.champion else "canary": (evidence, ruling)
        for released, evidence, ruling in rulings(workload, snapshot, live)
    }
    warnings = [covered.warning if covered else None, _HALTED if live.halted else None]
    return Standing(judged, covered, list(filter(None, warnings)))
