"""The manual builds with no broken link, and its commands and settings are ones that mera accepts."""

import re
import shlex
import subprocess
import sys
import tomllib
from itertools import takewhile

import click
import pytest
from pydantic import TypeAdapter

from mera.cli.main import mera
from mera.skills.edits import Edit
from mera.verify.safety import SafetyRule
from mera.workload.settings import Settings
from tests.helpers import ROOT
from tests.manual import code_blocks

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
SHELLS = ("sh", "console")
ENDS = "();<>|&\n"


def blocks_in(*languages):
    return [(page.name, text) for page in PAGES for language, _, text in code_blocks(page) if language in languages]


def mera_commands(script):
    """The arguments of each, up to a comment, a pipe, a redirection or the next command."""
    script = re.sub(r" -c '([^']*)'", r"\n\1", script.replace("\\\n", " "))
    for start in re.finditer(r"(?m)^[^#\n]*?(?<![^\s(])mera (?=[-a-z])", script):
        words = shlex.shlex(script[start.end() :], posix=True, punctuation_chars=ENDS)
        words.whitespace, words.commenters, words.whitespace_split = " ", "", True
        yield list(takewhile(lambda word: not word or word.strip(ENDS + "#"), words))


def parse(command, arguments):
    """As click would before it ran the command."""
    context = command.make_context(command.name, list(arguments))
    if isinstance(command, click.Group):
        _, rest, _ = command.make_parser(context).parse_args(list(arguments))
        _, chosen, rest = command.resolve_command(context, rest)
        parse(chosen, rest)


def refusal_of(arguments):
    try:
        parse(mera, arguments)
    except click.exceptions.Exit:  # --help and --version
        return None
    except click.UsageError as error:
        return error.format_message()
    return None


@pytest.mark.slow
def test_it_builds_strictly_with_the_readme_and_the_changelog_and_loads_nothing_from_elsewhere(tmp_path):
    command = [sys.executable, "-m", "mkdocs", "build", "--strict", "--site-dir", tmp_path]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=300, check=False)
    assert done.returncode == 0, done.stderr
    pages = {path.name: path.read_text(encoding="utf-8") for path in tmp_path.rglob("*.html")}
    assert {"overview.html", "changelog.html"} <= set(pages)
    assert [name for name, html in pages.items() if re.search(r'<(link|script|img)\b[^>]*="(https?:)?//', html)] == []


def test_every_command_in_a_code_block_is_one_that_mera_takes():
    commands = [(name, arguments) for name, text in blocks_in(*SHELLS) for arguments in mera_commands(text)]
    assert ("tutorial.md", ["cycle", "--quick"]) in commands
    assert [(name, arguments, why) for name, arguments in commands if (why := refusal_of(arguments))] == []


@pytest.mark.parametrize(
    "line",
    [
        "mera cycles",
        "KEY=1 mera -C agent cycle --fast  # soon",
        "docker compose exec gateway mera rollback",
        "mera canary start \\\n  1 2 | cat",
        "sh -c 'cd /tmp && mera restore'",
        "mera serve --port many &",
    ],
)
def test_a_wrong_command_would_be_noticed(line):
    (arguments,) = mera_commands(line)
    assert refusal_of(arguments)


def validate(table):
    """A block is part of mera.toml, unless it is a rule's condition, a skills.toml or a plugin's pyproject.toml."""
    if set(table) == {"must"}:
        SafetyRule(name="example", tool="example", **table)
    elif all(re.fullmatch("[0-9a-f]+", name) for name in table):
        TypeAdapter(dict[str, Edit]).validate_python(table)
    elif set(table) != {"project"}:
        Settings.model_validate(table)


@pytest.mark.parametrize("name", sorted({name for name, _ in blocks_in("toml")}))
def test_every_toml_block_is_valid(name):
    for text in [text for page, text in blocks_in("toml") if page == name]:
        validate(tomllib.loads(text))
