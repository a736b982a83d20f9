"""Commands that set a workload up and fill its lake."""

from dataclasses import asdict
from pathlib import Path

import click

from mera.cli.session import Session, command
from mera.cli.text import table_text


@command
@click.argument("folder", metavar="[DIR]", default=".", type=click.Path(path_type=Path))
def init(session: Session, folder: Path) -> None:
    """Write a short mera.toml that works unedited."""
    from mera.workload.folder import create_workload, settings_text

    session.folder /= folder
    path = create_workload(session.folder, settings_text(session.folder))
    session.show({"path": str(path)}, f"Wrote {path}.\nNext: {session.command('cycle YOUR_LOG.jsonl')}")


@command
@click.argument("paths", metavar="PATH...", nargs=-1, required=True)
def ingest(session: Session, paths: tuple[str, ...]) -> None:
    """Add traces to the lake, from files, folders, globs or s3://."""
    from mera.traces.ingest import ingest as ingest_sources
    from mera.traces.sources import find_sources

    with session.workload() as workload:
        result = ingest_sources(workload.lake, find_sources(session.locate(paths)))
    session.show(asdict(result), result.summary + (f"\nNext: {session.command('cycle')}" if result.slices else ""))


@command
@click.argument("query")
def sql(session: Session, query: str) -> None:
    """Run read-only SQL on slices, steps, signatures and quarantine."""
    from mera.traces.sql import query as run_query

    with session.workload() as workload:
        rows = run_query(workload.lake.head(), query)
    session.show(rows, "" if session.json else table_text(rows))
