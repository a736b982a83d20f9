"""A tiny real cycle: Prefect, Ray, MLflow and a model that is really trained, driven through the command."""

import json
import subprocess
import sys
from contextlib import suppress
from types import SimpleNamespace

import psutil
import pytest

from tests.helpers import calls, mera_json, record, request, tool, write_log

SYSTEM = "Send each message to a team. Refund at most 50 dollars."
TEAMS = {"invoice": "billing", "password": "security", "cancel": "returns"}


def traffic(numbers, system=SYSTEM):
    tools, topics = [tool("escalate", ["team"], team="string")], list(TEAMS)
    return [
        record(
            request(f"{n} {topics[n % 3]}", system=system, tools=tools), calls("escalate", team=TEAMS[topics[n % 3]])
        )
        for n in numbers
    ]


def watch(*arguments):
    """Run the command, and note the processes that it starts and the addresses that they use."""
    command = [sys.executable, "-m", "mera", "--json", *map(str, arguments)]
    seen, addresses = {}, set()
    with psutil.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        while process.poll() is None:
            with suppress(psutil.Error):
                for child in [process, *process.children(recursive=True)]:
                    seen[child] = " ".join(child.cmdline()) or seen.get(child, "")
                    addresses |= {end.ip for c in child.net_connections("tcp") for end in (c.laddr, c.raddr) if end}
            with suppress(subprocess.TimeoutExpired):
                process.communicate(timeout=0.5)
        out, err = process.communicate()
    assert process.returncode == 0, err
    return SimpleNamespace(result=json.loads(out), progress=err, processes=seen, addresses=addresses)


@pytest.fixture(scope="session")
def world(tiny, tmp_path_factory):
    """Version 1 is trained and promoted. Version 2 has no time to learn anything."""
    folder = tmp_path_factory.mktemp("cycle") / "my agent's 100%"
    mera_json("init", folder)
    (folder / "rules.py").write_text(
        "print('noise')\ndef one_call(request, reply):\n    return len(reply.tool_calls) == 1\n"
    )
    settings = (
        f"[workload]\nname = 'desk'\n[student]\nmodel = '{tiny('llama')}'\nmax_answer_tokens = 16\n"
        "[gate]\nmax_quality_drop = 0.1\narm_slices = 20\n"
        "[verify]\nchecks = ['rules:one_call']\n[train]\nlearning_rate = 0.002\n"
    )
    (folder / "mera.toml").write_text(settings)
    first = watch("-C", folder, "cycle", write_log(folder / "log.jsonl", traffic(range(900))))
    before = mera_json("-C", folder, "status")
    mera_json("-C", folder, "promote", 1)
    (folder / "mera.toml").write_text(settings + "max_minutes = 0.001\n")
    return SimpleNamespace(folder=folder, first=first, before=before, second=mera_json("-C", folder, "cycle"))
