"""A router, its workers and perhaps a store, as processes on this machine."""

import os
import socket
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field

from kvtransfer import host
from kvtransfer.errors import ConfigError
from kvtransfer.rpc.trust import Address
from kvtransfer.settings import variable
from kvtransfer_services.cli.local.child import Child, stop
from kvtransfer_services.cli.options import invocation, pick
from kvtransfer_services.cli.router_client import RouterClient
from kvtransfer_services.daemon.settings import DaemonSettings, LogSettings, TrustSettings
from kvtransfer_services.router.http.tls import pinned_context
from kvtransfer_services.router.settings import RouterSettings
from kvtransfer_services.store.settings import StoreSettings
from kvtransfer_services.worker.settings import WorkerSettings


@dataclass(frozen=True)
class ClusterSpec:
    """Which daemons to start, and with what settings."""

    router: RouterSettings
    worker: WorkerSettings
    """Every worker gets these, with a role and a port of its own."""
    prefill: int = 1
    decode: int = 1
    store: StoreSettings | None = None
    log: LogSettings = field(default_factory=LogSettings)

    def __post_init__(self) -> None:
        if self.router.ssl_ca_certs:
            raise ConfigError(
                "--ssl-ca-certs would keep `up` itself from its router; run `kvtransfer router`"
            )

    def workers(self, cores: int) -> dict[str, WorkerSettings]:
        """Return each worker's settings by name. They divide the cores, as idle threads spin."""
        threads = self.worker.threads or max(cores // (self.prefill + self.decode), 1)
        workers = {}
        for role, count in (("prefill", self.prefill), ("decode", self.decode)):
            for number in range(1, count + 1):
                name = role if count == 1 else f"{role} {number}"
                workers[name] = self.worker.replace(role=role, threads=threads)
        return workers


@dataclass(frozen=True)
class Member:
    """One daemon of a cluster."""

    role: str
    address: Address
    child: Child


@dataclass(frozen=True)
class Cluster:
    """The daemons that were started, and a client of their router."""

    members: tuple[Member, ...]
    client: RouterClient


@contextmanager
def launch(spec: ClusterSpec, on_line: Callable[[str, str], None]) -> Iterator[Cluster]:
    """Start every process at once, without waiting for any. Leaving the block stops them."""
    members: list[Member] = []

    def start(name: str, role: str, settings: DaemonSettings) -> Address:
        port = settings.port or ports.enter_context(free_port(settings.host))
        address = Address(settings.host, port)
        arguments, secrets = invocation(settings.replace(port=address.port))
        # Their parent learns from the info lines how far they are, and prints only those asked for.
        arguments += [f"--log-format={spec.log.log_format}"]
        arguments += ["--log-level=debug"] * (spec.log.log_level == "debug")
        child = Child(name, [role, *arguments], _environment() | secrets, on_line)
        members.append(Member(role, address, child))
        return address

    with ExitStack() as ports:
        try:
            store = str(start("store", "store", spec.store)) if spec.store else None
            store = store or spec.worker.store
            found: dict[str, list[str]] = {"prefill": [], "decode": []}
            for name, worker in spec.workers(host.cores()).items():
                address = start(name, worker.role, worker.replace(store=store))
                found[worker.role].append(str(address))
            router = spec.router.replace(**found, store=store)
            tls = pinned_context(router.ssl_certfile) if router.ssl_certfile else None
            address = start("router", "router", router)
            client = RouterClient(address, router.api_key, router.trust, tls)
            yield Cluster(tuple(members), client)
        finally:
            stop([member.child for member in members])


@contextmanager
def free_port(on: str) -> Iterator[int]:
    """Hold a free port, so that no one else is given it while a child takes seconds to start.

    The child can still listen there, because this socket allows reuse and never listens itself.
    """
    with socket.socket(Address(on, 0).family) as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind((on, 0))
        yield holder.getsockname()[1]


def _environment() -> dict[str, str]:
    """Return our environment without the options, which may mean another thing to a child."""
    options = pick(RouterSettings, WorkerSettings, StoreSettings, TrustSettings, LogSettings)
    spent = {variable(name) for name in (*options, "token")}
    inherited = {name: value for name, value in os.environ.items() if name not in spent}
    return {"HF_HUB_DISABLE_PROGRESS_BARS": "1"} | inherited
