"""What the two ends of a chunk connection agree on.

A chunk is part of a move, packed densely by the source. The reader asks for each by its planes,
heads and tokens, never by address, so it can reach only the blocks of its own lease.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import xxhash
import zmq

from kvtransfer.layout import Ints

MAX_CHUNK_BYTES = 32 << 20
"""A chunk is never less than one row, and a row of recurrent state can take megabytes."""
MAX_REQUEST_BYTES = 1 << 20
"""Enough for a chunk's most runs and a layout's most planes."""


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
