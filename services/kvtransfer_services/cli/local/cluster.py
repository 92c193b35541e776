"""A router, its workers and perhaps a store, as processes on this machine."""

import os
import socket
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, fields, replace

from kvtransfer import host
from kvtransfer.errors import ConfigError
from kvtransfer.rpc.trust import Address, Trust
from kvtransfer_services.cli.options import invocation, variable
from kvtransfer_services.cli.router_client import RouterClient
from kvtransfer_services.daemon import logs
from kvtransfer_services.daemon.process import Child, stop
from kvtransfer_services.router.http.tls import pinned_context
from kvtransfer_services.router.settings import RouterSettings
from kvtransfer_services.store.settings import StoreSettings
from kvtransfer_services.worker.settings import WorkerSettings


@dataclass(frozen=True)
class Blueprint:
    router: RouterSettings
    worker: WorkerSettings
    """For every worker, but for its role and its port."""
    prefill: int = 1
    decode: int = 1
    store: StoreSettings | None = None
    log_format: logs.Format = "text"
    log_level: logs.Level = "info"

    def __post_init__(self) -> None:
        for role, count, least in (("prefill", self.prefill, 0), ("decode", self.decode, 1)):
            if count < least:
                raise ConfigError(f"--{role} is {count}; it must be {least} or more")
        if self.router.ssl_ca_certs:
            raise ConfigError(
                "--ssl-ca-certs would keep `up` itself from its router; run `kvtransfer router`"
            )

    def workers(self, cores: int) -> dict[str, WorkerSettings]:
        """By name. They divide the cores, since a worker's idle OpenMP threads spin on theirs."""
        threads = self.worker.threads or max(cores // (self.prefill + self.decode), 1)
        workers = {}
        for role, count in (("prefill", self.prefill), ("decode", self.decode)):
            for number in range(1, count + 1):
                name = role if count == 1 else f"{role} {number}"
                workers[name] = replace(self.worker, role=role, threads=threads)
        return workers


@dataclass(frozen=True)
class Member:
    role: str
    address: Address
    child: Child


@dataclass(frozen=True)
class Cluster:
    members: tuple[Member, ...]
    client: RouterClient


@contextmanager
def launch(blueprint: Blueprint, on_line: Callable[[str, str], None]) -> Iterator[Cluster]:
    """Start every process at once, without waiting for any. Leaving the block stops them."""
    members: list[Member] = []

    def start(
        name: str, role: str, settings: RouterSettings | WorkerSettings | StoreSettings
    ) -> Address:
        address = Address(
            settings.host, settings.port or ports.enter_context(free_port(settings.host))
        )
        arguments, secrets = invocation(replace(settings, port=address.port))
        # Their parent learns from the info lines how far they are, and prints only those asked for.
        arguments += [f"--log-format={blueprint.log_format}"]
        arguments += ["--log-level=debug"] * (blueprint.log_level == "debug")
        child = Child(name, [role, *arguments], _environment() | secrets, on_line)
        members.append(Member(role, address, child))
        return address

    with ExitStack() as ports:
        try:
            store = str(start("store", "store", blueprint.store)) if blueprint.store else None
            store = store or blueprint.worker.store
            found: dict[str, list[str]] = {"prefill": [], "decode": []}
            for name, worker in blueprint.workers(host.cores()).items():
                found[worker.role].append(
                    str(start(name, worker.role, replace(worker, store=store)))
                )
            router = replace(
                blueprint.router, prefill=found["prefill"], decode=found["decode"], store=store
            )
            tls = pinned_context(router.ssl_certfile) if router.ssl_certfile else None
            address = start("router", "router", router)
            client = RouterClient(address, router.api_key, router.trust, tls)
            yield Cluster(tuple(members), client)
        finally:
            stop([member.child for member in members])


@contextmanager
def free_port(on: str) -> Iterator[int]:
    """A free port, held so that no one else is given it while a child takes seconds to start.

    The child can still listen there, because this socket allows reuse and never listens itself.
    """
    with socket.socket(Address(on, 0).family) as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind((on, 0))
        yield holder.getsockname()[1]


def _environment() -> dict[str, str]:
    """Our options' variables are already in the settings, and may mean another thing to a child."""
    names = {
        field.name
        for kind in (RouterSettings, WorkerSettings, StoreSettings, Trust)
        for field in fields(kind)
    }
    spent = {variable(name) for name in (*names, "log_format", "log_level")}
    inherited = {name: value for name, value in os.environ.items() if name not in spent}
    return {"HF_HUB_DISABLE_PROGRESS_BARS": "1"} | inherited
