"""A Ray to train on: the configured cluster, or a local one that lives as long as the stage."""

import signal
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from unittest import mock

import ray

from mera.core.errors import MeraError, brief

_OBJECT_STORE_BYTES = 512 * 2**20
_MAX_THREADS = 16


@contextmanager
def ray_cluster(address: str | None, logs: Path) -> Iterator[None]:
    """Leaving disconnects from a cluster that was already running, and stops only one that this started."""
    on_sigterm = signal.getsignal(signal.SIGTERM)
    with ExitStack() as stack:
        if address:
            try:
                ray.init(address=address, log_to_driver=False)
            except ConnectionError as error:
                raise MeraError(
                    f"Ray at {address} can't be reached: {brief(error)}. Check services.ray_address."
                ) from error
        else:
            _start_local(logs, Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="mera"))))
        stack.callback(ray.shutdown)
        if signal.getsignal(signal.SIGTERM) is not on_sigterm:
            # Ray's handler exits without a word, and Prefect's raises an error that Ray's waits can't pass on.
            signal.signal(signal.SIGTERM, signal.default_int_handler)
            stack.callback(signal.signal, signal.SIGTERM, on_sigterm)
        yield


def _start_local(logs: Path, scratch: Path) -> None:
    # Ray's sockets live in its folder, and a socket's path may have only about 100 bytes.
    logs.mkdir(parents=True, exist_ok=True)
    (scratch / "r").symlink_to(logs)
    # Without the dashboard, Ray's API server runs only its usage module, which probes the clouds' metadata
    # addresses even when usage statistics are off. No setting stops that, so the server is not started.
    with mock.patch("ray._private.node.Node.start_api_server"):
        ray.init(
            address="local",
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


def live_nodes() -> list[dict[str, float]]:
    return [node["Resources"] for node in ray.nodes() if node["Alive"]]
