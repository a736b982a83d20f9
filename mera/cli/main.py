"""The entry point. Commands import what they need when they run, so that `mera --help` is instant."""

import signal
import sys
import traceback
from collections.abc import Sequence
from pathlib import Path

import click

from mera.cli import chain, cycles, data, labels, releases, serving, skills, tapes, upkeep, versions
from mera.cli.session import Session, json_option
from mera.cli.terminal import silence_exit
from mera.cli.text import printable
from mera.core.cores import size_thread_pools
from mera.core.errors import MeraError, explained
from mera.core.processes import collect_garbage_rarely
from mera.core.telemetry import turn_off_telemetry

_COMMANDS = [
    data.init,
    cycles.demo,
    data.ingest,
    data.inspect,
    data.sql,
    data.export,
    data.forget,
    labels.labels,
    cycles.cycle,
    versions.judge,
    versions.replay,
    versions.report,
    skills.skills,
    tapes.tape,
    chain.chain,
    releases.status,
    releases.promote,
    releases.canary,
    releases.rollback,
    releases.history,
    cycles.schedule,
    serving.serve,
    serving.ui,
    versions.adapter,
    upkeep.doctor,
    upkeep.repair,
    upkeep.tidy,
    upkeep.backup,
    upkeep.restore,
]


@click.group(commands=_COMMANDS, context_settings={"help_option_names": ["-h", "--help"]})
@click.option(
    "-C", "folder", metavar="DIR", default=".", type=click.Path(path_type=Path), help="The workload's folder."
)
@json_option
@click.version_option(package_name="mera-ops")
@click.pass_obj
def mera(session: Session, folder: Path) -> None:
    """Move an agent's model calls to a small model, where replay proves it safe."""
    session.folder = folder


def run(arguments: Sequence[str], session: Session) -> int:
    """The exit code: 0 done, 1 it failed, 2 the input or the call is wrong."""
    turn_off_telemetry()
    size_thread_pools()
    try:
        return mera.main(list(arguments), "mera", standalone_mode=False, obj=session) or 0
    except click.ClickException as error:
        error.show()
        return error.exit_code
    except click.Abort:
        message, code = "Stopped.", 130
    except MeraError as error:
        message, code = str(error), error.exit_code
    except ModuleNotFoundError as error:
        message, code = explained(error), 1
    except Exception as error:
        message, code = explained(error) + _log_traceback(session), 1
    click.echo(printable(message), err=True)
    if session.json:
        session.show({"error": message}, "")
    return code


def _log_traceback(session: Session) -> str:
    if session.log is None:
        return ""
    try:
        with session.log.open("a", encoding="utf-8") as file:
            traceback.print_exc(file=file)
    except OSError:  # Such as the full disk that is being reported.
        return ""
    return f" The details are in {session.log}."


def main() -> None:
    # As an interrupt, SIGTERM unwinds the stack and so stops the Ray and the Prefect server that we started.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    collect_garbage_rarely()
    session = Session()
    code = run(sys.argv[1:], session)
    if session.log:
        silence_exit(session.log)
    sys.exit(code)
