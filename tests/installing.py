"""Install mera outside the checkout, as a user would: from a package index, or more cheaply from this environment."""

import csv
import shutil
import subprocess
import sys
import sysconfig
import venv
from functools import cache
from importlib.metadata import Distribution, distribution
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tests.helpers import ROOT, program

NAME = "mera-ops"
_OURS = Path(sysconfig.get_path("purelib"))


def build_wheel(folder):
    _run(sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir", folder, _copy(folder))
    (wheel,) = folder.glob("*.whl")
    return wheel


def pip_git_url(folder):
    git, source = program("git", "Debian's git"), _copy(folder)
    who = ["-c", "user.name=test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false"]
    for arguments in (["init"], ["add", "."], [*who, "commit", "--message", "Add everything"]):
        _run(git, *arguments, cwd=source)
    return f"git+{source.as_uri()}"


def install_from_index(what, folder):
    """Gives the new environment's scripts. pip fetches the dependencies, at the versions in constraints.txt."""
    venv.create(folder, symlinks=True)
    pip = [sys.executable, "-I", "-m", "pip", "--no-input", "--python", folder / "bin" / "python"]
    _run(*pip, "install", "--no-compile", "--constraint", ROOT / "constraints.txt", what)
    _run(*pip, "check")
    return folder / "bin"


def install(what, folder, extra=""):
    """The same with no index. Of this environment's packages, the new one sees only those that the extra requires."""
    venv.create(folder, symlinks=True)
    (packages,), python = folder.glob("lib/*/site-packages"), folder / "bin" / "python"
    (lent := packages / "for-pip.pth").write_text(str(_OURS))
    options = ["--no-deps", "--no-index", "--no-build-isolation", "--ignore-installed", "--no-cache-dir"]
    _run(python, "-I", "-m", "pip", "install", *options, what)
    lent.unlink()
    for one in _required(Distribution.at(*packages.glob("*.dist-info")), extra):
        for part in _parts(one):
            if not (link := packages / part).exists():
                link.parent.mkdir(parents=True, exist_ok=True)
                link.symlink_to(_OURS / part)
        for script in one.entry_points.select(group="console_scripts"):
            if (ours := Path(sys.executable).with_name(script.name)).exists():
                (python.parent / script.name).write_text(f"#!{python}\n" + ours.read_text().partition("\n")[2])
                (python.parent / script.name).chmod(0o755)
    return python.parent


def _required(mera, extra):
    """The distributions that pip would install beside it."""
    found, seen, waiting = {NAME: mera}, set(), [(NAME, extra)]
    while waiting:
        if (wanted := waiting.pop()) not in seen:
            seen.add(wanted)
            for need in map(Requirement, found[wanted[0]].requires or ()):
                if not need.marker or need.marker.evaluate({"extra": wanted[1]}):
                    found[name] = found.get(name := canonicalize_name(need.name)) or distribution(name)
                    waiting += [(name, one) for one in ("", *need.extras)]
    return [one for one in found.values() if one is not mera]


def _parts(one):
    """Its packages, modules and data. Of a namespace such as `google`, only what this distribution put there."""

    @cache
    def whole(path):
        folder, _, _ = path.rpartition("/")
        if folder and (above := whole(folder)):
            return above
        return path if (_OURS / path / "__init__.py").exists() or path.endswith(".dist-info") else None

    files = (row[0] for row in csv.reader(one.read_text("RECORD").splitlines()))
    inside = (file for file in files if not file.startswith("..") and "__pycache__" not in file)
    return {whole(file.rpartition("/")[0]) or file if "/" in file else file for file in inside}


def _run(*command, cwd=None):
    done = subprocess.run(command, cwd=cwd, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr


def _copy(folder):
    ignored = shutil.ignore_patterns(".*", "build", "*.egg-info", "__pycache__", "workloads")
    return shutil.copytree(ROOT, folder / "source", symlinks=True, ignore=ignored)
