"""The commands that test a workload's connections, and look after its store."""

import shlex
from dataclasses import asdict
from pathlib import Path

import click

from mera.cli.session import Session, command


@command("-C my-agent doctor")
def doctor(session: Session) -> None:
    """Test each connection, and say how to fix those that fail. It asks the teacher for nothing that costs."""
    from mera.flows.doctor import examine

    with session.workload() as workload:
        findings = examine(workload)
    width, is_ok = max(len(one.name) for one in findings), all(one.status != "failed" for one in findings)
    lines = (f"{one.status:<8}{one.name:<{width + 2}}{one.detail}" for one in findings)
    session.show({"ok": is_ok, "checks": list(map(asdict, findings))}, "\n".join(lines), "status" if is_ok else "")
    if not is_ok:
        raise click.exceptions.Exit(1)


@command("repair --from backups/monday")
@click.option("--from", "source", metavar="DIR", type=click.Path(path_type=Path), help="A backup to take files from.")
@click.option("--accept-loss", is_flag=True, help="Go on without what can't be repaired.")
def repair(session: Session, source: Path | None, accept_loss: bool) -> None:
    """Check every stored file, and repair those that are damaged or missing. It deletes none."""
    from mera.maintenance.backup import require_own, verified
    from mera.maintenance.repair import repair as run
    from mera.release.patience import give_up_on_mlflow_soon

    give_up_on_mlflow_soon()
    with session.workload() as workload:
        if source:
            require_own(workload, verified(source))
        done = run(workload, source, accept_loss=accept_loss)
    lines = [f"{kind:<10}{text}" for kind, texts in asdict(done).items() for text in texts]
    if done.damaged:
        lines.append("Name a backup with --from DIR, or go on without these with --accept-loss.")
        lines += ["A backup from before a `mera forget` or `mera restore` can't give back text."] * bool(source)
    session.show(
        {"ok": not done.damaged} | asdict(done),
        "\n".join(lines) or "Nothing is damaged.",
        "status" if lines and not done.damaged else "",
    )
    if done.damaged:
        raise click.exceptions.Exit(1)


@command("-C my-agent tidy")
def tidy(session: Session) -> None:
    """Compact the lake, and drop the conversations older than lake.keep_days. A scheduled cycle does this too."""
    from mera.maintenance.tidying import tidy as run

    with session.workload() as workload:
        done = run(workload)
    session.show(asdict(done), done.summary, "inspect")


@command("backup backups/monday")
@click.argument("folder", metavar="DIR", type=click.Path(path_type=Path))
def backup(session: Session, folder: Path) -> None:
    """Copy the lake, the versions and what is live to a new folder. Gateways and cycles may go on running."""
    from mera.maintenance.backup import back_up

    with session.workload() as workload:
        made = back_up(workload, folder)
    rest = " Back up MLflow's database too." if workload.settings.services.mlflow_uri else ""
    text = f"Wrote {len(made.files):,} files to {folder}. They hold your traces.{rest}"
    text += f"\nKeep it on another disk. To use it, run `mera restore {shlex.quote(str(folder))}` in an empty workload."
    session.show({"path": str(folder.resolve()), "files": len(made.files)}, text)


@command("restore backups/monday")
@click.argument("folder", metavar="DIR", type=click.Path(path_type=Path))
@click.option("--traces-only", is_flag=True, help="Leave out the versions, to move to another MLflow.")
def restore(session: Session, folder: Path, traces_only: bool) -> None:
    """Fill an empty workload from a backup."""
    from mera.maintenance.backup import restore as run
    from mera.release.live import LiveRecord

    with session.workload() as workload:
        made = run(workload, folder, traces_only=traces_only).made
        aliases = LiveRecord(workload.store).read().aliases
    serving = f"Version {aliases['champion']} is the champion" if aliases["champion"] else "There is no champion"
    text = f"Restored the backup of {made:%Y-%m-%d %H:%M} UTC. {serving}. Repeat any rollback or `mera forget` since."
    if workload.settings.services.mlflow_uri and not traces_only:
        text += " Once MLflow's database is back, `mera repair` writes its artifacts again."
    session.show({"made": made} | aliases, text, "status")
