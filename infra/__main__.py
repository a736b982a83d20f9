"""The commands behind `make stack`."""

import os
import signal
import subprocess
import sys
from contextlib import suppress

import click

from infra.compose import ROOT, variables
from infra.preparing import PUBLIC_PORTS, on_this_machine, prepare
from infra.stack import Stack
from mera.core.errors import MeraError
from mera.storage.store import Store
from mera.workload.folder import SETTINGS_FILE

_ENV, _WORKLOADS, _FOLDER = ROOT / ".env", ROOT / "workloads", ROOT / ".stack"


@click.group()
def infra() -> None:
    """Run docker-compose.yml's services, with or without Docker."""


@infra.command("prepare")
def prepare_() -> None:
    """Write new secrets to .env, and a first workload. Nothing is replaced."""
    settings = _WORKLOADS / prepare(_ENV, _WORKLOADS).get("STACK_WORKLOAD", "main") / SETTINGS_FILE
    click.echo(
        f"The secrets are in {_ENV}, and the workloads in {_WORKLOADS}.\n"
        f"Set teacher.base_url in {settings}, and add that provider's key to .env as OPENAI_API_KEY.\n"
        "Next: `docker compose up --wait`, or `make stack` for plain processes"
    )


@infra.command()
def up() -> None:
    """Run the services as plain processes, until Ctrl-C."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    signal.signal(signal.SIGHUP, signal.default_int_handler)
    with suppress(KeyboardInterrupt), Store(_FOLDER).lock("stack", wait=False), _stack() as stack:
        ports = dict(variables()) | dict(stack.values)
        for name in PUBLIC_PORTS:
            click.echo(f"{name.split('_')[1].lower():<12}http://127.0.0.1:{ports[name]}")
        click.echo(f"Keys and passwords are in {_ENV}, and logs in {_FOLDER / 'logs'}. Ctrl-C stops it.")
        click.echo(f"Next, in another terminal: {sys.executable} -m infra exec prefect-worker mera doctor")
        signal.pause()


@infra.command("exec", context_settings={"ignore_unknown_options": True, "allow_interspersed_args": False})
@click.argument("service")
@click.argument("command", nargs=-1, required=True)
def exec_(service: str, command: tuple[str, ...]) -> None:
    """Run a command with a service's settings, as `docker compose exec` does."""
    if service not in (stack := _stack()).services:
        raise click.UsageError(f"There is no service {service!r}. Choose from {', '.join(stack.services)}.")
    sys.exit(subprocess.call(command, **stack.inside(service)))


def _stack() -> Stack:
    return Stack(prepare(_ENV, _WORKLOADS) | dict(os.environ) | on_this_machine(_FOLDER, _WORKLOADS), say=click.echo)


if __name__ == "__main__":
    try:
        infra()
    except MeraError as error:
        click.echo(error, err=True)
        sys.exit(error.exit_code)
