"""Read docker-compose.yml as Compose does, so that the plain processes have no commands or settings of their own."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from mera.core.errors import InputError

ROOT = Path(__file__).resolve().parent.parent
FILE = ROOT / "docker-compose.yml"
_VARIABLE = re.compile(r"\$\$|\$\{(\w+):([-?])([^}]*)\}")


@dataclass(frozen=True)
class Service:
    name: str
    command: list[str]
    environment: dict[str, str]
    working_dir: str | None
    health: list[str] | None
    """None for one that runs once and ends."""
    needs: list[str]
    volumes: list[str]
    """Where the named ones are mounted."""
    stop_signal: str


def variables() -> list[tuple[str, str | None]]:
    """Each with its default, or None if it is required."""
    found = _VARIABLE.findall(FILE.read_text())
    return list(dict.fromkeys((name, default if kind == "-" else None) for name, kind, default in found if name))


def services(values: Mapping[str, str]) -> dict[str, Service]:
    """Less those in a profile, and those that leave their command to their image."""
    defined = _filled(yaml.safe_load(FILE.read_text())["services"], values)
    return {
        name: Service(
            name,
            command=one["entrypoint"],
            environment=_passed_on(one.get("environment", {}), values),
            working_dir=one.get("working_dir"),
            health=one["healthcheck"]["test"][1:] if "healthcheck" in one else None,
            needs=list(one.get("depends_on", ())),
            volumes=[volume.split(":")[1] for volume in one.get("volumes", ()) if volume[0] != "."],
            stop_signal=one.get("stop_signal", "SIGTERM"),
        )
        for name, one in defined.items()
        if "entrypoint" in one and "profiles" not in one
    }


def _passed_on(environment: Mapping[str, str | None], values: Mapping[str, str]) -> dict[str, str]:
    given = {name: values.get(name) if value is None else value for name, value in environment.items()}
    return {name: value for name, value in given.items() if value is not None}


def _filled(value: Any, values: Mapping[str, str]) -> Any:
    def fill(match: re.Match[str]) -> str:
        name, kind, default = match.groups()
        if kind == "?" and not values.get(name):
            raise InputError(f"{name} is unset. Run `python -m infra prepare`.")
        return values.get(name) or default if name else "$"

    if isinstance(value, dict):
        return {key: _filled(item, values) for key, item in value.items()}
    if isinstance(value, list):
        return [_filled(item, values) for item in value]
    return _VARIABLE.sub(fill, value) if isinstance(value, str) else value
