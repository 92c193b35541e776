"""Chooses among the transports, and checks the options that they take."""

import logging
import os
import socket
import threading
from collections import Counter
from collections.abc import Callable

from google.protobuf.message import DecodeError

from kvtransfer.errors import ConfigError, TransportUnavailableError
from kvtransfer.rpc.trust import NEEDS_TOKEN, Address, Trust
from kvtransfer.transport.base import Link, SourceInfo, Transport, TransportContext
from kvtransfer.transport.chunks.port import DataPort
from kvtransfer.transport.local import LocalTransport
from kvtransfer.transport.ucx import rdma
from kvtransfer.transport.ucx.nixl import BACKENDS
from kvtransfer.transport.ucx.transport import UcxTransport
from kvtransfer.transport.zmq import ZmqTransport

TRANSPORTS: dict[str, type[Transport]] = {
    transport.name: transport for transport in (LocalTransport, UcxTransport, ZmqTransport)
}
"""The transports by name, fastest first, which is the order in which `auto` tries them."""

log = logging.getLogger(__name__)


def check_transport(name: str) -> None:
    if name != "auto" and name not in TRANSPORTS:
        raise ConfigError(f"--transport is {name}; choose from auto, {', '.join(TRANSPORTS)}")


def resolve_nixl_backend(given: str, trust: Trust) -> str:
    """Return NIXL's name for the back end. Only UCX can be kept to loopback."""
    if (name := given.strip().upper()) not in BACKENDS:
        raise ConfigError(f"--nixl-backend is {given}; choose from {', '.join(BACKENDS)}")
    if name != "UCX" and not trust.beyond_loopback:
        raise ConfigError(
            f"refusing to open every device with --nixl-backend {name} without a cluster token; "
            + NEEDS_TOKEN
        )
    return name


def resolve_ucx_devices(given: str | None, listen: Address | None, trust: Trust) -> str:
    """Return the devices for UCX. It listens on each, so the loopback rule holds for it too."""
    trusting = trust.beyond_loopback
    if given and given != "lo" and not trusting:
        raise ConfigError(
            f"refusing to open UCX devices {given} without a cluster token; {NEEDS_TOKEN}"
        )
    known = [*rdma.ports(), *(name for _, name in socket.if_nameindex())]
    for name in given.lstrip("^").split(",") if given and given != "all" else ():
        if name not in known:  # UCX would only warn, and go on without it.
            raise ConfigError(f"--ucx-devices names {name}; this host has {', '.join(known)}")
    exposed = trusting and not (listen and listen.is_loopback)
    return given or (os.environ.get("UCX_NET_DEVICES") or "all" if exposed else "lo")


class TransportManager:
    """One connector's transports: which it serves to readers, and which it takes to a source."""

    def __init__(self, context: TransportContext, choice: str) -> None:
        self.fallbacks = Counter[str]()
        self.context, self._choice = context, choice
        self._by_name = {name: kind(context) for name, kind in TRANSPORTS.items()}
        self._port: DataPort | None = None
        self._endpoints: dict[str, bytes] = {}
        self._lock = threading.Lock()

    def start(self, port: DataPort | None, serves: bool = False) -> None:
        """Set up now whatever will probably be used, so that no request pays for it."""
        self._port = port
        if self.context.encrypts and getattr(self._by_name.get(self._choice), "cleartext", False):
            log.warning("transport %s sends KV unencrypted, although TLS is set", self._choice)
        for name in self._by_name:
            try:
                self._prepare(name, named=name == self._choice)
            except TransportUnavailableError as error:
                if name == self._choice:
                    raise ConfigError(f"transport {name} cannot be used: {error}") from None
                continue
            try:
                if serves:
                    self.endpoint(name, named=name == self._choice)
            except TransportUnavailableError as error:
                log.warning("no peer can read this pool over %s, since %s", name, error)

    def _prepare(self, name: str, named: bool) -> None:
        """Set a transport up. Only this side's own choice lifts its requirement of encryption."""
        transport = self._by_name[name]
        if self.context.encrypts and transport.cleartext and name != self._choice:
            raise TransportUnavailableError(
                "it cannot encrypt, and TLS is set; to send KV in the clear all the same, "
                f"give both sides --transport {name}"
            )
        transport.prepare(named)

    def endpoint(self, name: str, named: bool) -> bytes:
        """Serve a transport if not yet done, and return what a reader needs to connect to it."""
        if name not in self._by_name or self._port is None:
            raise TransportUnavailableError("it does not serve that transport")
        with self._lock:
            if name not in self._endpoints:
                self._prepare(name, named)
                self._endpoints[name] = self._by_name[name].serve(self._port)
            return self._endpoints[name]

    def connect(
        self, remote: SourceInfo, endpoint: Callable[[str, bool], bytes]
    ) -> tuple[str, Link]:
        """Connect over the first transport that works. `endpoint` asks the source for its own."""
        named, refusals = self._choice != "auto", {}
        for name in [self._choice] if named else self._by_name:
            try:
                self._prepare(name, named)
                link = self._by_name[name].connect(remote, endpoint(name, named), named)
            except (TransportUnavailableError, DecodeError) as error:
                refusals[name] = f"cannot read {remote.address} over {name}: {error}"
                continue
            for refusal in refusals.values():
                log.warning("%s; using %s", refusal, name)
            self.fallbacks.update([*refusals, name] if link.notice else [*refusals])
            return name, link
        raise TransportUnavailableError("; ".join(refusals.values()))

    def close(self) -> None:
        self._port = None
        for transport in self._by_name.values():
            transport.close()
