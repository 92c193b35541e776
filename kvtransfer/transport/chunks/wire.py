"""What the two ends of a chunk connection agree on.

A chunk is part of a move, packed densely by the source. The reader asks for each by its planes,
heads and tokens, never by address, so it can reach only the blocks of its own lease.
"""

import hmac
import secrets
import threading
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import xxhash
import zmq
from zmq.utils import z85
from zmq.utils.monitor import recv_monitor_message

from kvtransfer.errors import ConfigError, TransportUnavailableError
from kvtransfer.layout import Ints
from kvtransfer.rpc.v1 import transport_pb2 as pb

MAX_CHUNK_BYTES = 32 << 20
"""A chunk is never less than one row, and a row of recurrent state can take megabytes."""
MAX_REQUEST_BYTES = 1 << 20
"""Enough for a chunk's most runs and a layout's most planes."""
MAX_CONNECTIONS = 4096
UNKNOWN, FULL = 400, 500
"""The statuses of a refusal. They are all that ZMQ tells the other side."""

_QUESTIONS = "inproc://zeromq.zap.01"
_USER = b"reader"


@dataclass(frozen=True)
class Claim:
    """What lets one pull read one source rank. The tables are checked against its pool."""

    lease: bytes
    pull: bytes
    tables: Sequence[Ints]


def checksum(request: bytes, payload: Any) -> int:
    """Covers the request too, or a damaged one would be answered well with other bytes."""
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
    """Set a reader's socket up to pass the gate."""
    try:
        if port.curve_key:
            socket.curve_serverkey = port.curve_key
            socket.curve_secretkey, socket.curve_publickey = port.key, zmq.curve_public(port.key)
        else:
            socket.plain_username, socket.plain_password = _USER, port.key
    except (ValueError, zmq.ZMQError):
        raise TransportUnavailableError("the source's data port has a malformed key") from None


class Authenticator:
    """Make it before the socket binds. It ends with the socket's context."""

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
        self._questions: zmq.Socket[Any] = socket.context.socket(zmq.REP)
        self._questions.linger = 0
        self._questions.bind(_QUESTIONS)
        threading.Thread(target=self._guard, name="kvtransfer-gate", daemon=True).start()

    def _guard(self) -> None:
        with suppress(zmq.ContextTerminated), self._questions, self._events:
            while True:
                ready, _, _ = zmq.select([self._events, self._questions], [], [])
                while self._events.poll(0):
                    event = recv_monitor_message(self._events)["event"]
                    self._open += 1 if event == zmq.EVENT_ACCEPTED else -1
                if self._questions in ready:
                    version, number, *_, proof = self._questions.recv_multipart()
                    status = b"%d" % self._judge(proof)
                    self._questions.send_multipart([version, number, status, b"", b"", b""])

    def _judge(self, proof: bytes) -> int:
        if not hmac.compare_digest(proof, self._proof):
            return UNKNOWN
        return FULL if self._open > MAX_CONNECTIONS else 200
