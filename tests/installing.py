"""Install mera outside the checkout, as a user would. Its dependencies are this environment's, to spare gigabytes."""

import shutil
import subprocess
import sys
import sysconfig
import venv

from tests.helpers import ROOT, program


def build_wheel(folder):
    command = [sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir", folder, _copy(folder)]
    subprocess.run(command, check=True, capture_output=True)
    (wheel,) = folder.glob("*.whl")
    return wheel


def pip_git_url(folder):
    git, source = program("git", "Debian's git"), _copy(folder)
    who = ["-c", "user.name=test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false"]
    for arguments in (["init"], ["add", "."], [*who, "commit", "--message", "Add everything"]):
        subprocess.run([git, *arguments], cwd=source, check=True, capture_output=True)
    return f"git+{source.as_uri()}"


def install(what, folder):
    """Gives the new environment's scripts. A .pth file's folder has its own ignored, so the checkout stays out."""
    venv.create(folder, symlinks=True)
    (packages,) = folder.glob("lib/*/site-packages")
    (packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    python = folder / "bin" / "python"
    options = ["--no-deps", "--no-index", "--no-build-isolation", "--ignore-installed", "--no-cache-dir"]
    subprocess.run([python, "-I", "-m", "pip", "install", *options, what], check=True, capture_output=True)
    where = subprocess.check_output([python, "-I", "-c", "import mera; print(mera.__file__)"], text=True)
    assert where.startswith(str(packages))
    for name in ("mlflow", "prefect"):
        script = (ROOT / sys.executable).with_name(name).read_text().partition("\n")[2]
        (python.parent / name).write_text(f"#!{python}\n{script}")
        (python.parent / name).chmod(0o755)
    return python.parent


def _copy(folder):
    ignored = shutil.ignore_patterns(".*", "build", "*.egg-info", "__pycache__", "workloads")
    return shutil.copytree(ROOT, folder / "source", symlinks=True, ignore=ignored)
