import json
import os
import subprocess
import zipfile

import pytest

from tests.helpers import ROOT
from tests.installing import build_wheel, install, pip_git_url
from tests.reference import pages


def test_the_generated_references_are_current():
    assert [path.name for path, text in pages() if path.read_text() != text] == [], "Run `make reference`."


@pytest.mark.slow
def test_the_wheel_holds_every_source_file_and_takes_no_other_name(tmp_path):
    """Packages are listed by hand in pyproject.toml, so a new one is easy to forget."""
    wheel = build_wheel(tmp_path)
    packed = {name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info/" not in name}
    found = [path for top in ("mera", "flows", "tasks", "dashboards") for path in (ROOT / top).rglob("*.py")]
    files = (path.relative_to(ROOT) for path in [*found, *ROOT.glob("dashboards/[!_]*/*")])
    assert packed == {"mera/py.typed", *(f"mera/{path.as_posix().removeprefix('mera/')}" for path in files)}


@pytest.mark.slow
def test_it_installs_from_a_git_url_and_an_agent_records_tapes_with_no_torch_or_ray(tmp_path):
    scripts = install(pip_git_url(tmp_path), tmp_path / "venv")
    (tmp_path / "bare").mkdir()

    def run(*arguments):
        options = {"cwd": tmp_path / "bare", "env": os.environ | {"PYTHONPATH": ""}}
        done = subprocess.run([scripts / "mera", "--json", *arguments], capture_output=True, check=False, **options)
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)

    run("init")
    run("tape", "record", "--environment", "help-desk", "--episodes", "3")
    assert run("ingest", "tapes")["tapes"] == 3
    assert run("doctor")["ok"]
