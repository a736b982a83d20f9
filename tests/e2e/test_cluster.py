import socket

import pytest

from mera.core.errors import MeraError
from mera.core.terminal import working
from mera.workload.settings import ServiceSettings
from tests.e2e.stack.rig import until

pytestmark = pytest.mark.slow
LOCAL, SHARED = ServiceSettings(), ServiceSettings(ray_address="127.0.0.1:1")


@pytest.fixture
def cluster(monkeypatch):
    from mera.tasks import cluster

    for name, seconds in {"_CHECK_SECONDS": 0, "_ABSENT_SECONDS": -1}.items():
        monkeypatch.setattr(cluster, name, seconds)
    return cluster


def test_work_that_no_node_can_take_is_refused(cluster, monkeypatch):
    nodes = [{}, {"CPU": 8}]
    monkeypatch.setattr(cluster, "_live_nodes", lambda: nodes)
    monkeypatch.setattr(cluster, "_REJOIN_SECONDS", 0.01)
    (room := cluster.Room(cluster.trial_resources(cluster.able_nodes(LOCAL)), 1)).require()
    with pytest.raises(MeraError, match="2 nodes has a GPU"):
        cluster.able_nodes(ServiceSettings(needs_gpu=True))
    nodes.pop()
    with pytest.raises(MeraError, match="no longer has a node with 8 CPU"):
        room.require()
    with pytest.raises(MeraError, match="core"):
        cluster.able_nodes(SHARED)


def test_only_a_shared_clusters_worker_is_waited_for(cluster, monkeypatch):
    monkeypatch.setattr(cluster, "_live_nodes", iter([[{}]] * 4 + [[{}, {"CPU": 2}]]).__next__)
    for services, wait in ((LOCAL, True), (SHARED, False)):
        with pytest.raises(MeraError, match="core"):
            cluster.able_nodes(services, wait=wait)
    assert cluster.able_nodes(SHARED) == [{"CPU": 2}]


def test_a_head_that_goes_is_named_on_the_screen(cluster, capfd, monkeypatch, tmp_path):
    monkeypatch.setattr(cluster, "_CHECK_SECONDS", 0.05)
    with (
        working(tmp_path / "log"),
        socket.create_server(("127.0.0.1", 0)) as head,
        cluster._watching_head(f"127.0.0.1:{head.getsockname()[1]}"),
    ):
        head.accept()[0].close()
        assert capfd.readouterr().err == ""
        head.close()
        assert until(lambda: "Ray's head" in capfd.readouterr().err, 30)


@pytest.mark.parametrize(
    ("nodes", "wanted"),
    [([{"CPU": 2}, {"CPU": 8}], {"CPU": 8}), ([{"CPU": 64}, {"CPU": 1, "GPU": 4}], {"CPU": 1, "GPU": 1})],
)
def test_a_trial_asks_for_what_one_node_has(cluster, nodes, wanted):
    assert cluster.trial_resources(nodes) == wanted


@pytest.mark.parametrize(
    ("nodes", "wanted", "given"),
    [
        ([{"CPU": 8}, {"CPU": 4}], 3, ({"CPU": 4}, 3)),
        ([{"CPU": 2}], 5, ({"CPU": 1}, 2)),
        ([{"CPU": 64}, {"CPU": 16, "GPU": 4}], 4, ({"CPU": 2, "GPU": 1}, 4)),
    ],
)
def test_workers_share_what_there_is(cluster, nodes, wanted, given):
    assert cluster.worker_resources(nodes, wanted) == given


def test_the_local_ray_gets_only_the_cores_that_may_be_used(cluster, monkeypatch, tmp_path):
    given = {}
    monkeypatch.setattr(cluster, "CORES", 3)
    monkeypatch.setattr(cluster.ray, "init", lambda **options: given.update(options))
    with cluster.ray_cluster(None, tmp_path / "logs"):
        assert given["num_cpus"] == 3
