"""Generates the settings and command references. `make reference` writes them; a test fails when they are stale."""

import json

import click

from mera.cli.main import mera
from mera.workload.settings import all_fields
from tests.helpers import ROOT

MARK = "<!-- `make reference` writes what follows. -->\n"


def settings():
    rows = (
        f"| `{name}` | {'unset' if field.default is None else f'`{json.dumps(field.default)}`'} | {field.description} |"
        for name, field in all_fields()
    )
    return "\n".join(["| Setting | Default | Meaning |", "|---|---|---|", *rows])


def every_command(group, prefix=""):
    for name, command in group.commands.items():
        is_group = isinstance(command, click.Group)
        yield from every_command(command, f"{name} ") if is_group else [(prefix + name, command)]


def commands():
    sections = []
    for name, command in every_command(mera):
        context = click.Context(command, info_name=f"mera {name}")
        usage = " ".join(piece for piece in command.collect_usage_pieces(context) if piece != "[OPTIONS]")
        options = (param.get_help_record(context) for param in command.params if param.name != "json")
        lines = [f"- `{flag}`: {text}" for flag, text in filter(None, options) if text]
        heading = f"### `{f'mera {name} {usage}'.strip()}`"
        example = f"Example: `{command.epilog.splitlines()[-1].strip()}`"
        sections.append("\n\n".join(filter(None, [heading, command.help, "\n".join(lines), example])))
    return "\n\n".join(sections)


def pages():
    for name, generate in (("settings", settings), ("commands", commands)):
        path = ROOT / "docs/reference" / f"{name}.md"
        yield path, f"{path.read_text().partition(MARK)[0]}{MARK}\n{generate()}\n"


if __name__ == "__main__":
    for path, text in pages():
        path.write_text(text)
