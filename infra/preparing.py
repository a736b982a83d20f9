"""What a stack needs before its first start: its secrets, its ports and a workload."""

import random
import secrets
import socket
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path

from dotenv import dotenv_values

from infra.compose import ROOT, variables
from mera.core.values import digest
from mera.workload.folder import SETTINGS_FILE, create_workload, settings_text

PUBLIC_PORTS = tuple(f"STACK_{name}_PORT" for name in ("GATEWAY", "UI", "MLFLOW", "PREFECT", "PROMETHEUS", "S3"))
_GRPC_OFFSET = 10_000
"""SeaweedFS listens this far above each of its ports, too."""


def prepare(env_file: Path, workloads: Path) -> dict[str, str]:
    """Whatever is there already is kept."""
    values = _completed(env_file, {name: secrets.token_hex(24) for name, default in variables() if default is None})
    if not ((folder := workloads / values.get("STACK_WORKLOAD", "main")) / SETTINGS_FILE).exists():
        create_workload(folder, settings_text(folder).replace("# base_url", "base_url"))
    return values


def on_this_machine(folder: Path, workloads: Path, *, any_ports: bool = False) -> dict[str, str]:
    """The variables that move every service onto loopback, and its volumes into `folder`."""
    moved = [name for name, _ in variables() if name.endswith("_PORT") and (any_ports or name not in PUBLIC_PORTS)]
    return _completed(folder / "ports.env", dict(zip(moved, _free_ports(), strict=False))) | {
        "STACK_HOST": "127.0.0.1",
        "STACK_INFRA": str(ROOT / "infra"),
        "STACK_RAY_BEYOND_LOOPBACK": "0",
        "STACK_RAY_DIR": f"/tmp/mera-{digest(str(folder))[:8]}",  # A socket's path may have only about 100 bytes.
        "STACK_ROOT": str(folder),
        "STACK_WORKLOADS": str(workloads),
    }


def _completed(path: Path, fresh: Mapping[str, str]) -> dict[str, str]:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.touch(0o600)
    kept = {name: value for name, value in dotenv_values(path).items() if value}
    if lines := "".join(f"{name}={value}\n" for name, value in fresh.items() if name not in kept):
        with path.open("a") as file:
            file.write(f"\n{lines}" if file.tell() else lines)
    return dict(fresh) | kept


def _free_ports() -> Iterator[str]:
    """Below the range that the system gives to clients, or one of them might take a port during a restart."""
    for port in random.sample(range(20_000, 22_700), 2700):
        with suppress(OSError):
            for each in (port, port + _GRPC_OFFSET):
                socket.create_server(("127.0.0.1", each)).close()
            yield str(port)
