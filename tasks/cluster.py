"""A Ray to train on: the configured cluster, or a local one that lives as long as the stage."""

import signal
import socket
import tempfile
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from pathlib import Path
from unittest import mock

import ray

from mera.core import progress
from mera.core.cores import CORES
from mera.core.errors import MeraError, brief
from mera.core.private import restrict
from mera.workload.settings import ServiceSettings

_OBJECT_STORE_BYTES = 512 * 2**20
_MAX_THREADS = 16
_CHECK_SECONDS, _ABSENT_SECONDS = 2, 30
_REJOIN_SECONDS = 120
"""A worker outlives its head by a minute, and only then starts again."""


@contextmanager
def ray_cluster(address: str | None, logs: Path) -> Iterator[None]:
    """Leaving disconnects from a cluster that was already running, and stops only one that this started."""
    on_sigterm = signal.getsignal(signal.SIGTERM)
    with ExitStack() as stack:
        if address:
            _join(address)
            stack.enter_context(_watching_head(address))
        else:
            stack.callback(restrict, logs)  # Ray opens its folders to all users.
            _start_local(logs, Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="mera"))))
        stack.callback(ray.shutdown)
        if signal.getsignal(signal.SIGTERM) is not on_sigterm:
            # Ray's handler exits without a word, and Prefect's raises an error that Ray's waits can't pass on.
            signal.signal(signal.SIGTERM, signal.default_int_handler)
            stack.callback(signal.signal, signal.SIGTERM, on_sigterm)
        yield


def without_api_server() -> AbstractContextManager[object]:
    """Without the dashboard it runs only the usage module, which probes the clouds' metadata addresses.

    It does so even when usage statistics are off, and no setting stops that.
    """
    return mock.patch("ray._private.node.Node.start_api_server")


def _knock(address: str) -> None:
    host, _, port = address.removeprefix("ray://").rpartition(":")
    if port.isdecimal():
        socket.create_connection((host.strip("[]"), int(port)), timeout=10).close()


@contextmanager
def _watching_head(address: str) -> Iterator[None]:
    """A minute after its head has gone, Ray ends this process with no error to catch. So say why beforehand."""
    left, say = threading.Event(), progress.say.get()

    def watch() -> None:
        try:
            while not left.wait(_CHECK_SECONDS):
                _knock(address)
        except OSError:
            say(f"Ray's head at {address} has gone. If this cycle ends, the next resumes it.")

    threading.Thread(target=watch, daemon=True).start()
    try:
        yield
    finally:
        left.set()


def _join(address: str) -> None:
    try:
        _knock(address)  # Ray itself would keep trying for minutes.
        ray.init(address=address, log_to_driver=False)
    except (OSError, RuntimeError, ray.exceptions.RayError) as error:
        raise MeraError(
            f"Ray at {address} can't be reached: {brief(error)}. Check services.ray_address and RAY_AUTH_TOKEN, and "
            "that this machine runs a node of that cluster."
        ) from error


def _start_local(logs: Path, scratch: Path) -> None:
    # Ray's sockets live in its folder, and a socket's path may have only about 100 bytes.
    logs.mkdir(parents=True, exist_ok=True)
    (scratch / "r").symlink_to(logs)
    with without_api_server():
        ray.init(
            address="local",
            num_cpus=CORES,
            include_dashboard=False,
            log_to_driver=False,
            object_store_memory=_OBJECT_STORE_BYTES,
            _node_ip_address="127.0.0.1",
            _temp_dir=str(scratch / "r"),
        )


def trial_resources(nodes: Sequence[Mapping[str, float]]) -> dict[str, float]:
    """One GPU if any node has one, else the cores of the largest node."""
    with_gpu = [node for node in nodes if node.get("GPU", 0) >= 1]
    cores = max(node.get("CPU", 0) for node in with_gpu or nodes)
    return {"CPU": min(cores, 2), "GPU": 1} if with_gpu else {"CPU": min(cores, _MAX_THREADS)}


def worker_resources(nodes: Sequence[Mapping[str, float]], wanted: int) -> tuple[dict[str, float], int]:
    """What each of up to `wanted` workers gets, and how many there is room for."""
    each = trial_resources(nodes)
    while each["CPU"] > 1 and room_for(each, nodes) < wanted:
        each["CPU"] -= 1
    return each, min(wanted, room_for(each, nodes))


def room_for(each: Mapping[str, float], nodes: Sequence[Mapping[str, float]]) -> int:
    return sum(int(min(node.get(name, 0) // amount for name, amount in each.items())) for node in nodes)


def able_nodes(services: ServiceSettings, *, wait: bool = True) -> list[dict[str, float]]:
    """Ray would queue work that none of them can take, for ever. A shared cluster's workers get time to come back."""
    needs_gpu, patience = services.needs_gpu, _REJOIN_SECONDS if wait and services.ray_address else 0
    deadline = time.monotonic() + patience
    while True:
        nodes = _live_nodes()
        if able := [node for node in nodes if node.get("CPU", 0) >= 1 and (node.get("GPU", 0) >= 1 or not needs_gpu)]:
            return able
        if (left := deadline - time.monotonic()) <= 0:
            break
        progress.report("Waiting for a Ray worker", 1 - left / patience)
        time.sleep(_CHECK_SECONDS)
    lack, step = ("a GPU", ", or unset services.needs_gpu") if needs_gpu else ("a core", "")
    raise MeraError(f"None of Ray's {len(nodes)} nodes has {lack} to give. Start a worker that does{step}.")


class Room:
    """Gives up on work whose nodes have left the cluster. It goes on waiting for those that are only busy."""

    def __init__(self, each: Mapping[str, float], count: int) -> None:
        self._each, self._count = each, count
        self._checked = self._found = time.monotonic()

    def require(self) -> None:
        if (now := time.monotonic()) - self._checked < _CHECK_SECONDS:
            return
        self._checked = now
        if room_for(self._each, _live_nodes()) >= self._count:
            self._found = now
        elif now - self._found > _ABSENT_SECONDS:
            wanted = " and ".join(f"{amount:g} {name}" for name, amount in self._each.items())
            raise MeraError(f"Ray no longer has a node with {wanted}. Start its worker; the next cycle resumes.")


def node_name() -> str:
    own = ray.get_runtime_context().get_node_id()
    return next((str(node["NodeName"]) for node in ray.nodes() if node["NodeID"] == own), "")


def _live_nodes() -> list[dict[str, float]]:
    return [node["Resources"] for node in ray.nodes() if node["Alive"]]
