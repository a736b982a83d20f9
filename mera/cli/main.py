"""The entry point. Commands import what they need when they run, so that `mera --help` is instant."""

import signal
import sys
from collections.abc import Sequence
from pathlib import Path

import click

from mera.cli import chain, cycles, data, labels, releases, serving, skills, tapes, upkeep, versions
from mera.cli.session import Session, json_option
from mera.cli.text import printable
from mera.core.cores import size_thread_pools
from mera.core.errors import MeraError
from mera.core.processes import collect_garbage_rarely
from mera.core.telemetry import turn_off_telemetry
from mera.core.terminal import failure_text, silence_exit

JOBS: dict[str, list[click.Command]] = {
    "Get started": [cycles.demo, data.init, data.ingest, data.inspect],
    "Train and judge a version": [cycles.cycle, versions.report, versions.judge, versions.replay, labels.labels],
    "Serve and release": [
        serving.serve,
        releases.promote,
        releases.canary,
        releases.rollback,
        cycles.schedule,
        versions.adapter,
    ],
    "See what is live": [releases.status, releases.history, serving.ui],
    "Work with the recorded calls": [data.sql, data.export, data.forget],
    "Work with an agent's skills and episodes": [skills.skills, tapes.tape, chain.chain],
    "Look after a workload": [upkeep.doctor, upkeep.repair, upkeep.tidy, upkeep.backup, upkeep.restore],
}


class _ByJob(click.Group):
    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        width = max(map(len, self.commands))
        for job, commands in JOBS.items():
            with formatter.section(job):
                formatter.write_dl([(str(one.name).ljust(width), one.get_short_help_str(200)) for one in commands])


@click.group(
    cls=_ByJob,
    commands=[one for commands in JOBS.values() for one in commands],
    context_settings={"help_option_names": ["-h", "--help"]},
    epilog="To see it work, run `mera demo`. For a command's options and an example, run `mera COMMAND --help`.",
)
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
    """The exit code: 0 done, 1 it failed, 2 the input or the command is wrong."""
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
    except Exception as error:
        message, code = failure_text(error, session.log), 1
    click.echo(printable(message), err=True)
    if session.json:
        session.show({"error": message}, "")
    return code


def main() -> None:
    # As an interrupt, SIGTERM unwinds the stack and so stops the Ray and the Prefect server that we started.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    collect_garbage_rarely()
    session = Session()
    code = run(sys.argv[1:], session)
    if session.log:
        silence_exit(session.log)
    sys.exit(code)
