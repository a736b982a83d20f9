import re
import shutil
import subprocess
import sys
import zipfile

import pytest

from tests.helpers import ROOT
from tests.reference import pages


def test_the_generated_references_are_current():
    assert [path.name for path, text in pages() if path.read_text() != text] == [], "Run `make reference`."


def test_links_between_pages_lead_somewhere():
    for page in [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]:
        for target in re.findall(r"\]\((?!http)([^)#]+)", page.read_text()):
            assert (page.parent / target).exists(), f"{page.name} links to {target}"


@pytest.mark.slow
def test_the_wheel_holds_every_source_file_and_takes_no_other_name(tmp_path):
    """Packages are listed by hand in pyproject.toml, so a new one is easy to forget."""
    source = tmp_path / "source"
    shutil.copytree(ROOT, source, symlinks=True, ignore=shutil.ignore_patterns(".*", "build", "*.egg-info"))
    command = [sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir", tmp_path, source]
    subprocess.run(command, check=True, capture_output=True)
    (wheel,) = tmp_path.glob("*.whl")
    packed = {name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info/" not in name}
    found = [path for top in ("mera", "flows", "tasks", "dashboards") for path in (ROOT / top).rglob("*.py")]
    files = (path.relative_to(ROOT) for path in [*found, *ROOT.glob("dashboards/[!_]*/*")])
    assert packed == {"mera/py.typed", *(f"mera/{path.as_posix().removeprefix('mera/')}" for path in files)}
