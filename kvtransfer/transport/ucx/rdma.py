"""Ask Linux whether there is RDMA here, and whether some bytes really went over TCP instead."""

import os
import socket
import struct
from collections.abc import Container
from contextlib import suppress
from pathlib import Path

_DEVICES = Path("/sys/class/infiniband")
_BYTES_RECEIVED = struct.Struct("128xQ")
"""tcpi_bytes_received in struct tcp_info."""


def ports() -> dict[str, str]:
    """Each port's state, by the name that UCX gives it, such as "mlx5_0:1"."""
    states = sorted(_DEVICES.glob("*/ports/*/state"))
    return {f"{at.parts[-4]}:{at.parts[-2]}": at.read_text().split()[-1] for at in states}


def active_ports() -> list[str]:
    return [name for name, state in ports().items() if state == "ACTIVE"]


def tcp_received(unless_from: Container[int]) -> dict[int, int]:
    """The bytes that each of this process's TCP sockets has received, by its inode.

    It leaves out those whose other end has one of the given ports.
    """
    received = {}
    for name in os.listdir("/proc/self/fd"):
        with suppress(OSError, struct.error):
            if os.readlink(f"/proc/self/fd/{name}").startswith("socket:"):
                with socket.fromfd(int(name), socket.AF_INET, socket.SOCK_STREAM) as copy:
                    info = copy.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 136)
                    if copy.getpeername()[1] not in unless_from:
                        received[os.fstat(copy.fileno()).st_ino] = _BYTES_RECEIVED.unpack(info)[0]
    return received
