"""Start one of our programs under bubblewrap, with nothing of the host but Python and its libraries."""

import os
import platform
import shutil
import subprocess
import sys
import sysconfig
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import IO

from mera.core.errors import MeraError, brief
from mera.sandbox.seccomp import MACHINES, seccomp_filter

SCRATCH_BYTES = 16 << 20
_GUEST = Path(__file__).with_name("guest")


class SandboxError(MeraError):
    """The sandbox failed, which says nothing about the code that it was to run."""

    def __str__(self) -> str:
        return (
            f"Python code can't be verified here: {self.args[0]}. It runs only in a sandbox, which needs Linux, "
            "bubblewrap 0.8 or later on PATH, and user namespaces. See docs/how-to/check-and-grade.md."
        )


@contextmanager
def confined(
    module: str, arguments: list[float], stdin: int | IO[bytes], stdout: int, keep: tuple[int, ...] = ()
) -> Iterator[subprocess.Popen[bytes]]:
    """Runs `main(*arguments)` of a module in `guest`, until the block ends. `keep` are descriptors it inherits."""
    if sys.platform != "linux" or platform.machine() not in MACHINES:
        raise SandboxError(f"this is {sys.platform} on {platform.machine()}")
    if not (bwrap := shutil.which("bwrap")):
        raise SandboxError("bwrap is not on PATH")
    rules, writer = os.pipe()
    with os.fdopen(writer, "wb") as file:
        file.write(seccomp_filter(platform.machine()))
    command = [bwrap, "--seccomp", str(rules), *_options(module), str(_interpreter()), "-BPSs", "-Xutf8", "-c"]
    command.append(f"from mera.sandbox.guest.{module} import main; main(*{arguments})")
    try:
        process = subprocess.Popen(
            command, bufsize=0, stdin=stdin, stdout=stdout, stderr=subprocess.PIPE, env={}, pass_fds=(rules, *keep)
        )
    except OSError as error:
        raise SandboxError(brief(error)) from error
    finally:
        os.close(rules)
    with process:
        try:
            yield process
        finally:
            process.kill()


def _interpreter() -> Path:
    return Path(getattr(sys, "_base_executable", sys.executable)).resolve()


@cache
def _options(module: str) -> list[str]:
    prefix = Path(sys.base_prefix)
    options = ["--unshare-all", "--unshare-user", "--disable-userns", "--cap-drop", "ALL", "--hostname", "sandbox"]
    options += ["--uid", "65534", "--gid", "65534", "--die-with-parent", "--new-session"]
    # First, or it would cover an interpreter that is installed there.
    options += ["--size", str(SCRATCH_BYTES), "--tmpfs", "/tmp", "--chdir", "/tmp"]
    shown = _libraries(prefix)
    for path in (_interpreter(), *shown):
        options += ["--ro-bind", str(path), str(path)]
    for packages in {
        p for path in shown for pattern in ("*-packages", "python*/*-packages") for p in path.glob(pattern)
    }:
        options += ["--tmpfs", str(packages), "--remount-ro", str(packages)]
    for name in ("protocol", "assertions", module):
        options += ["--ro-bind", str(_GUEST / f"{name}.py"), f"/program/mera/sandbox/guest/{name}.py"]
    environment = {
        "PYTHONHOME": prefix,
        "PYTHONPATH": "/program",
        "PYTHONHASHSEED": 0,
        "LD_LIBRARY_PATH": prefix / "lib",
    }
    for name, value in environment.items():
        options += ["--setenv", name, str(value)]
    return [*options, "--dev-bind", "/dev/null", "/dev/null", "--remount-ro", "/"]


def _libraries(prefix: Path) -> list[Path]:
    """Debian keeps libraries in a folder of their own, so the rest of its /usr/lib stays out."""
    triplet = f"{platform.machine()}-linux-gnu"
    folder = triplet if Path("/usr/lib", triplet).is_dir() else ""
    paths = [Path("/lib", folder), Path("/usr/lib", folder), Path("/lib64"), Path("/usr/lib64")]
    paths += Path("/lib").glob("ld-*.so*") if folder else []
    paths += [] if prefix == Path("/usr") else [prefix / "lib"]
    if not any((standard := Path(sysconfig.get_path("stdlib"))).is_relative_to(path) for path in paths):
        paths.append(standard)
    return [path for path in paths if path.exists()]
