"""Starts the mock workers, and the routers in front of them, as processes on loopback."""

import os
import ssl
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from http.client import HTTPConnection, HTTPSConnection
from tempfile import TemporaryFile

from kvtransfer.errors import ConfigError, KVTransferError
from kvtransfer_services.bench.harness import memory_bytes, running
from kvtransfer_services.cli.local.cluster import free_port
from kvtransfer_services.daemon.process import allow_many_files
from kvtransfer_services.router.http.tls import pinned_context

HOST = "127.0.0.1"
_START_SECONDS = 120


@dataclass(frozen=True)
class RouterProcess:
    """A router, and the ports of the prefill and the decode worker behind it."""

    port: int
    pid: int
    workers: Sequence[int]
    over_grpc: bool
    tls: ssl.SSLContext | None

    @property
    def resident_mib(self) -> float:
        return memory_bytes(self.pid)["VmRSS"] / 2**20


@contextmanager
def subjects(
    model: str, peer: str | None, certificate: tuple[str, str] | None = None
) -> Iterator[dict[str, RouterProcess]]:
    """Start our router. With a self-signed certificate and its key, also start it under TLS. If
    `peer` names the `vllm-router` program, also start that and ours in front of vLLM workers."""
    allow_many_files()
    with ExitStack() as stack:
        command = [sys.executable, "-m", f"{__package__}.mock", model]
        mock = stack.enter_context(running(*command, stdout=subprocess.PIPE))
        if not (ports := list(map(int, mock.stdout.readline().split() if mock.stdout else ()))):
            raise KVTransferError("the mock workers did not start")

        def start(
            command: list[str], listed: list[str], probe: str, tls: ssl.SSLContext | None = None
        ) -> RouterProcess:
            port, over_grpc = stack.enter_context(free_port(HOST)), listed == embedded
            command = [*command, "--prefill", listed[0], "--decode", listed[1]]
            command += ["--host", HOST, "--port", str(port)]
            pid = _start(stack, command, partial(_answers, port, probe, tls))
            return RouterProcess(port, pid, ports[:2] if over_grpc else ports[2:], over_grpc, tls)

        embedded = [f"{HOST}:{port}" for port in ports[:2]]
        urls = [f"http://{HOST}:{port}" for port in ports[2:]]
        ours = [sys.executable, "-m", "kvtransfer_services", "router", "--model", model]
        found = {"kvtransfer": start(ours, embedded, "/ready")}
        if certificate:
            cert, key = certificate
            secure = [*ours, "--ssl-certfile", cert, "--ssl-keyfile", key]
            found["tls"] = start(secure, embedded, "/ready", pinned_context(cert))
            (member := pinned_context(cert)).load_cert_chain(cert, key)
            mutual = [*secure, "--ssl-ca-certs", cert]
            found["mutual tls"] = start(mutual, embedded, "/ready", member)
        if peer:
            described = [f"{url}?kv_port={port}" for url, port in zip(urls, ports, strict=False)]
            found["for vLLM"] = start(ours, described, "/ready")
            options = f"--vllm-pd-disaggregation --log-level error --prometheus-host {HOST}"
            options += f" --prometheus-port {stack.enter_context(free_port(HOST))}"
            options += " --policy cache_aware --worker-startup-check-interval 1"
            found["vllm-router"] = start([peer, *options.split()], urls, "/health")
        yield found


def _start(stack: ExitStack, command: list[str], answers: Callable[[], bool]) -> int:
    """Run a server until the stack closes. Return its process id once it answers."""
    env = {name: text for name, text in os.environ.items() if not name.startswith("KVTRANSFER_")}
    log = stack.enter_context(TemporaryFile("w+"))  # noqa: SIM115
    try:
        process = stack.enter_context(running(*command, env=env, stdout=log, stderr=log))
    except OSError as error:
        raise ConfigError(f"cannot run {command[0]}: {error.strerror}") from None
    deadline = time.monotonic() + _START_SECONDS
    while not answers():
        if process.poll() is not None or time.monotonic() > deadline:
            log.seek(0)
            raise KVTransferError(f"{' '.join(command)} did not start:\n{log.read()}")
        time.sleep(0.1)
    return process.pid


def _answers(port: int, path: str, tls: ssl.SSLContext | None) -> bool:
    dial = partial(HTTPSConnection, context=tls) if tls else partial(HTTPConnection)
    with suppress(OSError), closing(dial(HOST, port, timeout=5)) as connection:
        connection.request("GET", path)
        return connection.getresponse().status == 200
    return False
