"""Run the services as plain processes: in order, until they are healthy, and again if they end."""

import os
import pwd
import shutil
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Self

from infra.compose import ROOT, Service, services
from mera.core.errors import InputError, MeraError
from mera.core.private import keep_private

PROGRAMS = {
    "curl": "Debian's curl",
    "initdb": "Debian's postgresql",
    "prometheus": "Debian's prometheus",
    "weed": "conda-forge's seaweedfs",
}
_START_SECONDS, _STOP_SECONDS, _POLL_SECONDS = 400, 40, 1
_OWN = ("AWS_", "MERA_", "MLFLOW_", "PG", "PREFECT_", "RAY_A")
"""A container would not inherit these from your shell, and they would point a service elsewhere."""


def search_path(python_bin: Path = Path(sys.executable).parent) -> str:
    debians = sorted(Path("/usr/lib/postgresql").glob("*/bin"), reverse=True)
    return os.pathsep.join(map(str, [python_bin, os.environ["PATH"], ROOT / "build" / "bin", *debians]))


class Stack:
    def __init__(self, values: Mapping[str, str], path: str | None = None, say: Callable[[str], None] = print) -> None:
        self.values, self.services, self.folder = values, services(values), Path(values["STACK_ROOT"])
        self.processes: dict[str, subprocess.Popen[bytes]] = {}
        self._path, self._say = path or search_path(), say
        self._held: set[str] = set()
        self._stopping, self._changing = threading.Event(), threading.Lock()
        self._restarter = threading.Thread(target=self._restart_the_ended, daemon=True)

    def __enter__(self) -> Self:
        for program, package in PROGRAMS.items():
            if not shutil.which(program, path=self._path):
                raise InputError(f"{program} is not on PATH. It is in {package}.")
        keep_private(Path(self.values["STACK_RAY_DIR"]))  # Ray opens the folder that it makes there to all users.
        try:
            self._start_all()
        except BaseException:
            self.__exit__()
            raise
        self._restarter.start()
        return self

    def __exit__(self, *_: object) -> None:
        with self._changing:
            self._stopping.set()
        while self.processes:  # Those that need others go first, so that the gateway can store its last calls.
            needed = {need for name in self.processes for need in self._all_needs(name)}
            leaving = {name: self.processes.pop(name) for name in self.processes.keys() - needed}
            for name, process in leaving.items():
                process.send_signal(signal.Signals[self.services[name].stop_signal])
            for process in leaving.values():
                with suppress(subprocess.TimeoutExpired):
                    process.wait(_STOP_SECONDS)
                _kill(process)
        shutil.rmtree(self.values["STACK_RAY_DIR"], ignore_errors=True)

    def inside(self, name: str) -> dict[str, Any]:
        """The arguments that make a subprocess run as `docker compose exec` would."""
        inherited = {key: value for key, value in os.environ.items() if not key.startswith(_OWN)}
        service = self.services[name]
        return {
            "env": inherited | service.environment | {"PATH": self._path},
            "cwd": service.working_dir or self.folder,
        }

    def is_ready(self, name: str) -> bool:
        process, health = self.processes[name], self.services[name].health
        if health is None or process.poll() is not None:
            return health is None and process.poll() == 0
        return not subprocess.run(health, capture_output=True, check=False, **self.inside(name)).returncode

    @contextmanager
    def down(self, name: str) -> Iterator[None]:
        """Kill a service outright. It starts again after the block, which waits until it is healthy."""
        with self._changing:
            self._held.add(name)
            _kill(self.processes[name])
        try:
            yield
        finally:
            self._held.discard(name)
        deadline = time.monotonic() + _START_SECONDS
        while not self.is_ready(name):
            if time.monotonic() > deadline:
                raise self._failure(name)
            time.sleep(_POLL_SECONDS)

    def log(self, name: str) -> Path:
        return self.folder / "logs" / f"{name}.log"

    def _start_all(self) -> None:
        ready, deadline = set[str](), time.monotonic() + _START_SECONDS
        while waiting := self.services.keys() - ready:
            for name in sorted(waiting):
                if name not in self.processes:
                    if ready.issuperset(self.services[name].needs):
                        self._start(self.services[name])
                elif self.is_ready(name):
                    ready.add(name)
                    self._say(f"{name} is ready.")
                elif self.processes[name].poll() or time.monotonic() > deadline:
                    raise self._failure(name)
            self._restart(ready)  # Or those that need it would wait out the deadline, and take the blame.
            time.sleep(_POLL_SECONDS)

    def _start(self, service: Service) -> None:
        options: dict[str, Any] = self.inside(service.name) | {"umask": 0o077}
        folders = [self.folder / volume.lstrip("/") for volume in service.volumes]
        for folder in (*folders, self.log(service.name).parent):
            folder.mkdir(parents=True, exist_ok=True)  # PostgreSQL may be another user, and must pass the parents.
            keep_private(folder)
        if service.name == "postgres" and os.geteuid() == 0:  # It does not run as root.
            nobody = pwd.getpwnam("nobody")
            os.chown(folders[0], nobody.pw_uid, nobody.pw_gid)
            options |= {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}
        with self.log(service.name).open("ab") as log:
            self.processes[service.name] = subprocess.Popen(
                service.command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, start_new_session=True, **options
            )

    def _restart_the_ended(self) -> None:
        while not self._stopping.wait(_POLL_SECONDS):
            with self._changing:
                if not self._stopping.is_set():
                    self._restart(self.processes.keys() - self._held)

    def _restart(self, names: set[str]) -> None:
        """Those of them that have ended, and should not have."""
        for name in sorted(names):
            if self.services[name].health and (process := self.processes[name]).poll() is not None:
                self._say(f"{name} ended with code {process.returncode}. Starting it again.")
                _kill(process)
                self._start(self.services[name])

    def _all_needs(self, name: str) -> set[str]:
        return {one for need in self.services[name].needs for one in (need, *self._all_needs(need))}

    def _failure(self, name: str) -> MeraError:
        last = "\n".join(self.log(name).read_text(errors="replace").splitlines()[-15:])
        return MeraError(f"{name} did not start. The end of {self.log(name)}:\n{last}")


def _kill(process: "subprocess.Popen[bytes]") -> None:
    """With all that it started."""
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()
