"""Commands that inspect and release registered versions."""

from dataclasses import asdict

import click

from mera.cli.session import Session, command
from mera.cli.text import evidence_text, report_text, scores_text
from mera.core.errors import InputError
from mera.core.values import Json


@command
@click.argument("version", required=False)
def report(session: Session, version: str | None) -> None:
    """Show the gate's evidence for a version, by number or alias. The default is the newest."""
    from mera.gate.report import Report

    with session.workload() as workload:
        found = workload.registry().version(version)
        stored = Report.load(workload.report_path(found.report_id))
    session.show(stored.model_dump(mode="json"), f"{report_text(found.number, stored)}\n\n{evidence_text(stored)}")


@command
@click.argument("version")
@click.argument("paths", metavar="PATH...", nargs=-1, required=True)
def replay(session: Session, version: str, paths: tuple[str, ...]) -> None:
    """Score a version on traces, without storing them."""
    from mera.gate.replay import replay as replay_slices
    from mera.gate.report import score
    from mera.runtime.cascade import Student
    from mera.runtime.state import adapter_of, open_state
    from mera.traces.dataset import count_in_train, read_slices

    with session.workload() as workload:
        found = workload.registry().version(version)
        folder = workload.states / found.content_hash
        state = open_state(folder)
        slices, rejected = read_slices(workload.sources(session.locate(paths)), workload.settings.ingest)
        first = f" The first: {rejected[0]}." if rejected else ""
        skipped = f"{len(rejected):,} bad records were skipped.{first}" if rejected else ""
        if not slices:
            raise InputError(f"There are no calls to replay in {', '.join(paths)}. {skipped}".strip())
        in_train = count_in_train(workload.lake.head(), slices)
        student = Student(state, state.load_model(adapter_of(folder)))
        scores = score(replay_slices(student, state.verifiers.grade(), slices, "Replaying"), workload.settings.prices)
    text = f"Version {found.number} on {scores.slices:,} calls:\n{scores_text(scores)}\n{skipped}".strip()
    if in_train:
        text += f"\n{in_train:,} of these calls are in the train split, so the figures flatter the student."
    session.show(scores.model_dump(mode="json") | {"skipped": len(rejected), "in_train": in_train}, text)


@command
def status(session: Session) -> None:
    """Show what is live."""
    from mera.workload.coverage import coverage

    with session.workload() as workload:
        registry = workload.registry()
        aliases, latest, live = registry.aliases(), registry.latest(), workload.live.read().champion
        covered = coverage(workload, workload.snapshot("never"), live) if live else None
    name, uri = workload.settings.workload.name, workload.mlflow_uri
    lines = {alias: f"version {number}" if number else "none" for alias, number in aliases.items()}
    if not aliases["champion"]:
        lines["champion"] = "none: the teacher answers everything"
    lines["newest"] = (
        f"version {latest.number}, {latest.verdict}" if latest else f"none: run {session.command('cycle')}"
    )
    lines["MLflow"] = f"model {name} at {uri}"
    value: Json = aliases | {"newest": latest and latest.number, "model_name": name, "mlflow_uri": uri}
    value |= {
        "coverage": covered and asdict(covered),
        "warnings": [covered.warning] if covered and covered.warning else [],
    }
    if covered:
        lines["coverage"] = f"{covered.student_share:.0%} of the last {covered.calls:,} calls"
    if covered and covered.warning:
        lines["WARNING"] = covered.warning
    session.show(value, "\n".join(f"{label:<9} {text}" for label, text in lines.items()))


@command
@click.argument("version")
@click.option("--force", is_flag=True, help="Promote a version that the gate did not admit.")
@click.option("--reason", default="", help="Why. Needed with --force, and kept as a tag on the version.")
def promote(session: Session, version: str, force: bool, reason: str) -> None:
    """Make an admitted version the champion."""
    if force and not reason.strip():
        raise InputError("--force overrides the gate, so it needs --reason TEXT.")
    with session.workload() as workload, workload.lock("promotion"):
        from mera.release.promotion import promote as promote_version

        registry = workload.registry()
        found = registry.version(version)
        replaced = registry.aliases()["champion"]
        promote_version(registry, found, workload.states, workload.live, reason if force else None)
        aliases = registry.aliases()
    text = f"Version {found.number} is the champion."
    if replaced not in (None, found.number) and found.parent != str(replaced):
        text += f" The gate never compared its cost with that of version {replaced}, which it replaces."
    session.show(aliases, text)
