"""The mock workers, and the routers in front of them, as processes on loopback."""

import os
import resource
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass
from http.client import HTTPConnection
from pathlib import Path
from tempfile import TemporaryFile

from kvtransfer.errors import ConfigError, KVTransferError
from kvtransfer_services.cli.cluster import free_port

HOST = "127.0.0.1"
_START_SECONDS = 120


@dataclass(frozen=True)
class Subject:
    """A router, and the ports of the prefill and the decode worker behind it."""

    port: int
    pid: int
    workers: Sequence[int]
    over_grpc: bool

    @property
    def resident_mib(self) -> float:
        pages = int(Path(f"/proc/{self.pid}/statm").read_text().split()[1])
        return pages * resource.getpagesize() / 2**20


@contextmanager
def subjects(model: str, peer: str | None) -> Iterator[dict[str, Subject]]:
    """Our router, and `vllm-router` if `peer` names its program."""
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    with ExitStack() as stack:
        command = [sys.executable, "-m", f"{__package__}.mock", model]
        mock = stack.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE))
        stack.callback(mock.kill)
        if not (ports := list(map(int, mock.stdout.readline().split() if mock.stdout else ()))):
            raise KVTransferError("the mock workers did not start")

        def start(command: list[str], workers: list[int], over_grpc: bool) -> Subject:
            scheme, port = "" if over_grpc else "http://", stack.enter_context(free_port(HOST))
            for role, worker in zip(("prefill", "decode"), workers, strict=True):
                command += [f"--{role}", f"{scheme}{HOST}:{worker}"]
            command += ["--host", HOST, "--port", str(port)]
            pid = stack.enter_context(_running(command, port, "/ready" if over_grpc else "/health"))
            return Subject(port, pid, workers, over_grpc)

        ours = [sys.executable, "-m", "kvtransfer_services", "router", "--model", model]
        found = {"kvtransfer": start(ours, ports[:2], True)}
        if peer:
            options = f"--vllm-pd-disaggregation --log-level error --prometheus-host {HOST}"
            options += f" --prometheus-port {stack.enter_context(free_port(HOST))}"
            options += " --policy cache_aware --worker-startup-check-interval 1"
            found["vllm-router"] = start([peer, *options.split()], ports[2:], False)
        yield found


@contextmanager
def _running(command: list[str], port: int, probe: str) -> Iterator[int]:
    settings = {name for name in os.environ if name.startswith("KVTRANSFER_")}
    environment = {name: os.environ[name] for name in os.environ.keys() - settings}
    with TemporaryFile("w+") as log:
        try:
            process = subprocess.Popen(command, env=environment, stdout=log, stderr=log)
        except OSError as error:
            raise ConfigError(f"cannot run {command[0]}: {error.strerror}") from None
        try:
            deadline = time.monotonic() + _START_SECONDS
            while not _answers(port, probe):
                if process.poll() is not None or time.monotonic() > deadline:
                    log.seek(0)
                    raise KVTransferError(f"{' '.join(command)} did not start:\n{log.read()}")
                time.sleep(0.1)
            yield process.pid
        finally:
            process.kill()
            process.wait()


def _answers(port: int, path: str) -> bool:
    with suppress(OSError), closing(HTTPConnection(HOST, port, timeout=5)) as connection:
        connection.request("GET", path)
        return connection.getresponse().status == 200
    return False
