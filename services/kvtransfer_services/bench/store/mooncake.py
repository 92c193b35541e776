"""Mooncake Store's get between two processes: one batch over TCP, into a registered buffer.

Its values are contiguous on both sides, so unlike us it scatters nothing into pages.
"""

import multiprocessing
import subprocess
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from importlib import import_module
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import numpy as np

from kvtransfer.errors import TransferError

_PORT = 50051
"""The benchmark has a network of its own."""


def _client(segment: int) -> Any:
    client = import_module("mooncake.store").MooncakeDistributedStore()
    if client.setup(
        "127.0.0.1", "P2PHANDSHAKE", segment, 64 << 20, "tcp", "", f"127.0.0.1:{_PORT}"
    ):
        raise TransferError("Mooncake Store could not start")
    return client


def _values(size: int, count: int) -> Any:
    return np.arange(size // 8).reshape(count, -1)


def _lend(size: int, count: int, pipe: Connection) -> None:
    client = _client(2 * size)
    values = enumerate(_values(size, count))
    pipe.send_bytes(bytes([any(client.put(str(key), value.tobytes()) for key, value in values)]))
    pipe.recv_bytes()


@contextmanager
def mooncake_get(size: int, count: int) -> Iterator[Callable[[], float]]:
    expected = _values(size, count)
    buffer, keys = np.zeros_like(expected), [str(key) for key in range(count)]

    def get() -> float:
        buffer[:], began = 0, time.perf_counter()
        client.batch_get_into(keys, [row.ctypes.data for row in buffer], [size // count] * count)
        seconds = time.perf_counter() - began
        if not np.array_equal(buffer, expected):
            raise TransferError("Mooncake Store gave other bytes than were put")
        return seconds

    program = Path(import_module("mooncake").__path__[0], "mooncake_master")
    with ExitStack() as stack:
        master = subprocess.Popen([program, f"--rpc_port={_PORT}"], stderr=subprocess.DEVNULL)
        stack.enter_context(master)
        stack.callback(master.kill)
        client, (ours, theirs) = _client(0), multiprocessing.Pipe()
        stack.callback(client.close)
        lender = multiprocessing.get_context("spawn").Process(
            target=_lend, args=(size, count, theirs)
        )
        lender.start()
        stack.callback(lender.kill)
        if not ours.poll(120) or ours.recv_bytes() != b"\0":
            raise TransferError("Mooncake Store did not take the values")
        client.register_buffer(buffer.ctypes.data, size)
        yield get
