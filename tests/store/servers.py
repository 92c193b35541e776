"""Real backends on loopback: Valkey, a cluster of it, and Mooncake with one master or two."""

import socket
import subprocess
import sys
import tempfile
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import pytest

from kvtransfer import Trust
from tests.cluster import reserved_port
from tests.waiting import wait_until

_LENDER = """
import sys
from mooncake.store import MooncakeDistributedStore
store = MooncakeDistributedStore()
status = store.setup("127.0.0.1", "P2PHANDSHAKE", 512 << 20, 1 << 20, "tcp", "", sys.argv[1])
print(status, flush=True)
input()
"""
VALKEY, CLUSTER, MOONCAKE = BACKENDS = [
    pytest.param(kind, marks=pytest.mark.backend) for kind in ("valkey", "cluster", "mooncake")
]


@dataclass(frozen=True)
class Lower:
    """A tier below memory, and the settings that give a store one."""

    name: str
    settings: dict
    processes: tuple = ()
    ports: tuple = ()

    @property
    def server(self):
        return self.processes[0]

    def kill(self):
        for process in self.processes:
            process.kill()
            process.wait()


@contextmanager
def running(*command):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with (
        tempfile.TemporaryDirectory() as folder,
        subprocess.Popen([str(word) for word in command], cwd=folder, **pipes) as process,
    ):
        try:
            yield process
        finally:
            process.kill()


def listens(port):
    with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
        return True
    return False


def free_ports(count):
    with ExitStack() as stack:  # Nothing else runs in this network.
        return [stack.enter_context(reserved_port()) for _ in range(count)]


def valkey_cli(port, *words):
    return subprocess.check_output(["valkey-cli", "-p", str(port), *map(str, words)], text=True)


def _valkey(opened, port, *more):
    options = "--port", port, "--bind", "127.0.0.1", "--save", "", "--loglevel", "warning"
    server = opened(running("valkey-server", *options, *more))
    wait_until(lambda: listens(port))
    return server


def _cluster(opened, ports):
    nodes, buses = [], free_ports(len(ports))
    for port, bus, first in zip(ports, buses, range(0, 16384, 5462), strict=True):
        options = "--cluster-enabled", "yes", "--cluster-port", bus, "--cluster-node-timeout", 1000
        nodes.append(_valkey(opened, port, *options))
        valkey_cli(port, "cluster", "addslotsrange", first, min(first + 5461, 16383))
        valkey_cli(port, "cluster", "meet", "127.0.0.1", ports[0], buses[0])
    wait_until(lambda: all("state:ok" in valkey_cli(p, "cluster", "info") for p in ports), 30, 0.1)
    return nodes


def _master(opened, port, *more):
    import mooncake

    program = Path(mooncake.__file__).with_name("mooncake_master")
    return opened(
        running(program, f"--rpc_port={port}", f"--metrics_port={free_ports(1)[0]}", *more)
    )


def _lender(opened, master):
    lender = opened(running(sys.executable, "-c", _LENDER, master))
    assert lender.stdout.readline() == b"0\n"
    return lender


def _mooncake(opened, port):
    master = _master(opened, port)
    wait_until(lambda: listens(port))
    return [master, _lender(opened, f"127.0.0.1:{port}")]


def _elected(opened, etcd, first, second):
    """The first master leads, and the second stands by."""
    url, peers = (f"http://127.0.0.1:{port}" for port in (etcd, *free_ports(1)))
    urls = "--listen-client-urls", url, "--advertise-client-urls", url, "--listen-peer-urls", peers
    opened(running("etcd", *urls, "--log-level", "error"))
    wait_until(lambda: listens(etcd))
    ha = "--enable_ha", f"--etcd_endpoints=127.0.0.1:{etcd}", "--rpc_address=127.0.0.1"
    leader = _master(opened, first, *ha)
    wait_until(lambda: listens(first))
    return [leader, _master(opened, second, *ha), _lender(opened, f"etcd://127.0.0.1:{etcd}")]


def start_backend(kind, opened, ports=None):
    assert [name for _, name in socket.if_nameindex()] == ["lo"], "run `make test-store`"
    ports = ports or free_ports(3)
    processes = {
        "valkey": lambda: [_valkey(opened, ports[0])],
        "cluster": lambda: _cluster(opened, ports),
        "mooncake": lambda: _mooncake(opened, ports[0]),
        "mooncake+etcd": lambda: _elected(opened, *ports),
    }[kind]()
    url = f"{kind.replace('cluster', 'valkey')}://127.0.0.1:{ports[0]}"
    return Lower("backend", {"backend": url, "trust": Trust(insecure=True)}, processes, ports)
