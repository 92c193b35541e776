"""The ways to move bytes from a source's pool into a reader's."""

from kvtransfer.transport.base import Claim, Link, Remote, Transport
from kvtransfer.transport.local import LocalTransport
from kvtransfer.transport.sink import Sink
from kvtransfer.transport.zmq import ZmqTransport

__all__ = ["TRANSPORTS", "Claim", "Link", "Remote", "Sink", "Transport"]

TRANSPORTS: dict[str, type[Transport]] = {
    transport.name: transport for transport in (LocalTransport, ZmqTransport)
}
"""Fastest first, which is the order in which `auto` tries them."""
