"""Tries each transport for real, with the code that a pull connects with."""

import json
import subprocess
import sys
from contextlib import ExitStack, closing, suppress
from dataclasses import replace

import torch

from kvtransfer import Connector, KVLayout, PagedCache, Part
from kvtransfer.connector.reader.connections import SourceConnection
from kvtransfer.errors import KVTransferError, UnauthenticatedError
from kvtransfer.kernels import kernel_for
from kvtransfer.rpc.channel import PEER_TIMEOUT
from kvtransfer.rpc.ticket import Source
from kvtransfer.rpc.trust import Address, Trust
from kvtransfer.rpc.v1 import connector_pb2 as pb
from kvtransfer.transport import TRANSPORTS, TransportContext
from kvtransfer.transport.chunks.client import ChunkClient
from kvtransfer.transport.manager import TransportManager
from kvtransfer_services.doctor import Finding

_LAYOUT = KVLayout.from_parts("doctor", [Part(0, "k", 1, 64, "uint8")])


def towards(
    address: Address, device: str, trust: Trust, ucx_devices: str, nixl_backend: str
) -> list[Finding]:
    """Try each transport from here to a worker or any other listening connector."""
    source, cache = Source(address, b"", b"", 0), PagedCache.allocate(_LAYOUT, 1, device)
    with closing(SourceConnection(source, trust, PEER_TIMEOUT)) as peer:
        described = peer.call("Describe", pb.DescribeRequest(), pb.Description)
    if trust.tokens:
        stranger = replace(trust, token=None, token_file=None)
        with (
            closing(SourceConnection(source, stranger, PEER_TIMEOUT)) as peer,
            suppress(UnauthenticatedError),
        ):
            peer.call("Describe", pb.DescribeRequest(), pb.Description)
            detail = "it has no token, so its tickets are refused here; give it KVTRANSFER_TOKEN"
            return [Finding("gRPC", False, detail)]
    source = replace(source, incarnation=described.incarnation)
    with closing(kernel_for(cache.device)) as kernel, closing(ChunkClient(PEER_TIMEOUT)) as chunks:
        context = TransportContext(
            cache, kernel, chunks, trust, PEER_TIMEOUT, ucx_devices, nixl_backend
        )
        return [
            _try(name, context, SourceConnection(source, trust, PEER_TIMEOUT))
            for name in TRANSPORTS
        ]


def _try(name: str, context: TransportContext, peer: SourceConnection) -> Finding:
    with closing(TransportManager(context, name)) as transports, closing(peer):
        try:
            peer.connect(transports)
            peer.link.ping()
        except KVTransferError as error:
            return Finding(name, False, str(error).partition(f" over {name}: ")[2] or str(error))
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
