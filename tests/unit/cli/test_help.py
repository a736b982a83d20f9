"""What a person sees of the command line before, and while, a command works."""

import shlex
import time

import click
import pytest

import mera as package
from mera.cli.main import JOBS
from mera.cli.main import mera as root
from mera.cli.session import Session
from mera.core import terminal
from tests.helpers import mera
from tests.reference import every_command


def test_the_help_lists_every_command_once_under_a_job():
    sections = dict(part.split(":\n", 1) for part in mera("--help").stdout.split("\n\n") if ":\n" in part)
    listed = [line.split()[0] for job in JOBS for line in sections[job].splitlines() if line[2] != " "]
    assert sorted(listed) == sorted(root.commands)


@pytest.mark.parametrize("name", dict(every_command(root)))
def test_a_commands_help_ends_with_an_example_that_parses(name):
    program, *rest = shlex.split(mera(*name.split(), "--help").stdout.partition("Example:\n")[2])
    command, context = root, None
    while isinstance(command, click.Group):
        context = click.Context(command, context, obj=Session())
        _, command, rest = command.resolve_command(context, command.make_parser(context).parse_args(rest)[1])
    command.make_context(name, rest, context)
    assert (program, command) == ("mera", dict(every_command(root))[name])


def test_work_that_reports_no_stage_is_shown_only_once_it_is_slow(tmp_path, capfd, monkeypatch):
    with terminal.working(tmp_path / "log"):
        pass
    assert capfd.readouterr().err == ""
    monkeypatch.setattr(terminal, "_PATIENT_SECONDS", 0.02)
    with terminal.working(tmp_path / "log"):
        time.sleep(0.5)
    assert capfd.readouterr().err.count("Working, ") == 1


def test_a_folder_that_cannot_be_made_gives_the_cause_and_a_fix(tmp_path):
    (tmp_path / "file").touch()
    done = mera("init", tmp_path / "file" / "agent")
    assert (done.returncode, done.stderr.count("\n")) == (1, 1)
    assert "Not a directory" in done.stderr
    assert "Check that the path exists" in done.stderr


def test_every_public_name_can_be_imported():
    assert [getattr(package, name).__name__ for name in package.__all__] == package.__all__
