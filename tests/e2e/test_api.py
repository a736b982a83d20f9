"""The Python API, as a notebook and a script use it."""

import os
import re
import shutil
import signal
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import pytest

import mera
from mera.api import InProcess
from mera.core.isolation import isolated
from tests.e2e.conftest import traffic
from tests.helpers import ROOT, write_log

pytestmark = pytest.mark.slow
_NOTEBOOK = """
import asyncio, logging, os, signal, sys

def state():
    handlers = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)]
    return dict(os.environ), handlers, logging.root.level, [*logging.root.handlers], [*sys.path]

async def cell():
    before = state()
    exec({example!r}, {{}})
    assert state() == before
    assert not {{"torch", "mlflow", "prefect", "ray", "onnxruntime"}} & set(sys.modules)

asyncio.run(cell())
"""


def test_the_example_runs_under_a_running_loop_and_leaves_its_caller_as_it_was(tmp_path):
    (example,) = re.findall(r"(?s)```python\n(.*?)```", (ROOT / "docs/reference/python.md").read_text())
    write_log(tmp_path / "traces.jsonl", [one | {"session_id": f"s{n}"} for n, one in enumerate(traffic(range(200)))])
    (tmp_path / "my-agent").mkdir()
    shutil.copy(Path(__file__).with_name("lookup_tier.py"), tmp_path / "my-agent")
    (tmp_path / "unguarded.py").write_text(_NOTEBOOK.format(example=example))
    settings = {"CASCADE__TIERS": "lookup_tier:Lookup", "GATE__SHARE": "0.4", "GATE__MAX_QUALITY_DROP": "0.2"}
    environment = os.environ | {f"MERA_{name}": value for name, value in settings.items()}
    del environment["MLFLOW_DISABLE_TELEMETRY"]  # So that setting it would be seen.
    done = subprocess.run(
        [sys.executable, "unguarded.py"], cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=300
    )
    assert done.returncode == 0, done.stderr
    assert done.stdout.endswith("[(1, ('champion',))]\nRolled back version 1. The teacher answers everything.\n")
    assert ": done in " in done.stderr

    report = InProcess(tmp_path / "my-agent").report(1)
    summary, tiers, prompts, margins = map(report.to_frame, ("summary", "tiers", "signatures", "margins"))
    assert summary[["version", "verdict"]].values.tolist() == [[1, "admitted"]]
    assert tiers["share"].sum() == summary["served_share"][0] > 0
    assert prompts["slices"].sum() == summary["slices"][0]
    assert margins["margin"].min() <= report.figures.proven_margin


def test_a_mistake_raises_the_public_error_with_its_fix(tmp_path):
    with pytest.raises(mera.InputError, match=r"Workload\.create"):
        mera.Workload.open(tmp_path)
    (tmp_path / "mera.toml").write_text("[train]\nminutes = 1\n")
    workload = mera.Workload.open(tmp_path)
    with pytest.raises(mera.InputError, match=r"Did you mean train\.max_minutes"):
        workload.inspect()
    with pytest.raises(TypeError, match="quik"):
        workload.cycle(quik=True)


def test_progress_in_a_notebook_is_plain_lines(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("FORCE_COLOR", "1")  # As Jupyter's kernel does.
    monkeypatch.setenv("TERM", "xterm-color")
    (tmp_path / "mera.toml").write_text("")
    assert mera.Workload.open(tmp_path).ingest(write_log(tmp_path / "log.jsonl", traffic(range(3)))).slices == 3
    assert "\x1b" not in capsys.readouterr().err


def test_an_interrupt_stops_the_work_and_a_crash_is_an_error():
    before, began = signal.signal(signal.SIGALRM, signal.default_int_handler), time.monotonic()
    try:
        signal.setitimer(signal.ITIMER_REAL, 0.5)
        with pytest.raises(KeyboardInterrupt):
            isolated(partial(time.sleep, 60))
    finally:
        signal.signal(signal.SIGALRM, before)
    assert time.monotonic() - began < 30
    with pytest.raises(mera.MeraError, match="ended with code 9"):
        isolated(partial(os._exit, 9))
