"""What both ends of the `zmq` transport agree on."""

from typing import Any

import torch
import xxhash
import zmq
from torch import Tensor

CHUNK_BYTES = 2 << 20
MAX_CHUNK_BYTES = 32 << 20
"""A chunk is never less than one row, and a row of recurrent state can take megabytes."""


def checksum(request: bytes, chunk: Any) -> int:
    """Covers the request too, or a damaged one would be answered well with other bytes."""
    return xxhash.xxh3_64_intdigest(chunk, xxhash.xxh3_64_intdigest(request))


def staging(size: int, device: torch.device) -> Tensor:
    """Host memory that the device's kernel can address."""
    return torch.empty(size, dtype=torch.uint8, pin_memory=device.type == "cuda")


def open_socket(context: "zmq.Context[Any]", kind: int, host: str) -> "zmq.Socket[bytes]":
    socket: zmq.Socket[bytes] = context.socket(kind)
    socket.linger = 0
    socket.ipv6 = ":" in host
    socket.maxmsgsize = MAX_CHUNK_BYTES
    return socket
