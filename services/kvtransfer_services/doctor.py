"""`kvtransfer doctor`: what works here, and for what does not, why and what to change.

Each transport is tried for real, with the code that a pull connects with.
"""

import json
import os
import resource
import shutil
import subprocess
import sys
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from rich.console import Console
from rich.table import Table
from rich.text import Text

from kvtransfer import Connector, KVLayout, PagedCache, Part
from kvtransfer.connector.reader.connections import SourceChannel, SourceConnection
from kvtransfer.errors import KVTransferError, PeerUnavailableError, UnauthenticatedError
from kvtransfer.rpc.channel import PEER_TIMEOUT
from kvtransfer.rpc.ticket import Source
from kvtransfer.rpc.trust import Address, Trust
from kvtransfer.rpc.v1 import connector_pb2 as pb
from kvtransfer.settings import TransportSettings
from kvtransfer.transport import TRANSPORTS, TransportContext
from kvtransfer.transport.manager import TransportManager, resolve_nixl_backend, resolve_ucx_devices
from kvtransfer.transport.ucx import rdma
from kvtransfer_services.daemon.logs import escape

_LAYOUT = KVLayout.from_parts("doctor", [Part(0, "k", 1, 64, "uint8")])
_UCX_SHARED_BYTES = 64 << 20
_NO_TOKEN = "it has no token, so its tickets are refused here; give it KVTRANSFER_TOKEN"


@dataclass(frozen=True)
class Finding:
    """One row of the report. For what does not work, `detail` says why and what to change."""

    subject: str
    ok: bool
    detail: str


def towards(
    address: Address, device: str, trust: Trust, settings: TransportSettings
) -> list[Finding]:
    """Try each transport from here to a worker or any other listening connector."""
    devices = resolve_ucx_devices(settings.ucx_devices, address, trust)
    backend = resolve_nixl_backend(settings.nixl_backend, trust)
    try:
        source = _describe(address, trust)
        if trust.tokens:
            with suppress(UnauthenticatedError):
                _describe(address, replace(trust, token=None, token_file=None))
                return [Finding("gRPC", False, _NO_TOKEN)]
    except (PeerUnavailableError, UnauthenticatedError) as error:
        return [Finding("gRPC", False, str(error))]
    cache = PagedCache.allocate(_LAYOUT, 1, device)
    with ExitStack() as opened:
        context = TransportContext.open(opened, cache, 1, trust, PEER_TIMEOUT, devices, backend)
        return [_try(name, context, source) for name in TRANSPORTS]


def _describe(address: Address, trust: Trust) -> Source:
    """Ask who listens at the address."""
    with closing(SourceChannel(address, trust, PEER_TIMEOUT)) as channel:
        return Source(address, channel.call("Describe", pb.DescribeRequest()).incarnation, b"", 0)


def _try(name: str, context: TransportContext, source: Source) -> Finding:
    with closing(TransportManager(context, name)) as transports:
        peer = SourceConnection(source, transports)
        try:
            peer.connect(needs_port=name != "local")
        except KVTransferError as error:
            return Finding(name, False, str(error).partition(f" over {name}: ")[2] or str(error))
        finally:
            context.loop.post(peer.close_port)
            peer.close()
        return Finding(name, True, peer.link.notice or "works")


def within_host(device: str) -> list[Finding]:
    """Try each transport here. A child reads, since Linux lets a parent read more than others."""
    shared = PagedCache.allocate(_LAYOUT, 1, device)
    caches = [shared]
    if shared.device.type == "cpu":
        caches.append(PagedCache(_LAYOUT, [torch.clone(tensor) for tensor in shared.tensors]))
    with ExitStack() as stack:
        sources = [stack.enter_context(Connector(each, listen="127.0.0.1:0")) for each in caches]
        command = [sys.executable, "-m", "kvtransfer_services", "doctor", "--json"]
        command += [f"--device={device}", "--ucx-devices=lo", "--nixl-backend=UCX"]
        command += [f"--peer={source.address}" for source in sources]
        child = subprocess.run(command, capture_output=True, text=True, timeout=300)
    if not child.stdout:
        raise KVTransferError(f"the check's second process failed:\n{child.stderr}")
    peers = json.loads(child.stdout)["transports"].values()
    found, *private = ([Finding(**finding) for finding in peer] for peer in peers)
    return found + [replace(each[0], subject="local, from your own tensors") for each in private]


def host() -> list[Finding]:
    """Check the devices and the limits that the transports need of this host."""
    return [_rdma_devices(), _locked_memory(), _shared_memory()]


def _rdma_devices() -> Finding:
    ports, active = rdma.ports(), rdma.active_ports()
    if not ports:
        detail = "there is none, so between hosts `auto` takes zmq; is the NIC's driver loaded?"
    elif not active:
        states = ", ".join(f"{name} is {state}" for name, state in ports.items())
        detail = f"{states}; check the cable, and on InfiniBand the subnet manager"
    elif not any(os.access(node, os.W_OK) for node in Path("/dev/infiniband").glob("uverbs*")):
        detail = "/dev/infiniband/uverbs* cannot be opened; give the container those devices"
    else:
        return Finding("RDMA devices", True, ", ".join(active))
    return Finding("RDMA devices", False, detail)


def _locked_memory() -> Finding:
    limit = resource.getrlimit(resource.RLIMIT_MEMLOCK)[0]
    if limit == resource.RLIM_INFINITY:
        return Finding("locked memory", True, "unlimited")
    detail = (
        f"limited to {limit / 2**20:g} MiB, and RDMA locks the whole pool; run `ulimit -l "
        "unlimited`, or lift the container's memlock limit (IPC_LOCK serves only root)"
    )
    return Finding("locked memory", False, detail)


def _shared_memory() -> Finding:
    free = shutil.disk_usage("/dev/shm").free if os.access("/dev/shm", os.W_OK) else 0
    detail = f"{free / 2**20:,.0f} MiB free in /dev/shm"
    if free < _UCX_SHARED_BYTES:
        detail += "; ucx within one host needs more (--shm-size), though local does not"
    return Finding("shared memory", free >= _UCX_SHARED_BYTES, detail)


def show(sections: dict[str, list[Finding]]) -> None:
    console = Console(highlight=False)
    for title, findings in sections.items():
        table = Table.grid(padding=(0, 2))
        for finding in findings:
            mark = Text(" yes", "green") if finding.ok else Text(" no", "red")
            table.add_row(mark, Text(finding.subject), Text(escape(finding.detail)))
        console.print(Text(title, "bold"), table)
