"""What every command shares: its workload, `--json`, and how results and errors leave."""

import shlex
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click
import orjson

from mera.api import InProcess, Release
from mera.cli.text import printable
from mera.core.artifacts import ARTIFACTS

if TYPE_CHECKING:
    from mera.workload.folder import Workload


@dataclass
class Session(InProcess):
    """The Python API in this process, and what a command needs beside it."""

    json: bool = False
    told: tuple[str, ...] = ()
    """The warnings that were shown as soon as a rollback took effect."""

    def workload(self) -> AbstractContextManager["Workload"]:
        return self._opened()

    def locate(self, paths: Sequence[str]) -> list[str]:
        return self._located(*paths)

    def show(self, value: Any, text: str, then: str = "") -> None:
        """`then` is the command to run next, without its `mera`."""
        lines = [text, f"Next: {self.command(then)}"] if then else [text]
        click.echo(orjson.dumps(value, default=_plain) if self.json else printable("\n".join(filter(None, lines))))

    def command(self, rest: str) -> str:
        """A command to suggest, spelled so that it works from where the user is."""
        return f"mera {rest}" if self.folder == Path() else f"mera -C {shlex.quote(str(self.folder))} {rest}"

    def _rolled_back(self, release: Release) -> None:
        if not self.json:  # The person on call hears first.
            self.show(None, "\n".join([release.text, *release.warnings]))
            self.told = release.warnings


def _plain(value: object) -> object:
    if isinstance(value, Decimal):
        return int(value) if value == int(value) and abs(value) < 2**63 else float(value)
    return str(value)


def json_option(function: Callable[..., None]) -> Callable[..., None]:
    """`--json` may come before the command's name or after it."""

    def remember(context: click.Context, _: click.Parameter, value: bool) -> None:
        context.ensure_object(Session).json |= value

    help = "Print one JSON value."
    return click.option("--json", is_flag=True, expose_value=False, callback=remember, help=help)(function)


of_option = click.option(
    "--of",
    "artifact",
    type=click.Choice(ARTIFACTS),
    default="cascade",
    help="Which versions are meant. The default is cascade.",
)


def command(example: str) -> Callable[[Callable[..., None]], click.Command]:
    """`example` is what follows `mera`. It ends the command's help."""
    epilog = f"\b\nExample:\n  mera {example}"  # click leaves a paragraph that starts so unwrapped.
    return lambda function: click.command(epilog=epilog)(json_option(click.pass_obj(function)))
