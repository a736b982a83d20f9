"""Store a small synthetic workload with this release, for later ones to open: `python -m tests.releases.make`."""

import json
import os
import re
import shutil
import socket
import sys
import tarfile
from importlib.metadata import version
from pathlib import Path

from mera.core.chat import Reply
from mera.core.telemetry import turn_off_telemetry
from mera.lake.queries import query
from mera.release.live import LiveRecord
from mera.release.versions import open_registry, open_version
from mera.workload.folder import Workload
from tests.e2e.conftest import TEAMS
from tests.helpers import ROOT, calls, mera_json, record, request, tool, write_log

# MLflow stores absolute paths, so this is one that says nothing of the machine.
FOLDER = Path("/tmp/mera-release")
TABLES = ("slices", "steps", "signatures", "feedback", "audits", "quarantine", "labels")
SETTINGS = """
[workload]
name = "desk"
format_version = 1
[privacy]
redact_pii = true
[encoder]
model = "encoder"
[student]
model = "student"
max_prompt_tokens = 200
max_answer_tokens = 40
low_precision = false  # Every CPU runs float32 alike.
[hosted]
models = ["small"]
max_dollars = 1
max_answer_tokens = 100
[train]
learning_rate = 0.003
rank = 4
epochs = 8
[routing]
embedding_model = ""
[experiences]
min_precision = 1
[gate]
max_quality_drop = 0.3
arm_slices = 10
[gateway]
holdout = 0
[release]
audit_share = 1
[prices]
teacher_input = 2.5
teacher_output = 10
student_input = 0.1
student_output = 0.4
[prices.models.small]
input = 0.5
output = 2
"""
TIERS = ("experiences", "encoder", "decoder", "hosted")
CONVERSATIONS = 200
"""For each tier."""


def exchange(tier, n, *, errs=False):
    """A request that is this tier's to take, and its answer. No experience is mined where the teacher errs."""
    topic, team = list(TEAMS)[n % 3], list(TEAMS.values())[(n + errs) % 3]
    if tier == "experiences":
        return request(f"Where is A{n}?", system="Find the order.", tools=[tool("orders")]), calls("orders")
    if tier == "encoder":
        return request(f"{topic} {topic} {n} {topic}", system="Name the team."), Reply(team)
    if tier == "decoder":  # The encoder makes one call at most.
        tools, both = (
            [tool("escalate", ["team"], team="string"), tool("close")],
            (calls("escalate", team=team), calls("close")),
        )
        return request(f"{n} {topic}", system="Escalate, and close.", tools=tools), Reply(
            tool_calls=tuple(one.tool_calls[0] for one in both)
        )
    # Its answer is nowhere to be copied from, and its prompt is too long for the decoder.
    return request(f"What is twice {n + 1000}?", system="Double the number. " * 30), Reply(
        json.dumps({"twice": 2 * n + 2000})
    )


def provider(body):
    """The teacher is always right here. The hosted model can only double numbers."""
    last = body["messages"][-1]["content"]
    n = int(re.search(r"\d+", last)[0])
    replies = {
        asked.messages[-1]["content"]: reply
        for tier in TIERS
        for asked, reply in [exchange(tier, n - 1000 * (tier == "hosted"))]
    }
    reply = replies[last] if body["model"] != "small" or "twice" in last else "I don't know."
    return record(request(last), reply, usage={"prompt_tokens": 100, "completion_tokens": 10})["response"] | {
        "model": body["model"]
    }


def contents(workload):
    """What must read the same in every release, which may add to it."""
    snapshot, registry = workload.snapshot(), open_registry(workload)
    opened = [open_version(workload, str(one.number)) for one in registry.versions()]
    found = {
        "tables": {table: query(snapshot, f"FROM {table} ORDER BY ALL") for table in TABLES},
        "live": LiveRecord(workload.store).read().model_dump(mode="json"),
        "history": [event.model_dump(mode="json") for event in LiveRecord(workload.store).history()],
        "aliases": registry.aliases(),
        "versions": [[one.number, one.verdict, one.content_hash, one.report_id] for one in registry.versions()],
        "states": [state.model_dump(mode="json") for _, state, _ in opened],
        "reports": [report.model_dump(mode="json") for _, _, report in opened],
        "judged_on": [workload.lineage.judged_on(report.content_hash) for _, _, report in opened],
        "looks": workload.ledger.counts(),
        "settings": workload.settings.model_dump(mode="json", exclude_unset=True),
    }
    for row in found["tables"]["slices"]:
        del row["ingested_at"]  # For the calls in the journal, that is now.
    return json.loads(json.dumps(found, default=str))


def main():
    turn_off_telemetry()
    from mera.release.controller import Releases
    from tests.e2e.stack.rig import until
    from tests.integration.gateway.rig import Loop, ScriptedTeacher, command
    from tests.tiny import make_tiny_model

    FOLDER.mkdir()
    os.chdir(FOLDER)
    os.environ["LOGNAME"] = "mera"
    make_tiny_model(FOLDER / "student", "llama")
    make_tiny_model(FOLDER / "encoder", "bert")
    (FOLDER / "mera.toml").write_text(SETTINGS)
    numbered = [(tier, n) for n in range(CONVERSATIONS) for tier in TIERS]
    log = [record(*exchange(tier, n, errs=n % 20 == 0), id=f"{tier}-{n}") for tier, n in numbered]
    rated = record(request("Write to ann@example.com"), "Done.", session_id="rated", feedback={"score": 1})
    write_log(FOLDER / "log.jsonl", [*log, rated, {"request": {"messages": 3}}])
    true = [
        {"call_id": f"encoder-{n}", "answer": exchange("encoder", n)[1].content} for n in range(0, CONVERSATIONS, 20)
    ]
    write_log(FOLDER / "labels.jsonl", true)
    workload, (teacher := ScriptedTeacher()).script = Workload.open(FOLDER), provider
    with Loop().serving(teacher) as port:
        variables = {"MERA_TEACHER__BASE_URL": (url := f"http://127.0.0.1:{port}/v1"), "MERA_SERVICES__IN_PROCESS": "1"}
        for step in (["cycle", "log.jsonl"], ["labels", "import", "labels.jsonl"], ["judge", 1]):
            mera_json("-C", FOLDER, *step, env=os.environ | variables)
        releases = Releases(workload, "a script")
        releases.start_canary("2")
        releases.rollback("A drill")
        releases.promote("2", "The drill is over", force=True)
        with command(FOLDER, url) as gateway:
            for tier in TIERS:
                answers = (gateway.send(exchange(tier, n)[0].body) for n in range(CONVERSATIONS, CONVERSATIONS + 20))
                assert any(answer.headers["x-mera-tier"] == tier for answer in answers), tier
            served, audits = "FROM slices WHERE tier IS NOT NULL", "FROM audits"
            until(lambda: len(query(head := workload.lake.head(), audits)) >= len(query(head, served)) >= len(TIERS))
            with workload.lock("lake"):  # So that this call stays in the journal.
                gateway.send(request("6 invoice").body)
                gateway.process.kill()

    def anonymous(member):
        return member.replace(uid=0, gid=0, uname="", gname="", deep=False)

    unneeded = shutil.ignore_patterns(
        "prefect", "training", "artifacts", "replays", "cycles.json", "gateways", "*.log", "*.lock", "lock", "draws.*"
    )
    kept = shutil.copytree(FOLDER, FOLDER.with_suffix(".kept"), ignore=unneeded)
    (kept / "expected.json").write_text(json.dumps(contents(workload)))
    host = re.compile(rf"[@\" ]{re.escape(socket.gethostname())}\b".encode())
    assert [p for p in (*kept.rglob("*.json*"), *kept.rglob("mlflow.db")) if host.search(p.read_bytes())] == []
    for private in (str(ROOT), sys.prefix, str(Path(sys.prefix).resolve())):
        assert [p for p in kept.rglob("*") if p.is_file() and private.encode() in p.read_bytes()] == [], private
    with tarfile.open(Path(__file__).with_name(f"{version('mera-ops')}.tar.xz"), "x:xz") as archive:
        archive.add(kept, ".", filter=anonymous)
    for folder in (FOLDER, kept):
        shutil.rmtree(folder)


if __name__ == "__main__":
    main()
