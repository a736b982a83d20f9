"""Whether a version may be released now."""

from contextlib import suppress
from typing import TYPE_CHECKING

from mera.core.artifacts import Artifact, option_for
from mera.core.errors import BrokenStateError, InputError
from mera.core.values import Json
from mera.gate.cost import cost_ratio
from mera.gate.decide import baseline_cost
from mera.lake.dataset import slices_by_id
from mera.release.artifacts import open_library, require_binding, version_folder
from mera.release.live import Live
from mera.release.versions import fetch_version
from mera.runtime.state import open_state
from mera.tiers.kinds import backend_of
from mera.verify.verifiers import Verifiers
from mera.workload.folder import Workload

if TYPE_CHECKING:
    from mera.release.registry import Registry, Version

_FORCE = "To serve it anyway, add --force --reason TEXT."


def is_stale(version: "Version", live: Live) -> bool:
    """Whether its saving was never compared with this champion's. Its quality is anchored to the teacher, and holds."""
    is_in_use = version.number in (*live.former_champions, live.aliases["canary"])
    return live.champion is not None and version.parent != str(live.champion.version) and not is_in_use


def require_allowed(version: "Version", live: Live, artifact: Artifact, *, proves: bool = False) -> None:
    """Raises if it was rolled back, or unless it was admitted or forced, or only `proves` itself in shadow."""
    name, of = f"Version {version.number}", option_for(artifact)
    force = f"To serve it anyway, run `mera promote {version.number}{of} --force --reason TEXT`." if of else _FORCE
    if not (version.may_serve or proves):
        raise InputError(f"{name} was not admitted ({version.verdict}). {version.reason} {force}")
    if live.was_rolled_back(version.released):
        raise InputError(f"{name} was rolled back; `mera history{of}` says why. {force}")


def require_fit(
    workload: Workload,
    registry: "Registry",
    version: "Version",
    live: Live,
    *,
    force: bool,
    artifact: Artifact = "cascade",
    proves: bool = False,
) -> Json:
    """Gives the evidence. Force overrides a verdict or a rollback, but not damaged files or a changed check."""
    if not force:
        require_allowed(version, live, artifact, proves=proves)
    evidence: Json = {"verdict": version.verdict, "gate": version.reason, "forced": force}
    folder = fetch_version(workload, registry, version, version_folder(workload, artifact, version.content_hash))
    rules = workload.settings.safety.rules
    if artifact == "programs":
        Verifiers(checks=open_library(folder).under(rules).checks).check()
        return evidence
    state = open_state(folder)
    state.verifiers.check()
    for spec in state.tiers if artifact == "solo" else state.tiers_on:
        backend_of(spec)
        # A Hub model is pinned by its commit, and a gateway with a remote student never fetches it.
        if spec.base and spec.base.local:
            spec.base.folder()
    if artifact == "solo":
        chain = workload.report(version.report_id).chain
        require_binding(rules, chain.delegated if chain else ())
        return evidence
    return evidence | (_replayed(workload, version, live) if is_stale(version, live) and not force else {})


def _replayed(workload: Workload, version: "Version", live: Live) -> Json:
    from mera.gate.candidate import priced, replay_state  # Slow to import, and a rollback must be quick.
    from mera.gate.replay import Grading
    from mera.workload.prices import billed, pricing_for, speeds_of
    from mera.workload.teachers import replay_grade, teacher_for

    assert live.champion
    rival, prices = live.champion.version, pricing_for(workload, workload.lake.head())
    settings = workload.report(version.report_id).gate.settings
    slices = slices_by_id(workload.lake.head(), workload.lineage.judged_on(version.content_hash))
    if not slices:
        raise InputError(f"Version {version.number} has no calls left to replay beside version {rival}. {_FORCE}")
    prices.require(billed(slices), f"Whether version {version.number} saves on version {rival} depends on the teacher.")
    loader, records = workload.loader(), speeds_of(workload)
    candidate = priced(loader.read(workload.states / version.content_hash), loader, prices, slices, records)
    slices = candidate.files.state.verifiers.vetted(slices)
    with replay_grade(candidate.files.state.verifiers, lambda: teacher_for(workload)) as grade:
        own = replay_state(candidate.files, loader, Grading(grade), slices, f"Replaying version {version.number}")
        if own is None:
            raise BrokenStateError(
                f"Version {version.number} can't be loaded, so it can't be compared with the champion."
            )
        baseline = 1.0
        with suppress(BrokenStateError):  # It can't serve, so the teacher is what the version would replace.
            files = loader.read(workload.state_folder(live.champion.content_hash))
            theirs = replay_state(files, loader, Grading(grade), slices, "Replaying the champion")
            baseline = baseline_cost(theirs, settings, priced(files, loader, prices, slices, records).prices)
    cost = cost_ratio(own, candidate.prices)
    if not settings.is_saving(cost, baseline):
        raise InputError(
            f"Version {version.number} was admitted before version {rival} became the champion. Replayed beside it, it "
            f"costs {cost:.3f} of the teacher against {baseline:.3f}, short of a {settings.min_saving:.0%} saving. "
            f"{_FORCE}"
        )
    return {"replayed_against": rival, "cost_ratio": cost, "baseline_cost_ratio": baseline}
