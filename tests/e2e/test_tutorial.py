"""The tutorial's own scripts and commands, in one shell. Only its install, its download and its ports are replaced."""

import csv
import itertools
import json
import os
import re
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest

from benchmarks.running import free_port
from tests.helpers import ROOT
from tests.manual import code_blocks

pytestmark = pytest.mark.slow
BLOCKS = code_blocks(ROOT / "docs/tutorial.md")
INSTALL, DOWNLOAD, *STEPS = [text for language, _, text in BLOCKS if language == "sh"]
# In the order that the tables number them by.
MESSAGES = {
    "billing": "send me the invoice",
    "country_support": "Which countries do you support?",
    "Security": "cancel my password",
}


def write_download(folder):
    """Synthetic files with the names and the columns of the public ones."""
    dev, test, categories = (folder / name for name in re.findall(r"\w+\.(?:csv|json)", DOWNLOAD))
    categories.write_text(json.dumps(sorted(MESSAGES)))
    endings = [" ".join(words) for n in range(5) for words in itertools.product(["", "please", "to", "me"], repeat=n)]
    rows = [(f"{text} {end}".strip(), n, n) for end in endings for n, text in enumerate(MESSAGES.values())]
    for path, part in ((dev, rows[:200]), (test, rows[200:])):
        with path.open("w", newline="") as file:
            csv.writer(file).writerows([("text", "label", "gpt-label"), *part])


def run_in_one_shell(script, folder, **environment):
    """What it printed. Its servers end with it, even if it fails halfway."""
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    with (folder / "printed.txt").open("w") as printed:
        options = {"cwd": folder, "env": os.environ | {"PATH": path} | environment, "start_new_session": True}
        shell = subprocess.Popen(["bash", "-eu", "-c", script], stdout=printed, stderr=printed, **options)
        try:
            shell.wait(600)
        finally:
            with suppress(ProcessLookupError):
                os.killpg(shell.pid, signal.SIGKILL)
    text = (folder / "printed.txt").read_text()
    assert shell.returncode == 0, text
    return text


@pytest.mark.usefixtures("own_tiers")
def test_it_leads_from_the_tables_to_a_served_call_and_back_to_the_teacher(tiny, tmp_path):
    assert "make install" in INSTALL
    ports = {"8000": str(free_port()), "8001": str(free_port())}

    def on_free_ports(text):
        return re.sub("|".join(ports), lambda port: ports[port[0]], text)

    write_download(tmp_path)
    for name, text in [(title, text) for language, title, text in BLOCKS if language == "python"]:
        (tmp_path / name).write_text(on_free_ports(text))
    settings = {"MERA_ENCODER__MODEL": str(tiny("bert")), "MERA_GATE__MAX_QUALITY_DROP": "0.1"}
    printed = run_in_one_shell(on_free_ports("".join(STEPS)), tmp_path, **settings)

    assert "Version 1: admitted." in printed
    clear, vague, after_the_rollback = re.findall(r"(\S+) says (\w+)\n", printed)
    assert clear == ("mera-student-v1", "country_support")
    assert (vague[0], after_the_rollback) == ("gpt-4", ("gpt-4", "country_support"))
    assert "Practising for the real thing" in printed.rpartition(" says ")[2]
