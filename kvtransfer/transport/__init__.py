"""The ways to move bytes from a source's pool into a reader's."""

from kvtransfer.transport.base import Link, Remote, Site, Transport
from kvtransfer.transport.chunk_wire import Claim
from kvtransfer.transport.local import LocalTransport
from kvtransfer.transport.sink import Sink
from kvtransfer.transport.ucx import UcxTransport
from kvtransfer.transport.zmq import ZmqTransport

__all__ = ["TRANSPORTS", "Claim", "Link", "Remote", "Sink", "Site", "Transport"]

TRANSPORTS: dict[str, type[Transport]] = {
    transport.name: transport for transport in (LocalTransport, UcxTransport, ZmqTransport)
}
"""Fastest first, which is the order in which `auto` tries them."""
