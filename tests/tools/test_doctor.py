import resource

import pytest

from kvtransfer import KVLayout
from kvtransfer.rpc.trust import Address
from kvtransfer.transport.ucx import rdma
from kvtransfer_services.doctor import host
from tests.cells import mla
from tests.cluster import reserved_port
from tests.ranks import RankProcess


def verdicts(findings):
    return {finding["subject"]: finding["ok"] for finding in findings}


@pytest.fixture(scope="module")
def peer():
    with RankProcess(KVLayout.from_parts("m", mla()), 16) as process:
        yield process.call("address")


def test_within_this_host(kvtransfer, device):
    ran = kvtransfer("doctor", "--device", device, "--json")
    found = verdicts(ran.json["transports"]["within this host"])
    assert ran.status == 0 and found["local"] and found["ucx"] and found["zmq"]
    assert ("local, from your own tensors" in found) == (device == "cpu")


def test_towards_another_host_whose_data_port_is_closed(kvtransfer, peer, opened, monkeypatch):
    closed = Address("127.0.0.1", opened(reserved_port()))
    monkeypatch.setattr("kvtransfer.cache.memfd.is_held", lambda *_: False)
    monkeypatch.setattr("kvtransfer.transport.chunks.connection.Address", lambda *_: closed)
    monkeypatch.setattr("kvtransfer_services.doctor.PEER_TIMEOUT", 4)
    ran = kvtransfer("doctor", "--device=cpu", "--peer", peer)
    rows = {line.split()[1]: line for line in ran.out.splitlines() if line.startswith(" ")}
    assert rows["local"].startswith(" no") and "PID and IPC namespaces" in rows["local"]
    assert rows["zmq"].startswith(" no") and "--data-port" in rows["zmq"]


def test_a_peer_that_is_down(kvtransfer):
    with reserved_port() as port:
        ran = kvtransfer("doctor", "--peer", f"127.0.0.1:{port}", "--json")
    assert ran.status == 1
    assert verdicts(ran.json["transports"][f"towards 127.0.0.1:{port}"]) == {"gRPC": False}


def test_the_hosts_faults_come_with_a_remedy(tmp_path, monkeypatch):
    (port := tmp_path / "mlx5_0" / "ports" / "1").mkdir(parents=True)
    (port / "state").write_text("1: DOWN\n")
    monkeypatch.setattr(rdma, "_DEVICES", tmp_path)
    monkeypatch.setattr(resource, "getrlimit", lambda _: (8 << 20, 8 << 20))
    devices, locked, _ = host()
    assert not devices.ok and "mlx5_0:1 is DOWN; check the cable" in devices.detail
    assert not locked.ok and "8 MiB" in locked.detail and "ulimit -l unlimited" in locked.detail


def test_a_peer_without_our_token(kvtransfer, peer, monkeypatch):
    monkeypatch.setenv("KVTRANSFER_TOKEN", "ours")
    ran = kvtransfer("doctor", "--peer", peer)
    assert ran.status == 1 and "it has no token" in ran.out
