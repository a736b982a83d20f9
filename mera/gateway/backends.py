"""A verdict holds for the back end and precision that the gate ran. On another, the gate's slices are replayed."""

import asyncio
import logging
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from filelock import AsyncFileLock

from mera.core.errors import BrokenStateError, MeraError
from mera.core.stored import Document
from mera.core.values import digest
from mera.gate.decide import drop_of
from mera.gate.replay import replay_async
from mera.lake.dataset import slices_by_id
from mera.release.live import Released
from mera.runtime.attempts import FAILED
from mera.runtime.cascade import Cascade
from mera.runtime.exclusions import Exclusions
from mera.runtime.loader import Loader
from mera.teacher.client import Teacher
from mera.tiers.protocol import HOSTED, Tier
from mera.workload.folder import Workload
from mera.workload.teachers import replay_grade

logger = logging.getLogger(__name__)
_AT_ONCE = 16


class _Replayed(Document, frozen=True):
    backend: str
    drop_limit: float
    allowed: float


async def require_judged(
    workload: Workload, released: Released, cascade: Cascade, get_teacher: Callable[[], Teacher | None], capped: Loader
) -> None:
    """`capped` opens a hosted tier for the replay. It is one for good, or each retry would get a new spending cap."""
    moved = [spec for spec in cascade.state.tiers_on if cascade.tiers[spec.name].backend != spec.backend]
    if not moved:
        return
    backend = " and ".join(cascade.tiers[spec.name].backend for spec in moved)
    judged, models = " and ".join(spec.backend for spec in moved), cascade.exclusions.models
    path = workload.local / "backends" / f"{digest([released.content_hash, backend, *models])}.json"
    path.parent.mkdir(exist_ok=True)
    async with AsyncFileLock(path.with_suffix(".lock")):
        if not path.exists():
            # The result is kept, so it must hold once a rule is lifted or an experience is enabled again.
            widest = replace(cascade, exclusions=Exclusions(models=models), tiers=await _capped(capped, cascade))
            (await _replay(workload, released, widest, judged, backend, get_teacher)).save(path)
    result = _Replayed.load(path)
    if result.drop_limit > result.allowed:
        raise BrokenStateError(
            f"On {backend}, version {released.version} may lose {result.drop_limit * 100:.2f} points, and "
            f"{result.allowed * 100:.2f} are allowed. Serve it at the precision that the gate judged, {judged}."
        )


async def _capped(loader: Loader, cascade: Cascade) -> dict[str, Tier]:
    """Its tiers, with a hosted one that uses the gate's cached answers and keeps to the spending cap."""
    tiers = dict(cascade.tiers)
    for spec in (spec for spec in cascade.state.tiers_on if spec.name == HOSTED):
        tiers[HOSTED] = await loader.backend(spec).open(spec, Path(), cascade.state.skillbook)
    return tiers


async def _replay(
    workload: Workload,
    released: Released,
    cascade: Cascade,
    judged: str,
    backend: str,
    get_teacher: Callable[[], Teacher | None],
) -> _Replayed:
    gate = (await asyncio.to_thread(workload.report, released.report_id)).gate
    weights = await asyncio.to_thread(workload.lineage.judged_on, released.content_hash)
    slices = await asyncio.to_thread(
        lambda: cascade.state.verifiers.vetted(slices_by_id(workload.lake.head(), weights))
    )
    if not slices:
        raise BrokenStateError(
            f"Version {released.version} was judged on {judged}, and the calls to replay it on {backend} are "
            "not in this workload. Run `mera cycle` here."
        )
    logger.warning("Replaying %d gate calls, since version %d is new to %s.", len(slices), released.version, backend)
    with ExitStack() as stack:
        grade = await asyncio.to_thread(lambda: stack.enter_context(replay_grade(cascade.state.verifiers, get_teacher)))
        outcomes = await replay_async(cascade, grade, slices, "Replaying", _AT_ONCE)
    if any(outcome.reason == FAILED for outcome in outcomes):  # Falling back loses nothing, and would pass for proof.
        raise MeraError(f"The student failed during its replay on {backend}.")
    if unasked := next((outcome for outcome in outcomes if outcome.is_unasked), None):
        raise MeraError(f"For its replay on {backend}, its hosted model {unasked.reason}")
    # A version that was forced on may be as bad as it was when it was forced, and no worse.
    allowed = max(gate.settings.max_quality_drop, gate.decision.chosen.drop_limit if gate.decision.chosen else 0)
    return _Replayed(backend=backend, drop_limit=drop_of(outcomes).upper(gate.alpha), allowed=allowed)
