"""What the two ends of a data port agree on: chunks, checksums and authentication.

A tile or a chunk is part of a move, packed densely by the source. The reader asks for each by its
planes, heads and tokens, never by address, so it can reach only the blocks of its own lease.

The port has a key, which only an authenticated gRPC call hands out, so the cluster token never
crosses it. ZMQ asks us about each connection during its handshake, before any message is read.
"""

import hmac
import secrets
import threading
from contextlib import suppress
from typing import Any

import xxhash
import zmq
from zmq.utils import z85
from zmq.utils.monitor import recv_monitor_message

from kvtransfer.errors import ConfigError, TransportUnavailableError
from kvtransfer.rpc.v1 import transport_pb2 as pb

MAX_CHUNK_BYTES = 32 << 20
"""The largest chunk. A chunk has at least one row, which for recurrent state takes megabytes."""
MAX_REPLY_BYTES = 64 << 20
"""The largest reply: a chunk, or the block tables of a lease."""
MAX_REQUEST_BYTES = 1 << 20
"""The largest request, enough for a chunk's most runs and a layout's most planes."""
MAX_CONNECTIONS = 4096
UNKNOWN, FULL = 400, 500
"""The statuses of a refusal. They are all that ZMQ tells the other side."""

_ZAP_ENDPOINT = "inproc://zeromq.zap.01"
_USER = b"reader"


def checksum(request: bytes, payload: Any) -> int:
    """Hash a reply and its request, or a damaged request would be answered with other bytes."""
    return xxhash.xxh3_64_intdigest(payload, xxhash.xxh3_64_intdigest(request))


def open_socket(
    context: "zmq.Context[Any]", kind: int, host: str, most: int
) -> "zmq.Socket[bytes]":
    socket: zmq.Socket[bytes] = context.socket(kind)
    socket.linger = 0
    socket.ipv6 = ":" in host
    socket.maxmsgsize = most
    return socket


def present_key(socket: "zmq.Socket[bytes]", port: pb.DataPort) -> None:
    """Give a reader's socket the data port's key."""
    try:
        if port.curve_key:
            socket.curve_serverkey = port.curve_key
            socket.curve_secretkey, socket.curve_publickey = port.key, zmq.curve_public(port.key)
        else:
            socket.plain_username, socket.plain_password = _USER, port.key
    except (ValueError, zmq.ZMQError):
        raise TransportUnavailableError("the source's data port has a malformed key") from None


class Authenticator:
    """Authenticates the peers of a data port until its context ends. Create it before the bind."""

    def __init__(self, socket: "zmq.Socket[bytes]", encrypt: bool) -> None:
        socket.zap_domain = b"kvtransfer"
        if not encrypt:
            socket.plain_server = True
            self.keys = pb.DataPort(key=secrets.token_hex(20).encode())
            self._proof = self.keys.key
        elif zmq.has("curve"):
            ours, socket.curve_secretkey = zmq.curve_keypair()
            theirs, key = zmq.curve_keypair()
            socket.curve_server = True
            self.keys = pb.DataPort(key=key, curve_key=ours)
            self._proof = z85.decode(theirs)
        else:
            raise ConfigError("this libzmq cannot encrypt; install pyzmq from its wheel")
        self._open = 0
        self._events = socket.get_monitor_socket(zmq.EVENT_ACCEPTED | zmq.EVENT_DISCONNECTED)
        self._requests: zmq.Socket[Any] = socket.context.socket(zmq.REP)
        self._requests.linger = 0
        self._requests.bind(_ZAP_ENDPOINT)
        try:
            threading.Thread(target=self._serve, name="kvtransfer-gate", daemon=True).start()
        except RuntimeError:  # Open sockets would keep the context from ever ending.
            self._requests.close()
            self._events.close(linger=0)
            raise

    def _serve(self) -> None:
        with suppress(zmq.ContextTerminated), self._requests, self._events:
            while True:
                ready, _, _ = zmq.select([self._events, self._requests], [], [])
                while self._events.poll(0):
                    event = recv_monitor_message(self._events)["event"]
                    self._open += 1 if event == zmq.EVENT_ACCEPTED else -1
                if self._requests in ready:
                    version, number, *_, proof = self._requests.recv_multipart()
                    status = b"%d" % self._status(proof)
                    self._requests.send_multipart([version, number, status, b"", b"", b""])

    def _status(self, proof: bytes) -> int:
        if not hmac.compare_digest(proof, self._proof):
            return UNKNOWN
        return FULL if self._open > MAX_CONNECTIONS else 200
