"""Commands that show and change what is served."""

from contextlib import suppress
from dataclasses import asdict
from typing import TYPE_CHECKING

import click

from mera.api import Release
from mera.cli.session import Session, command, of_option
from mera.core.artifacts import Artifact
from mera.core.errors import MeraError
from mera.core.values import Json, counted

if TYPE_CHECKING:
    from mera.release.health import Health
    from mera.release.live import Live, LiveRecord
    from mera.release.prompt_edits import EditStatus
    from mera.release.registry import Version
    from mera.release.status import Outcomes
    from mera.workload.folder import Workload

_DIFF_LINES = 30
_HEADINGS = {"page": "ACT NOW", "ticket": "WARNING", "note": "note"}
_WARNING_KINDS = ("failing", "serving less", "unreadable")
"""The alarms that `warnings` repeats in `--json`."""
_force = click.option("--force", is_flag=True, help="Release a version that was not admitted, or was rolled back.")
_reason = click.option("--reason", default="", help="Why, for the history. Needed with --force.")


@command("-C my-agent status")
def status(session: Session) -> None:
    """Show whether a person is needed, what is live, and what the evidence says of it."""
    from mera.lake.queries import sharing
    from mera.release.artifacts import used_records
    from mera.release.changes import stage_text
    from mera.release.controller import Releases
    from mera.release.health import health_of
    from mera.release.live import LiveRecord
    from mera.release.patience import give_up_on_mlflow_soon
    from mera.release.prompt_edits import with_new_prompts
    from mera.release.savings import savings_of
    from mera.release.status import Standing, teacher_reasons
    from mera.release.versions import open_registry

    give_up_on_mlflow_soon()
    with session.workload() as workload:
        troubles, latest = Releases(workload).catch_up(), None
        if has_mlflow := workload.has_registry and not any(text.startswith("MLflow") for text in troubles):
            latest = open_registry(workload).latest()
        live, snapshot = LiveRecord(workload.store).read(), with_new_prompts(workload, workload.snapshot("never"))
        with sharing():
            health, saved = health_of(workload, snapshot, live, latest, troubles), savings_of(workload, snapshot)
            reasons = teacher_reasons(snapshot)
        others = {
            one.artifact: _companion(workload, one, health.outcomes.get(one.artifact), has_mlflow)
            for one in used_records(workload)[1:]
        }
    standing = health.standing or Standing({}, None, [], [])
    name, uri = workload.settings.workload.name, workload.mlflow_uri
    lines = {alias: f"version {number}" if number else "none" for alias, number in live.aliases.items()}
    if not live.champion:
        lines["champion"] = "none: the teacher answers everything" + " but the canary's share" * bool(live.canary)
    if live.canary:
        lines["canary"] = stage_text(live.canary).removesuffix(".")
    evidence: Json = {}
    for alias, (seen, ruling) in standing.judged.items():
        evidence[alias] = seen.summary() | asdict(ruling)
        lines[alias] += f". {ruling.reason}"
    if covered := standing.coverage:
        lines["coverage"] = f"{covered.student_share:.0%} of the last {covered.calls:,} calls"
        lines["coverage"] += "".join(f", {part:.0%} by {tier}" for tier, part in covered.tiers.items())
    if saved.served > saved.unpriced:
        lines["saved"] = f"about {saved.net:,.2f} dollars on {saved.calls:,} calls, net of training"
    alarms, caveats = [(one, f"{one.text} {one.action}".strip()) for one in health.alarms], []
    if saved.unpriced or saved.unpriced_audits:
        left_out = f"{counted(saved.unpriced, 'call')} and {counted(saved.unpriced_audits, 'audit')}"
        caveats.append(
            f"The saving leaves out {left_out} whose price is unknown. See [prices] in docs/reference/settings.md."
        )
    if saved.unread:
        caveats.append(f"{saved.unread:,} reports can't be read, so the saving leaves their versions out.")
    lines["newest"] = f"version {latest.number}, {latest.verdict}" if latest else "none known"
    lines |= {artifact: line for artifact, (_, line) in others.items()}
    warnings = [*(text for one, text in alarms if one.kind in _WARNING_KINDS), *caveats]
    lines["MLflow"] = f"model {name} at {uri}"
    value: Json = {**live.aliases, "newest": latest and latest.number, "model_name": name, "mlflow_uri": uri}
    value |= {"canary_share": live.canary and live.canary.share, "evidence": evidence, "warnings": warnings}
    value |= {artifact: shown for artifact, (shown, _) in others.items()}
    value |= {"teacher_reasons": list(map(asdict, reasons)), "edits": list(map(asdict, standing.edits))}
    gateways = [beat.model_dump(mode="json") | {"is_running": beat.is_running} for beat in health.gateways]
    value |= {"health": health.status, "alarms": list(map(asdict, health.alarms)), "gateways": gateways}
    rows = [(_HEADINGS[one.severity], text) for one, text in alarms]
    rows += [("health", "ok")] * (health.status == "ok")
    rows += [("gateway", f"{beat.url} on {beat.host}") for beat in health.gateways if beat.is_running]
    rows += [*lines.items(), *(("teacher", f"{one.share:.0%} {one.reason}. {one.fix}") for one in reasons)]
    rows += [row for edit in standing.edits for row in _edit_rows(edit)]
    rows += [("WARNING", text) for text in caveats]
    value |= {"coverage": covered and asdict(covered), "savings": asdict(saved) | {"net": saved.net}}
    session.show(value, "\n".join(f"{a:<9} {b}" for a, b in rows), _next_step(live, latest, health))


def _next_step(live: "Live", latest: "Version | None", health: "Health") -> str:
    """Nothing, where a gateway serves and no newer version waits. An urgent alarm names its own step."""
    if health.status != "ok":
        return ""
    if health.standing and (canary := health.standing.judged.get("canary")) and canary[1].is_proven:
        return f"promote {live.aliases['canary']}"
    if latest is None:
        return "inspect"
    if latest.number not in live.aliases.values() and not (live.champion and latest.verdict != "admitted"):
        return f"report {latest.number}"
    return "" if any(beat.is_running for beat in health.gateways) else "serve"


def _edit_rows(edit: "EditStatus") -> list[tuple[str, str]]:
    cost = "" if edit.dollars is None else f", which has cost about {edit.dollars:,.2f} dollars in savings"
    cost += f" ({edit.dollars_a_day:,.2f} a day)" if edit.dollars_a_day else ""
    head = f"{edit.predecessor} became {edit.signature}. The teacher has had {counted(edit.calls, 'call')}{cost}."
    hidden = [f"  … and {counted(more, 'more line')} in --json"] if (more := len(edit.diff[_DIFF_LINES:])) else []
    return [("edit", head), *(("", line) for line in (*edit.diff[:_DIFF_LINES], *hidden, edit.text))]


def _companion(
    workload: "Workload", record: "LiveRecord", outcomes: "Outcomes | None", has_mlflow: bool
) -> tuple[Json | None, str]:
    """The library's or the solo's part of the status: its value and its line."""
    from mera.release.versions import model_name, open_registry

    artifact = record.artifact
    try:
        live = record.read()
    except MeraError:  # An alarm gives the cause.
        return None, "unknown, so none is in service"
    newest = open_registry(workload, artifact).latest() if has_mlflow else None
    line = f"version {live.champion.version} is the champion" if live.champion else "no champion"
    line += ", since the kill switch was used" * live.halted
    if outcomes:
        line += f", and {outcomes.success:.0%} of its {counted(outcomes.episodes, 'reported episode')} succeeded"
    line += f". The newest is version {newest.number}, {newest.verdict}" if newest else ""
    value: Json = {"champion": live.aliases["champion"], "previous": live.aliases["previous"], "halted": live.halted}
    value |= {"newest": newest and newest.number, "model_name": model_name(workload, artifact)}
    return value | {"outcomes": outcomes and asdict(outcomes)}, line


@command("promote 1")
@click.argument("version")
@_force
@_reason
@of_option
def promote(session: Session, version: str, force: bool, reason: str, artifact: Artifact) -> None:
    """Make an admitted version the champion, at once."""
    release = session.promote(version, reason=reason, force=force, of=artifact)
    _show(session, release, "serve" if artifact == "cascade" and _lacks_a_gateway(session) else "status")


def _lacks_a_gateway(session: Session) -> bool:
    from mera.release.heartbeats import heartbeats
    from mera.workload.folder import Workload

    with suppress(MeraError, OSError):  # The release has been made, and `mera status` gives the cause.
        return not any(beat.is_running for beat in heartbeats(Workload.open(session.folder).store))
    return False


@command("canary start 2")
@click.argument("version")
@_force
@_reason
@of_option
def start(session: Session, version: str, force: bool, reason: str, artifact: Artifact) -> None:
    """Run a version in shadow, and then on growing shares. One with too little evidence waits there for its proof."""
    from mera.release.controller import Releases

    with session.workload() as workload:
        outcome = Releases(workload, artifact=artifact).start_canary(version, reason, force=force)
    then = "serve" if _lacks_a_gateway(session) else "status"
    _show(session, Release._of(outcome), then, canary_share=outcome.live.canary and outcome.live.canary.share)


@command("canary check")
def check(session: Session) -> None:
    """Look at the evidence now, and step, promote or roll back. Gateways and the schedule do this by themselves."""
    from mera.release.live import LiveRecord
    from mera.release.monitor import watch
    from mera.release.patience import give_up_on_mlflow_soon

    give_up_on_mlflow_soon()
    with session.workload() as workload:
        text = watch(workload)
    session.show(LiveRecord(workload.store).read().aliases | {"text": text}, text, "status")


canary = click.Group("canary", [start, check], help="Let a version earn its traffic in steps.")


@command('rollback --reason "Refunds go to the wrong team"')
@click.option("--reason", required=True, help="Why, for the history and the next person on call.")
@click.option("--to-teacher", is_flag=True, help="The kill switch: stop the cascade, the programs and the solo.")
@click.option("--version", type=int, help="Only this version. If it is not being served, nothing changes.")
@of_option
def rollback(session: Session, reason: str, to_teacher: bool, version: int | None, artifact: Artifact) -> None:
    """End the canary, else return to the previous champion, else to the teacher."""
    if to_teacher and version is not None:
        raise click.UsageError("--to-teacher takes back every version, so it can't name one.")
    release = session.rollback(reason, to_teacher=to_teacher, version=version, of=artifact)
    if session.json:
        _show(session, release, changed=release.changed, text=release.text)
    else:  # The session showed the rest as soon as it took effect.
        session.show(None, "\n".join(release.warnings[len(session.told) :]), "status")
    if not release.is_everywhere:
        raise click.exceptions.Exit(1)


@command("-C my-agent history")
@of_option
def history(session: Session, artifact: Artifact) -> None:
    """Show every change to what is served, and every action in the dashboard: who, when, why, and on what evidence."""
    from mera.release.activity import whole_history
    from mera.release.history import Event, gaps
    from mera.release.live import LiveRecord
    from mera.workload.folder import Workload

    store = Workload.open(session.folder).store
    events = whole_history(store, LiveRecord.of(store, artifact))
    changes = [event for event in events if isinstance(event, Event)]
    if lost := gaps(changes, changes[-1].revision if changes else 0):
        click.echo(f"history.jsonl was damaged, and lacks {len(lost):,} of the changes.", err=True)
    lines = [f"{e.time:%Y-%m-%d %H:%M:%S} UTC  {e.text}\n    {e.who}: {' '.join(e.reason.split())}" for e in events]
    text = "\n".join(lines) or "Nothing has been released."
    session.show([event.model_dump(mode="json") for event in events], text, "status")


def _show(session: Session, release: Release, then: str = "", **more: object) -> None:
    aliases = {"champion": release.champion, "canary": release.canary, "previous": release.previous}
    warnings = {"warnings": release.warnings} if release.warnings else {}
    session.show({**aliases, **more, **warnings}, "\n".join([release.text, *release.warnings]), then)
