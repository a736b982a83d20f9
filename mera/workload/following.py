"""Bring the live record in line with MLflow's aliases."""

from functools import cached_property
from typing import TYPE_CHECKING

from mera.core.errors import MeraError
from mera.release.live import Live, Released
from mera.runtime.state import open_state
from mera.workload.folder import Workload

if TYPE_CHECKING:
    from mera.release.registry import Registry


class Follower:
    def __init__(self, workload: Workload) -> None:
        self._workload = workload

    @cached_property
    def _registry(self) -> "Registry":
        return self._workload.registry()

    def sync(self) -> None:
        """Raises, and leaves the record as it is, if MLflow is down or the alias names what may not be served."""
        workload = self._workload
        if not workload.has_registry:
            return
        before, number = workload.live.read(), self._registry.aliases()["champion"]
        if number != (before.champion and before.champion.version):
            champion = self._fetched(number) if number else None
            with workload.live.locked() as now:
                if now == before:  # Otherwise a promotion came in between, and knows better.
                    workload.live.write(Live(champion=champion))

    def _fetched(self, number: int) -> Released:
        workload, version = self._workload, self._registry.version(str(number))
        if not version.may_serve:
            raise MeraError(
                f"the alias `champion` names version {number}, which was not admitted; "
                f"to serve it, run `mera promote {number} --force --reason TEXT`"
            )
        self._registry.fetch(version, workload.states / version.content_hash, workload.report_path(version.report_id))
        open_state(workload.states / version.content_hash)
        return version.released
