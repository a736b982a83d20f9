"""Whether a workload needs a person, and what for. `mera status`, the gateway's metrics and the pages all ask here."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from functools import partial
from typing import TYPE_CHECKING, Literal

from mera.core.artifacts import COMPANIONS, Artifact, option_for
from mera.core.errors import brief
from mera.core.times import in_utc, relative
from mera.core.values import counted
from mera.lake.journal import segments
from mera.lake.manifest import Snapshot
from mera.lake.queries import connect
from mera.lake.traffic import count_by_reason
from mera.release.heartbeats import WINDOW_MINUTES, Heartbeat, heartbeats
from mera.release.history import IN_MLFLOW
from mera.release.live import Live, LiveRecord
from mera.release.status import Outcomes, Standing, outcomes_of, standing_of
from mera.workload.folder import Workload
from mera.workload.runs import latest_run

if TYPE_CHECKING:
    from mera.release.registry import Version

Severity = Literal["page", "ticket", "note"]
SEVERITIES: tuple[Severity, ...] = ("page", "ticket", "note")
"""Act now; act today; good to know."""
_RECENT, _QUIET, _WAITING = timedelta(days=1), timedelta(hours=1), timedelta(minutes=5)
_STARTING = timedelta(minutes=2)
_ROLL_BACK, _LOG = "/release/rollback", "Its log has the cause."
GATEWAY_PROBLEMS: dict[str, tuple[Severity, str, str]] = {
    "not_recording": ("page", "can't record calls", "Free disk space now, since a rollback needs some too."),
    "not_absorbing": ("ticket", "can't move its calls into the lake", f"A long ingest may hold the lake. {_LOG}"),
    "not_polling": ("page", "can't read what is live, so a rollback would not reach it", "Run `mera doctor` there."),
    "not_following": ("ticket", "can't reach MLflow", "Serving and rollback go on. Check services.mlflow_uri."),
    "not_loaded": ("page", "can't load what is live", f"The last good version or the teacher stands in. {_LOG}"),
    "not_watching": ("page", "can't judge its audits, so a bad version would not be rolled back", _LOG),
    "not_notifying": ("ticket", "can't reach the webhook", "Check release.webhook_url."),
    "not_proving_edits": ("ticket", "can't follow edited prompts", "`mera canary check` gives the cause."),
    "not_serving_programs": ("page", "can't serve the promoted programs", _LOG),
    "not_serving_solo": ("page", "can't serve the promoted solo", _LOG),
}
# Each has the count that is bad, the count that it is part of, and the share past which it is an alarm.
_GATEWAY_RATES: dict[str, tuple[Severity, str, float, str, str]] = {
    "errors": ("page", "responses", 0.05, "failed or were rate-limited", "The usual cause is the teacher."),
    "refused_keys": ("page", "responses", 0.05, "refused a key", "Check the teacher's key, and your agent's."),
    "handovers_refused": ("page", "calls", 0.01, "were refused by the teacher after a state's answer", "Roll back."),
    "student_failures": ("ticket", "calls", 0.05, "met a student that failed or timed out", _LOG),
}
_LEAST_BAD = 3


@dataclass(frozen=True)
class Alarm:
    kind: str
    """From a fixed set, and so fit for a metric's label."""
    severity: Severity
    text: str
    action: str = ""
    """What to do."""
    link: str = ""
    """The dashboard's page on which to do it."""


@dataclass(frozen=True)
class Health:
    alarms: list[Alarm]
    """Gravest first."""
    standing: Standing | None
    """None where the evidence can't be read, which is an alarm of its own."""
    gateways: list[Heartbeat]
    outcomes: dict[Artifact, Outcomes]
    """Of the library and the solo, where they have any that can be read."""

    @property
    def status(self) -> Literal["act now", "needs attention", "ok"]:
        worst = self.alarms[0].severity if self.alarms else "note"
        return "act now" if worst == "page" else "needs attention" if worst == "ticket" else "ok"


def health_of(
    workload: Workload,
    snapshot: Snapshot | None,
    live: Live,
    newest: "Version | None" = None,
    troubles: Sequence[str] = (),
) -> Health:
    """`troubles` are what the caller could not read. Nothing that is unknown passes for healthy."""
    alarms = [Alarm("unreadable", "ticket", text) for text in troubles]
    standing: Standing | None = None
    gateways: list[Heartbeat] = []
    outcomes: dict[Artifact, Outcomes] = {}

    def lake() -> Snapshot:
        return snapshot or workload.lake.head()

    def about_evidence() -> Iterator[Alarm]:
        nonlocal standing
        yield from _about_evidence(live, standing := standing_of(workload, lake(), live))

    def about_gateways() -> Iterator[Alarm]:
        gateways.extend(heartbeats(workload.store))
        yield from _about_gateways(workload, live, gateways)

    def about_companion(artifact: Artifact) -> Iterator[Alarm]:
        record = LiveRecord.of(workload.store, artifact)
        if record.is_used and (found := outcomes_of(workload, lake(), artifact, record.read())):
            outcomes[artifact] = found
            yield from _about_outcomes(artifact, found)

    checks: dict[str, Callable[[], Iterator[Alarm]]] = {
        "The evidence on what is live": about_evidence,
        "The gateways' health": about_gateways,
        "The last rollback": lambda: _about_rollback(live),
        "The history": lambda: _about_mlflow(workload, live),
        **{f"The {artifact}": partial(about_companion, artifact) for artifact in COMPANIONS},
        "The traffic": lambda: _about_traffic(workload, lake(), live),
        "The schedule": lambda: _about_learning(workload, live, newest),
    }
    for what, check in checks.items():
        try:
            alarms.extend(check())
        except Exception as error:
            severity: Severity = "page" if check is about_evidence and (live.champion or live.canary) else "ticket"
            text = f"{what} can't be read: {brief(error)}."
            alarms.append(Alarm("unreadable", severity, text, "Run `mera repair`, and roll back if in doubt."))
    return Health(sorted(alarms, key=lambda alarm: SEVERITIES.index(alarm.severity)), standing, gateways, outcomes)


def _about_mlflow(workload: Workload, live: Live) -> Iterator[Alarm]:
    is_latest = live.event and live.event.who == IN_MLFLOW
    for event in LiveRecord(workload.store).changed_in_mlflow() if is_latest else ():
        if datetime.now(UTC) - event.time < _RECENT:
            yield Alarm("changed in MLflow", "note", f"{event.text} {event.reason}", link="/release")


def _about_evidence(live: Live, standing: Standing) -> Iterator[Alarm]:
    for alias, (evidence, ruling) in standing.judged.items():
        name = f"The {alias}, version {live.aliases[alias]},"
        is_serving = alias == "champion" or bool(live.canary and live.canary.share)
        if ruling.action == "rollback":
            text = f"{name} has failed its checks and is still live. {ruling.reason}"
            yield Alarm("failing", "page" if is_serving else "ticket", text, "Roll it back.", _ROLL_BACK)
        elif evidence.audit_loss > evidence.audit_margin and "proof" not in evidence.figures:
            text = (
                f"{name} loses {evidence.audit_loss:.1%} of its answers in {counted(evidence.audit_count, 'audit')}, "
                f"where {evidence.audit_margin:.1%} is allowed. That may still be chance."
            )
            action = "It is rolled back by itself once that is clear. Look at the evidence, and roll back if in doubt."
            yield Alarm("outside the margin", "ticket", text, action, "/release")
        elif alias == "canary" and ruling.is_proven:
            text = f"{name} is proven, and waits for a decision."
            yield Alarm("decision", "note", text, "Promote it.", f"/release/promote/{live.aliases[alias]}")
    for text in standing.warnings:
        yield Alarm("serving less", "ticket", text, link="/release" if live.halted else "/prompts")
    for edit in standing.edits:
        text = f"A prompt was edited, and the teacher has had {counted(edit.calls, 'call')} of it."
        severity: Severity = "note" if edit.stage == "proving" and edit.proof else "ticket"
        yield Alarm("edited prompt", severity, text, edit.text, f"/prompts/{edit.signature}")


def _about_gateways(workload: Workload, live: Live, beats: Sequence[Heartbeat]) -> Iterator[Alarm]:
    running, is_live = [beat for beat in beats if beat.is_running], bool(live.champion or live.canary)
    if beats and not running:
        last = beats[0]
        how = "was stopped" if last.has_stopped else "went silent"
        text = f"No gateway is running. The one at {last.url} on {last.host} {how} {relative(last.written)}."
        action = "Start it with `mera serve`, or point your agent at the teacher."
        was_needed = is_live or not last.has_stopped
        yield Alarm(
            "gateway down", "page" if was_needed else "ticket" if last.recent.get("calls") else "note", text, action
        )
    for beat in beats if running else ():
        name = f"The gateway at {beat.url} on {beat.host}"
        if beat.is_running:
            yield from _about_gateway(name, beat)
        elif not beat.has_stopped and datetime.now(UTC) - beat.written < _QUIET:
            text = f"{name} went silent {relative(beat.written)}."
            yield Alarm("gateway down", "ticket", text, "Others are running. Start it again, unless it was replaced.")
    if url := workload.settings.ui.gateway_url:
        yield from _about_address(url, has_heartbeat=bool(running))


def _about_gateway(name: str, beat: Heartbeat) -> Iterator[Alarm]:
    if beat.unready_since:
        is_stuck = datetime.now(UTC) - beat.unready_since > _STARTING
        text = f"{name} is not ready. It has been starting since {relative(beat.unready_since)}."
        yield Alarm("gateway starting", "page" if is_stuck else "note", text, _LOG * is_stuck)
    for problem in beat.problems:
        severity, text, action = GATEWAY_PROBLEMS.get(problem, ("ticket", f"is {problem}", _LOG))
        yield Alarm(problem.replace("_", " "), severity, f"{name} {text}.", action)
    period = f"in the last {WINDOW_MINUTES} minutes"
    for kind, (severity, whole, share, what, action) in _GATEWAY_RATES.items():
        if (bad := beat.recent.get(kind, 0)) >= _LEAST_BAD and bad > share * (total := beat.recent.get(whole, 0)):
            text = f"{name}: {bad:,} of its {total:,} {whole} {period} {what}."
            yield Alarm(kind.replace("_", " "), severity, text, action, _ROLL_BACK * (kind == "handovers_refused"))
    if unsafe := beat.recent.get("unsafe"):
        text = f"{name} saw {counted(unsafe, 'answer')} break a safety rule {period}."
        yield Alarm("unsafe", "ticket", text, "One that was only flagged has reached your agent.", "/tapes")


def _about_address(url: str, *, has_heartbeat: bool) -> Iterator[Alarm]:
    """A heartbeat can't show that a gateway is out of its callers' reach."""
    import httpx

    try:
        said = httpx.get(f"{url.rstrip('/').removesuffix('/v1')}/healthz", timeout=1, trust_env=False).json()
        problems = [] if has_heartbeat else said["problems"] or ["still starting"] * (said["status"] == "starting")
    except (httpx.HTTPError, httpx.InvalidURL, ValueError, KeyError, TypeError):
        action = "Start it with `mera serve`, or correct ui.gateway_url."
        yield Alarm("gateway down", "page", "The gateway does not answer.", action)
    else:
        yield from (Alarm("gateway degraded", "page", f"The gateway is {problem}.", _LOG) for problem in problems)


def _about_rollback(live: Live) -> Iterator[Alarm]:
    last = live.rollback
    if last and datetime.now(UTC) - last.time < _RECENT:
        text = f"{last.text} {last.who}, {relative(last.time)}: {last.reason}"
        is_latest = live.event is None or live.event.revision == last.revision
        yield Alarm("rolled back", "ticket" if is_latest else "note", text, link="/release")


def _about_outcomes(artifact: Artifact, outcomes: Outcomes) -> Iterator[Alarm]:
    if outcomes.has_fallen:
        text = (
            f"Episodes with the {artifact} succeed clearly less often than the "
            f"{outcomes.expected_success:.0%} that the gate measured without."
        )
        action = f"To stop it, run `mera rollback{option_for(artifact)} --reason TEXT`."
        yield Alarm("failing", "page", text, action, _ROLL_BACK)


def _about_traffic(workload: Workload, snapshot: Snapshot, live: Live) -> Iterator[Alarm]:
    now = datetime.now(UTC)
    for oldest in segments(workload.journal):
        with suppress(FileNotFoundError):  # It has just been stored.
            if now - datetime.fromtimestamp(oldest.path.stat().st_mtime, UTC) > _WAITING:
                text = "Calls are waiting in the journal, so the figures lack them."
                yield Alarm("journal", "ticket", text, "`mera status` stores them.")
            break
    if live.champion or live.canary:
        with connect(snapshot) as db:
            ((latest,),) = db.sql("SELECT max(timestamp) FROM _calls WHERE route IS NOT NULL").fetchall()
        if latest and now - in_utc(latest) > _QUIET:
            text = f"The last call came {relative(latest)}."
            yield Alarm("no calls", "ticket", text, "Check that your agent points at the gateway, unless it is idle.")
    if reasons := count_by_reason(snapshot):
        text = f"Quarantine holds {counted(sum(reasons.values()), 'record')}."
        yield Alarm("quarantine", "note", text, link="/quarantine")


def _about_learning(workload: Workload, live: Live, newest: "Version | None") -> Iterator[Alarm]:
    if (planned := workload.timetable.read()) and planned.is_abandoned:
        text = f"`mera schedule` was last running {relative(planned.written)}, so no cycle will start."
        yield Alarm("schedule", "ticket", text, "Start it again, or delete .mera/schedule.json.", "/cycles")
    if (run := latest_run(workload)) and run.state == "failed":
        text = f"The last cycle failed {relative(run.updated)}."
        yield Alarm("cycle failed", "note" if run.is_bad_input else "ticket", text, run.cause, f"/cycles/{run.id}")
    used = (*live.former_champions, *live.aliases.values())
    if (
        newest
        and newest.verdict == "admitted"
        and newest.number not in used
        and not live.was_rolled_back(newest.released)
    ):
        text = f"Version {newest.number} was admitted, and waits for a decision."
        yield Alarm("decision", "note", text, link=f"/candidates/{newest.number}")
    if disabled := workload.disabled.read():
        text = f"The teacher stands in for {counted(len(disabled), 'disabled experience')}."
        yield Alarm("disabled", "note", text, link="/skills")
