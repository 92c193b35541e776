"""Gather-to-scatter in device memory: one Triton launch for all layers of a copy.

Every size and stride is a run-time argument, so five variants, one for each alignment, serve all
layouts and can be compiled at start-up. native/device.py writes their tables and launches them.
"""

import threading
from contextlib import AbstractContextManager, suppress
from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from kvtransfer.kernels import Kernel
from kvtransfer.kernels.driver import DriverError, driver_of
from kvtransfer.native import device, host, wire
from kvtransfer.native.machine import size_of
from kvtransfer.native.pipes import address_of

_VECTORS = {
    1: (tl.int8, 1),
    2: (tl.int16, 1),
    4: (tl.int32, 1),
    8: (tl.int32, 2),
    16: (tl.int32, 4),
}
_HEADER = tl.constexpr(device.HEADER)
_MIXER_0, _MIXER_1 = map(tl.constexpr, host.MIXERS)


@triton.jit
def _divide(value: tl.tensor, divisor: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Quotient and remainder for values below 2**31. Integer division would bound the kernel."""
    size, reciprocal = tl.load(divisor).to(tl.uint32), tl.load(divisor + 1).to(tl.uint32)
    quotient = tl.umulhi(value, reciprocal)
    quotient += (value - quotient * size >= size).to(tl.uint32)
    return quotient, value - quotient * size


@triton.jit
def _copy(
    table: tl.tensor,
    WORD: tl.constexpr,
    WORDS: tl.constexpr,
    BYTES: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """Copy `TILE` vectors, or add up their checksum. They count as [run][token][outer][inner][]."""
    runs, planes = tl.load(table + 14), tl.load(table + 15)
    index = (tl.program_id(0) * TILE + tl.arange(0, TILE)).to(tl.uint32)
    index, column = _divide(index, table)
    index, inner = _divide(index, table + 2)
    index, outer = _divide(index, table + 4)
    run, token = _divide(index, table + 6)

    plane, entry = table + _HEADER + tl.program_id(1), table + _HEADER + 2 * planes + run
    inside = run < runs
    keep = token < tl.load(entry + 2 * runs, mask=inside, other=0)
    src = tl.load(plane) + tl.load(entry, mask=inside) + column * BYTES
    dst = tl.load(plane + planes) + tl.load(entry + runs, mask=inside) + column * BYTES
    src += inner * tl.load(table + 8) + outer * tl.load(table + 9) + token * tl.load(table + 10)
    dst += inner * tl.load(table + 11) + outer * tl.load(table + 12) + token * tl.load(table + 13)

    words = tl.arange(0, WORDS)[None, :]
    source = tl.multiple_of(src.to(tl.pointer_type(WORD)), BYTES)[:, None] + words
    values = tl.load(source, mask=keep[:, None], other=0)
    if tl.load(table + 16) == 0:
        target = tl.multiple_of(dst.to(tl.pointer_type(WORD)), BYTES)[:, None] + words
        tl.store(target, values, mask=keep[:, None])
    else:
        place = dst[:, None] + 4 * words
        mixed = (place >> 2).to(tl.uint32) * tl.full((), _MIXER_0, tl.uint32)
        key = (mixed ^ (mixed >> 15)) * tl.full((), _MIXER_1, tl.uint32) | 1
        bits = values.to(tl.int32).to(tl.uint32, bitcast=True)
        if BYTES < 4:
            bits = (bits & ((1 << 8 * BYTES) - 1)) << (8 * (place & 3)).to(tl.uint32)
        total = tl.sum(bits.to(tl.uint64) * key.to(tl.uint64))
        tl.atomic_add(table + 17, total.to(tl.int64, bitcast=True), sem="relaxed")


class CudaKernel(Kernel):
    """Copies on a GPU with Triton, on streams of its own."""

    tile_bytes = 512 << 20
    """The most in one launch, and so the most that a cancelled pull has to drain."""

    def __init__(self, where: torch.device, threads: int) -> None:
        super().__init__(threads)
        # A high priority lets a copy in between the blocks of the engine's long kernels.
        self._stream = torch.cuda.Stream(where, priority=-1)
        self.device, self._driver = where, driver_of(where.index)
        with self.stream():
            table = torch.zeros(2 * device.HEADER, dtype=torch.int64, device=where)
            # A table of zeros copies nothing.
            self._compiled = [
                _copy[1, 1](table, *vector, size, device.VECTORS)
                for size, vector in _VECTORS.items()
            ]
        self._stream.synchronize()
        launches = [
            (k.function, 32 * k.metadata.num_warps, k.metadata.shared) for k in self._compiled
        ]
        self._launches = np.array(launches, np.int64)
        self._handles: list[int] = []
        self._memory: list[Any] = []
        self._own_stream = self._describe(self._stream.cuda_stream, staged=False)
        self._own_lock = threading.Lock()

    def attach_thread(self) -> None:
        torch.cuda.set_device(self.device)

    def new_stream(self, staged: bool = False) -> int:
        with self._driver as driver:  # torch has only 32 streams, which it hands out in turn.
            self._handles.append(driver.new_stream(priority=-1))
        return self._describe(self._handles[-1], staged)

    def _describe(self, handle: int, staged: bool) -> int:
        """Make a `device.Stream`, and return its address."""
        memory, host_table = bytearray(size_of(device.Stream)), self.staging(8 * device.TABLE)
        staging = self.staging(wire.CHUNK_BYTES if staged else 0)
        with self.stream():  # Memory freed on the engine's stream may still be in use there.
            table = torch.empty(device.TABLE, dtype=torch.int64, device=self.device)
        self._memory += memory, host_table, staging, table
        stream = device.Stream(address_of(memory))
        stream.context, stream.handle = self._driver.context, handle
        stream.kernels, stream.table = self._launches.ctypes.data, table.data_ptr()
        stream.host_table, stream.staging = host_table.data_ptr(), staging.data_ptr()
        return address_of(memory)

    def staging(self, size: int) -> Tensor:
        return torch.empty(size, dtype=torch.uint8, pin_memory=True)

    def fence(self) -> torch.cuda.Event | None:
        # torch's own query builds a Stream and gives up Python's lock, which takes far longer.
        current = torch._C._cuda_getCurrentRawStream(self.device.index)
        if device.is_idle(self._driver.context, current):
            return None
        (event := torch.cuda.Event(blocking=True)).record(torch.cuda.current_stream(self.device))
        return event

    def stream(self) -> AbstractContextManager[object]:
        return torch.cuda.stream(self._stream)

    def close(self) -> None:
        with suppress(RuntimeError, DriverError), self._driver as driver:
            self._stream.synchronize()  # A context that has failed runs nothing more.
            while self._handles:
                driver.destroy_stream(self._handles.pop())
