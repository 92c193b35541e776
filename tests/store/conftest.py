import socket
import subprocess
import sys
from contextlib import contextmanager, suppress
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


@dataclass(frozen=True)
class Lower:
    """A tier below memory, and the settings that give a store one."""

    name: str
    settings: dict
    server: subprocess.Popen | None = None


@contextmanager
def running(*command):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([str(word) for word in command], **pipes) as process:
        try:
            yield process
        finally:
            process.kill()


def listens(port):
    with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
        return True
    return False


def start_backend(kind, opened):
    assert [name for _, name in socket.if_nameindex()] == ["lo"], "run `make test-store`"
    with reserved_port() as port, reserved_port() as metrics:
        pass  # Nothing else runs in this network.
    if kind == "valkey":
        options = "--port", port, "--bind", "127.0.0.1", "--save", "", "--loglevel", "warning"
        server = opened(running("valkey-server", *options))
        wait_until(lambda: listens(port))
    else:
        import mooncake

        master = Path(mooncake.__file__).with_name("mooncake_master")
        server = opened(running(master, f"--rpc_port={port}", f"--metrics_port={metrics}"))
        wait_until(lambda: listens(port))
        lender = opened(running(sys.executable, "-c", _LENDER, f"127.0.0.1:{port}"))
        assert lender.stdout.readline() == b"0\n"
    return Lower(
        "backend", {"backend": f"{kind}://127.0.0.1:{port}", "trust": Trust(insecure=True)}, server
    )


BACKENDS = [pytest.param(kind, marks=pytest.mark.backend) for kind in ("valkey", "mooncake")]


@pytest.fixture(params=BACKENDS)
def backend(request, opened):
    return start_backend(request.param, opened)


@pytest.fixture(params=["disk", *BACKENDS])
def lower(request, opened, tmp_path):
    if request.param == "disk":
        return Lower("disk", {"disk": str(tmp_path / "kv")})
    return start_backend(request.param, opened)
