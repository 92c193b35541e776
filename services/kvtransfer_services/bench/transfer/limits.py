"""What no transfer of as many bytes can beat: one contiguous copy, or one raw TCP stream."""

import ctypes
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import cycle, pairwise

import torch

_MIN_SPAN = 512 << 20
"""Copies take turns over at least this much memory, so that none is served from a cache."""


def _slots(size: int, device: torch.device | str = "cpu") -> torch.Tensor:
    count = max(1, _MIN_SPAN // size)
    return torch.empty(count, size // 8, dtype=torch.int64, device=device).random_()


class ContiguousCopy:
    name = "contiguous copy"

    def __init__(self, size: int, device: torch.device, threads: int) -> None:
        src = _slots(size, device)
        self._pairs = cycle(zip(src, src.clone(), strict=True))
        self._cuts = list(pairwise(size * part // threads for part in range(threads + 1)))
        self._helpers = ThreadPoolExecutor(threads)

    def seconds(self) -> float:
        src, dst = next(self._pairs)
        began = time.perf_counter()
        if src.is_cuda:
            dst.copy_(src)
            torch.cuda.synchronize(src.device)
        else:
            parts = [(dst.data_ptr() + a, src.data_ptr() + a, b - a) for a, b in self._cuts]
            others = [self._helpers.submit(ctypes.memmove, *part) for part in parts[1:]]
            ctypes.memmove(*parts[0])
            for other in others:
                other.result()
        return time.perf_counter() - began


def serve_stream(size: int) -> int:
    """Send `size` bytes for each byte received. Returns the port."""
    listener, slots = socket.create_server(("127.0.0.1", 0)), cycle(_slots(size).numpy())

    def serve() -> None:
        with listener, listener.accept()[0] as connection, suppress(OSError):
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while connection.recv(1):
                connection.sendall(next(slots))

    threading.Thread(target=serve, daemon=True).start()
    return int(listener.getsockname()[1])


class TcpStream:
    name = "raw TCP stream"

    def __init__(self, size: int, port: int) -> None:
        self._slots = cycle(_slots(size).numpy())
        self._socket = socket.create_connection(("127.0.0.1", port))

    def seconds(self) -> float:
        slot, began = next(self._slots), time.perf_counter()
        self._socket.send(b".")
        if self._socket.recv_into(slot, slot.nbytes, socket.MSG_WAITALL) != slot.nbytes:
            raise ConnectionError("the raw TCP stream ended early")
        return time.perf_counter() - began

    def close(self) -> None:
        self._socket.close()
