"""Each call that reaches the teacher says why, and what to do."""

import re

from mera.runtime import reasons
from mera.workload.settings import Settings
from tests.helpers import ROOT, request
from tests.integration.gateway.rig import in_process


def test_the_header_and_the_metrics_name_the_fix(loop, teacher, tmp_path):
    with in_process(loop, tmp_path, teacher.url) as gateway:
        reply = gateway.send(request("Hi").body)
        metrics = gateway.send(None, "/metrics").text
    assert reply.headers["x-mera-reason"].startswith("no champion: None has been promoted, or it was rolled back.")
    assert re.search(r'mera_reason_info{fix="None has been promoted.*",reason="no champion"} 1', metrics)


def test_a_label_never_holds_a_word_of_the_request():
    given = ("uses the parameter zq1", "uses the zq1 API", "check failed: zq1", "uses another model")
    kinds = ["uses the parameter", "unsupported", "check failed", "uses another model"]
    assert list(map(reasons.kind_of, given)) == kinds


def test_every_setting_and_command_that_a_fix_names_exists():
    text, commands = " ".join(reasons._FIXES.values()), (ROOT / "docs/reference/commands.md").read_text()
    named = re.findall(r"\b([a-z]+)\.([a-z_]+)\b", text)
    assert len(named) > 8
    assert [pair for pair in named if not hasattr(getattr(Settings(), pair[0]), pair[1])] == []
    assert [one for one in re.findall(r"`(mera[a-z ]*[a-z])", text) if f"`{one}" not in commands] == []
