"""Experiences through the real command: a cycle with whole episodes, then listing, disabling and sharing them."""

import json
import os
from functools import partial

import pytest

from mera.demo.traffic import write_traffic
from tests.helpers import mera, mera_json

pytestmark = pytest.mark.slow
SETTINGS = """
[gate]
max_quality_drop = 0.2
[episodes]
environment = "help-desk"
count = 50
report_count = 20
max_success_drop = 0.1
"""


@pytest.fixture(scope="module")
def desk(tmp_path_factory):
    folder = tmp_path_factory.mktemp("desk")
    (folder / "mera.toml").write_text(SETTINGS)
    write_traffic(folder / "log.jsonl", 1000)
    environment = os.environ | {"MERA_EXPERIENCES__ENABLED": "true"}
    return folder, mera_json("-C", folder, "cycle", "--quick", "log.jsonl", env=environment)


def test_a_cycle_admits_experiences_on_calls_and_on_whole_episodes(desk):
    folder, result = desk
    report = result["report"]
    assert (result["verdict"], report["episodes"]["episodes"]) == ("admitted", 20)
    assert report["no_model_share"] > 0.3
    assert report["gate"]["episodes"][0]["scores"]["episodes"] == 50
    assert report["episodes"]["cost_per_completed_task"] < report["episodes"]["teacher_cost_per_completed_task"]
    text = mera("-C", folder, "report").stdout
    assert all(line in text for line in ("  experiences", "On 20 fresh episodes", "Then, on whole episodes"))
    assert mera_json("-C", folder, "replay", 1, "log.jsonl")["no_model_share"] > 0.3


def test_experiences_are_searched_disabled_and_shared(desk, tmp_path):
    skills = partial(mera_json, "-C", desk[0], "skills")
    listed = skills("list")["experiences"]
    (found,) = skills("search", "TOO LATE", "escalate(")["experiences"]
    assert (found["level"], found["success_rate"], len(found["tapes"])) == ("low", 1, 5)
    assert found["support"] > 10
    assert "skills disable ID`" in mera("-C", desk[0], "skills", "list").stdout
    assert "skills list --version 1`" in mera("-C", desk[0], "skills", "search", "zebra").stdout

    assert skills("disable", found["id"][:8]) == {"disabled": [found["id"]]}
    assert skills("export", file := tmp_path / "shared.json")["experiences"] == len(listed) - 1
    assert found["tapes"][0] not in file.read_text()
    assert skills("enable", found["id"]) == {"disabled": []}
    refused = mera("-C", desk[0], "skills", "disable", "zzz")
    assert (refused.returncode, "'zzz' names no experience" in refused.stderr) == (2, True)

    mera_json("init", other := tmp_path / "other")
    assert mera_json("-C", other, "skills", "import", file) == {"experiences": len(listed) - 1}
    stored = json.loads((other / ".mera" / "experiences" / "imported.json").read_text())
    assert stored == json.loads(file.read_text())
