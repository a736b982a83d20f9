"""Try each thing that a workload depends on. It sits with the flows because Prefect and Ray are among them."""

import os
import shutil
import socket
import uuid
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Literal
from urllib.parse import urlsplit

from mera.core import progress
from mera.core.errors import MeraError, brief
from mera.core.values import counted
from mera.flows.services import Services
from mera.lake.queries import query
from mera.maintenance.scans.damage import Damage
from mera.maintenance.scans.lake import LakeScan
from mera.maintenance.scans.mlflow import MlflowScan
from mera.maintenance.scans.store import StoreScan
from mera.models.pinning import local_copy
from mera.release.live import LiveRecord
from mera.release.patience import give_up_on_mlflow_soon
from mera.release.versions import open_registry
from mera.runtime.state import open_state
from mera.storage.store import DamagedError, StoreError
from mera.workload.folder import Workload

if TYPE_CHECKING:
    import httpx

_SECONDS, _RACERS, _LEAST_FREE_BYTES = 10, 8, 2**30


@dataclass(frozen=True)
class Finding:
    name: str
    status: Literal["ok", "failed", "skipped"]
    detail: str


class _UnusedError(Exception):
    """The settings give it no part."""


def examine(workload: Workload) -> list[Finding]:
    give_up_on_mlflow_soon()
    return [_finding(workload, name, check, fix) for name, (check, fix) in _CHECKS.items()]


def _finding(workload: Workload, name: str, check: Callable[[Workload], str], fix: str) -> Finding:
    progress.report("Checking", 0, name)
    try:
        return Finding(name, "ok", check(workload))
    except _UnusedError as reason:
        return Finding(name, "skipped", str(reason))
    except ModuleNotFoundError as error:
        return Finding(name, "skipped", f"{error.name} is not installed. Only mera-ops[all] can use it.")
    except DamagedError as error:
        return Finding(name, "failed", str(error))
    except Exception as error:
        return Finding(name, "failed", f"{brief(error)}. {fix}".strip())


def _require_none(damage: Iterable[Damage]) -> None:
    if found := list(damage):
        raise DamagedError(" ".join([*map(str, found), "Run `mera repair`."]))


def _disk(workload: Workload) -> str:
    if (free := shutil.disk_usage(workload.local).free) < _LEAST_FREE_BYTES:
        raise MeraError(f"{workload.local} has {free // 2**20} MB free")
    if not os.access(workload.local, os.W_OK):
        raise MeraError(f"{workload.local} can't be written")
    return f"{workload.local} has {free / 2**30:,.0f} GB free."


def _store(workload: Workload) -> str:
    store = workload.store
    path = store.root / f"doctor-{uuid.uuid4().hex}"
    try:
        for _ in range(2):  # Once to create it, and once to replace it.
            swap = partial(store.swap, path, store.read(path))
            with ThreadPoolExecutor(_RACERS) as pool:
                won = sum(pool.map(swap, [os.urandom(16) for _ in range(_RACERS)]))
            if won != 1:
                raise MeraError(f"Of {_RACERS} conditional writes that raced, {won} won, so locks would not hold")
    finally:
        store.remove(path)
    _require_none(StoreScan(workload).store())
    if former := workload.former_lake:
        return f"It works, but {former} is no longer read. docs/how-to/store-and-back-up.md says how to move it."
    return f"{store.address(store.root)} can be read and written, and holds a lock."


def _lake(workload: Workload) -> str:
    _require_none(LakeScan(workload).lake())
    head = workload.lake.head()
    return f"{counted(query(head, 'SELECT count(*) AS n FROM _calls')[0]['n'], 'call')}."


def _live(workload: Workload) -> str:
    live = LiveRecord(workload.store).read()
    for one in live.released:
        open_state(workload.state_folder(one.content_hash)).verifiers.check()
        workload.report(one.report_id)
    named = ", ".join(f"{alias} {version}" for alias, version in live.aliases.items() if version)
    return f"Intact: {named}." if named else "None. The teacher answers everything."


def _mlflow(workload: Workload) -> str:
    _require_none(MlflowScan(workload).database())
    if not workload.has_registry:
        raise _UnusedError("It is embedded, and the first cycle makes it.")
    newest = open_registry(workload).latest()
    with suppress(StoreError):  # The store's own check says why.
        _require_none(MlflowScan(workload).artifacts())
    return f"The newest version is {newest.number}." if newest else "It answers, and has no version yet."


def _prefect(workload: Workload) -> str:
    if not workload.settings.services.prefect_api_url:
        raise _UnusedError("It is embedded, and starts with each cycle.")
    Services(workload).wait()
    from prefect import get_client

    if not ((note := workload.timetable.read()) and note.pool):
        return "It answers."
    with get_client(sync_client=True) as client:
        if not (online := [w for w in client.read_workers_for_work_pool(note.pool) if w.status.value == "ONLINE"]):
            raise MeraError(f"No worker takes from the pool {note.pool}. Run `prefect worker start --pool {note.pool}`")
    return f"It answers, and the pool {note.pool} has {len(online)} online."


def _ray(workload: Workload) -> str:
    if not (address := workload.settings.services.ray_address):
        raise _UnusedError("It is embedded, and starts with each cycle.")
    from mera.tasks.cluster import able_nodes, ray_cluster, trial_resources

    with ray_cluster(address, workload.local / "training" / "ray"):
        given = trial_resources(able_nodes(workload.settings.services, wait=False))
    return f"Training would get {given['CPU']:g} cores and {'a' if 'GPU' in given else 'no'} GPU."


def _student(workload: Workload) -> str:
    student = workload.settings.student
    if folder := local_copy(student, workload.root):
        return f"It is in {folder}."
    from huggingface_hub import get_hf_file_metadata, hf_hub_url

    get_hf_file_metadata(hf_hub_url(student.model, "config.json", revision=student.revision), timeout=_SECONDS)
    return f"{student.model} can be downloaded."


def _teacher(workload: Workload) -> str:
    if not (teacher := workload.settings.teacher).base_url:
        raise _UnusedError("teacher.base_url is unset. The gateway needs it.")
    return _lists_models(f"{teacher.base_url.rstrip('/')}/models", teacher.api_key_env)


def _remote(workload: Workload) -> str:
    if not (remote := workload.settings.remote).url:
        raise _UnusedError("remote.url is unset, so the student runs in the gateway.")
    return _lists_models(f"{remote.url.rstrip('/').removesuffix('/v1')}/v1/models", remote.api_key_env)


def _lists_models(url: str, variable: str) -> str:
    key = os.environ.get(variable, "").strip()
    status = _get(url, {"Authorization": f"Bearer {key}"} if key else {}).status_code
    if status in (401, 403):
        raise MeraError(f"It refuses the key in {variable}" if key else f"It wants a key, and {variable} is empty")
    if status != 200:
        raise MeraError(f"Its list of models gave HTTP {status}")
    return "It answers."


def _get(url: str, headers: dict[str, str]) -> "httpx.Response":
    import httpx  # The base install lacks it.

    return httpx.get(url, headers=headers, timeout=_SECONDS)


def _gateway(workload: Workload) -> str:
    if not (url := workload.settings.ui.gateway_url):
        raise _UnusedError("ui.gateway_url is unset.")
    health = _get(f"{url.rstrip('/').removesuffix('/v1')}/healthz", {}).json()
    if health["status"] != "ok":
        raise MeraError(f"It is {', '.join(health['problems']) or health['status']}")
    return "It is ready."


def _webhook(workload: Workload) -> str:
    if not (url := workload.settings.release.webhook_url):
        raise _UnusedError("release.webhook_url is unset.")
    parts = urlsplit(url)
    socket.create_connection((parts.hostname, parts.port or (443 if parts.scheme == "https" else 80)), _SECONDS).close()
    return "Its host takes connections. No message was sent."


def _sandbox(workload: Workload) -> str:
    settings = workload.settings
    if not (settings.verify.python or settings.verify.python_tests or settings.programs.inducer != "off"):
        raise _UnusedError("No setting runs code.")
    from mera.sandbox.programs import require_performer

    require_performer(settings.programs)
    return "It starts."


_CHECKS: dict[str, tuple[Callable[[Workload], str], str]] = {
    "disk": (_disk, "Free some space, or set MERA_SERVICES__DATA_DIR."),
    "store": (_store, "Check services.store, AWS_ENDPOINT_URL and your AWS keys, and that the server has If-Match."),
    "lake": (_lake, "Check the store first."),
    "live versions": (_live, "If the store is sound, roll back or run `mera repair`."),
    "MLflow": (_mlflow, "Start the server, or correct services.mlflow_uri."),
    "Prefect": (_prefect, ""),
    "Ray": (_ray, ""),
    "student": (_student, "Correct student.model, or set HF_TOKEN if the model is gated."),
    "teacher": (_teacher, "Check teacher.base_url, which ends in /v1, and its key."),
    "remote student": (_remote, "Start the server, or correct remote.url."),
    "gateway": (_gateway, "Run `mera serve`, or see docs/how-to/roll-back.md."),
    "webhook": (_webhook, "Correct release.webhook_url."),
    "sandbox": (_sandbox, ""),
}
