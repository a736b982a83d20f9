"""What is live, and the actions that change it. A rollback's pages read only the live records."""

import re
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from functools import partial
from heapq import merge
from typing import Any

from mera.core.artifacts import ARTIFACTS, COMPANIONS, Artifact
from mera.core.errors import InputError, MeraError, brief
from mera.dashboards.visit import PAGE_SIZE, Done, Page, Route, Visit
from mera.release import changes
from mera.release.activity import Activity, whole_history
from mera.release.artifacts import used_records
from mera.release.controller import Releases
from mera.release.history import Event
from mera.release.live import Live, LiveRecord
from mera.release.patience import promptly
from mera.release.preflight import is_stale
from mera.release.registry import Version
from mera.release.rollback import Outcome
from mera.release.shadow_proof import as_it_stands, proof_underway
from mera.release.status import standing_of
from mera.release.ways_forward import WaysForward
from mera.workload.folder import Workload

_OFFERED, _PAGE_SECONDS, _GLANCE_SECONDS, _RETRY_SECONDS = 5, 4, 0.5, 2
_NAMES = {"programs": "The program library", "solo": "The solo model"}
_VERSION = re.compile(r"((?<![-\w])[Vv]ersion \d+)")


def live_for_page(
    workload: Workload, troubles: list[str], artifact: Artifact = "cascade", seconds: float | None = None
) -> Live:
    """A record that is damaged or out of reach must not take the rollback's page with it."""
    record = LiveRecord.of(workload.store, artifact)
    try:
        return promptly(record.read, "The store", seconds or _PAGE_SECONDS)
    except (MeraError, OSError) as error:
        if (trouble := _about(artifact, f"What is live can't be read. {brief(error)}.")) not in troubles:
            troubles.append(trouble)
    with suppress(MeraError, OSError):
        return record.copy.read()
    return Live()


def artifact_in(visit: Visit) -> Artifact:
    chosen = visit.choice("of", ARTIFACTS)
    return next(artifact for artifact in ARTIFACTS if artifact == chosen)


def version_in(visit: Visit, artifact: Artifact) -> Version:
    name = visit.text("version")
    return visit.catalogue.ask(visit.workload, lambda registry: registry.version(name), artifact=artifact)


def live_of(visit: Visit, artifact: Artifact) -> Live:
    return visit.live if artifact == "cascade" else live_for_page(visit.workload, visit.troubles, artifact)


def _about(artifact: Artifact, text: str) -> str:
    """Each artifact has its own version 1."""
    return text if artifact == "cascade" else f"{_NAMES[artifact]}: {text}"


def release(visit: Visit) -> Page:
    workload, live = visit.workload, visit.live
    records = visit.trying("The store", lambda: used_records(workload)) or [LiveRecord(workload.store)]
    lives = {record.artifact: live_of(visit, record.artifact) for record in records}
    values = {
        "standing": visit.trying("The evidence", lambda: standing_of(workload, visit.snapshot, live)),
        "lives": lives,
        "waiting": {artifact: _waiting(visit, artifact, own) for artifact, own in lives.items()},
        "is_proving": proof_underway(workload.store, live) is not None,
        "settings": workload.settings.release,
    }
    return Page("release", values | _history(visit, records))


def _waiting(visit: Visit, artifact: Artifact, live: Live) -> list[Version]:
    versions = visit.trying("The versions", lambda: visit.catalogue.versions(visit.workload, artifact)) or []
    idle = (one for one in versions if one.number not in (live.aliases["champion"], live.aliases["canary"]))
    return [one for one in idle if one.may_serve and not live.was_rolled_back(one.released)][:_OFFERED]


def _history(visit: Visit, records: list[LiveRecord]) -> dict[str, Any]:
    """Newest first. Each entry's text is cut at the versions that it names, so that they can be links."""
    show, logs = visit.choice("show", ("all", "releases", "others")), list[list[tuple[Artifact, Event | Activity]]]()
    for record in records:
        entries = visit.trying("The history", partial(whole_history, visit.workload.store, record)) or []
        wanted = (one for one in entries if show in ("all", "releases" if isinstance(one, Event) else "others"))
        logs.append([(record.artifact, one) for one in wanted])
    history = list(merge(*logs, key=lambda entry: entry[1].time))[::-1]
    shown = history[visit.offset : visit.offset + PAGE_SIZE]
    return {
        "history": [(artifact, one, _VERSION.split(one.text)) for artifact, one in shown],
        "show": show,
        "page": visit.page,
        "more": len(history) > visit.offset + PAGE_SIZE,
    }


def rollback_form(visit: Visit) -> Page:
    live, choices = visit.live, []
    for alias in ("canary", "champion"):
        if (number := live.aliases[alias]) and (change := changes.rollback(live, version=number)):
            choices.append((str(number), f"The {alias}, version {number}", change.text.partition(". ")[2]))
    # A slow store gets only a glance, and then this machine's copy stands in.
    glance = partial(live_for_page, visit.workload, visit.troubles, seconds=_GLANCE_SECONDS)
    with ThreadPoolExecutor(len(COMPANIONS)) as pool:
        for artifact, own in zip(COMPANIONS, pool.map(glance, COMPANIONS), strict=True):
            if change := changes.rollback(own, artifact=artifact):
                label = f"{_NAMES[artifact]}, version {change.version}"
                choices.append((f"{artifact}:{change.version}", label, change.text.partition(". ")[2]))
    # With any trouble, what is served may not be what the page shows.
    if choices or visit.troubles or may_have_companions(visit.workload):
        then = "The teacher takes every call, and nothing is released again until a person does it."
        choices.append(("teacher", "Everything: the kill switch", then))
    return Page("rollback", {"choices": choices, "chosen": visit.text("target"), "reason": visit.text("reason")})


def may_have_companions(workload: Workload) -> bool:
    """The kill switch stops a library and a solo too. A store on S3 is not waited for to find out."""
    return workload.store.is_remote or any(LiveRecord.of(workload.store, one).exists for one in COMPANIONS)


def roll_back(visit: Visit) -> Done:
    """The form names its version, so that a page left open can't take back the one that came after."""
    reason, (artifact, version) = visit.reason(), _target(visit)
    releases, live = Releases(visit.workload, visit.who, artifact), live_of(visit, artifact)
    if version and version not in (live.aliases["champion"], live.aliases["canary"]):
        if visit.troubles and not live.revision:
            raise MeraError("What is live can't be read, so nothing changed. The kill switch works all the same.")
        text = _about(artifact, f"Nothing changed. Version {version} is no longer live.")
        return Done("/release", text, changed=False)
    outcome = releases.rollback(reason, to_teacher=version is None, version=version, catches_up=False)
    # MLflow and the webhook may take minutes to fail, and whoever is on call needs to know now.
    record = LiveRecord.of(visit.workload.store, artifact)
    threading.Thread(target=_catch_up, args=(releases, record), daemon=True).start()
    done = _done(artifact, outcome)
    return done if outcome.is_everywhere else replace(done, url="/release/rollback")  # Other pages wait on the store.


def _target(visit: Visit) -> tuple[Artifact, int | None]:
    """Such as `2` or `solo:1`. The kill switch is `teacher`, and has no version."""
    if visit.text("target") == "teacher":
        return "cascade", None
    of, _, number = visit.text("target").rpartition(":")
    named = replace(visit, given={"of": of, "target": number})
    if not (version := named.number("target", 1)):
        raise InputError("Choose what to roll back.")
    return artifact_in(named), version


def _catch_up(releases: Releases, record: LiveRecord) -> None:
    """There may be no gateway on this machine to store a pending rollback."""
    while True:
        with suppress(MeraError, OSError):
            releases.catch_up()
        if not record.pending():
            return
        time.sleep(_RETRY_SECONDS)


def promote_form(visit: Visit) -> Page:
    artifact = artifact_in(visit)
    version, live = version_in(visit, artifact), live_of(visit, artifact)
    is_cascade, is_proving = artifact == "cascade", proof_underway(visit.workload.store, live) is not None
    values = {
        "of": artifact,
        "version": version,
        "own_live": live,
        "needs_force": not version.may_serve or live.was_rolled_back(version.released),
        "may_prove": is_cascade and not live.canary and _may_prove(visit, version),
        # A proof serves nothing, so it gives way.
        "may_canary": is_cascade and (not live.canary or is_proving),
        "is_stale": is_cascade and is_stale(version, live),
        "how": visit.text("how") or "canary",
        "reason": visit.text("reason"),
    }
    return Page("promote", values)


def promote(visit: Visit) -> Done:
    reason, artifact = visit.reason(), artifact_in(visit)
    version, releases = _as_the_form_saw(visit, artifact), Releases(visit.workload, visit.who, artifact)
    act = releases.promote if visit.choice("how", ("promote", "canary")) == "promote" else releases.start_canary
    return _done(artifact, act(str(version.number), reason, force=visit.text("force") == "yes"))


def prove_form(visit: Visit) -> Page:
    version = version_in(visit, "cascade")
    values = {"version": version, "may_prove": _may_prove(visit, version), "reason": visit.text("reason")}
    return Page("prove", values | {"holdout": visit.workload.settings.gateway.holdout})


def prove(visit: Visit) -> Done:
    """The form promises that nothing is served, so it must not start an admitted version's canary."""
    reason, version = visit.reason(), _as_the_form_saw(visit, "cascade")
    if not _may_prove(visit, version):
        raise InputError(f"Version {version.number} has nothing that a shadow could prove, so nothing was done.")
    outcome = Releases(visit.workload, visit.who).start_canary(str(version.number), reason)
    return replace(_done("cascade", outcome), url=f"/candidates/{version.number}")


def _may_prove(visit: Visit, version: Version) -> bool:
    if version.verdict != "insufficient_evidence" or version.may_serve or visit.live.was_rolled_back(version.released):
        return False
    report = visit.trying("Its report", lambda: as_it_stands(visit.workload, version.report_id))
    return report is not None and WaysForward.of(visit.workload, report).may_prove


def _as_the_form_saw(visit: Visit, artifact: Artifact) -> Version:
    """Its version, unless what is live has changed since. It fails soon if MLflow is down."""
    if visit.number("revision") != (live := live_of(visit, artifact)).revision:
        what = live.event.text if live.event else ""
        raise InputError(f"What is live changed while this page was open, so nothing was done. {what}")
    return version_in(visit, artifact)


def _done(artifact: Artifact, outcome: Outcome) -> Done:
    return Done("/release", _about(artifact, outcome.text), outcome.changed, outcome.warnings)


ROUTES = (
    Route("/release", release),
    Route("/release/rollback", rollback_form, roll_back),
    Route("/release/promote/{version}", promote_form, promote),
    Route("/release/prove/{version}", prove_form, prove),
)
