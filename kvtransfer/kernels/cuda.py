"""Gather-to-scatter in device memory: one Triton launch for all layers of a copy.

Every size and stride is a run-time argument, so five variants, one for each alignment, serve all
layouts and can be compiled at start-up.
"""

import math
import threading
from collections.abc import Sequence
from contextlib import AbstractContextManager, suppress

import numpy as np
import torch
import triton
import triton.language as tl

from kvtransfer.kernels import Kernel
from kvtransfer.kernels.driver import driver_of
from kvtransfer.layout import Ints
from kvtransfer.plan import Copy

_TILE = 512
"""Vectors per program."""
_TABLE = 1 << 19
"""Entries in the index table of one launch."""
_VECTORS = {
    16: (tl.int32, 4),
    8: (tl.int32, 2),
    4: (tl.int32, 1),
    2: (tl.int16, 1),
    1: (tl.int8, 1),
}
_HEADER = tl.constexpr(16)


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
    """Copy one tile, by a table from `_tables`. Vectors count as [run][token][outer][inner][]."""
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
    target = tl.multiple_of(dst.to(tl.pointer_type(WORD)), BYTES)[:, None] + words
    tl.store(target, tl.load(source, mask=keep[:, None]), mask=keep[:, None])


def _tables(copy: Copy) -> list[tuple[list[Ints], int, tuple[int, int]]]:
    """The launches of a copy: each one's table in pieces, its vector's bytes, and its grid."""
    src, dst, (outer, inner, width, _) = copy.src, copy.dst, copy.loops()
    strides = [inner.src_stride, outer.src_stride, src.token_stride]
    strides += [inner.dst_stride, outer.dst_stride, dst.token_stride]
    places = np.concatenate([src.planes, dst.planes, src.runs, dst.runs])
    vector = math.gcd(16, width, *strides, int(np.bitwise_or.reduce(places)))
    sizes = [width // vector, inner.size, outer.size, int(copy.counts.max())]
    divisors = [number for size in sizes for number in (size, 0xFFFFFFFF // size)]
    per_run, planes = math.prod(sizes), len(src.planes)
    step = max(min((_TABLE - _HEADER.value - 2 * planes) // 3, (1 << 30) // per_run), 1)
    launches = []
    for first in range(0, len(copy.counts), step):
        runs = [array[first : first + step] for array in (src.runs, dst.runs, copy.counts)]
        header = np.array([*divisors, *strides, len(runs[0]), planes])
        grid = -(-len(runs[0]) * per_run // _TILE), planes
        launches.append(([header, src.planes, dst.planes, *runs], vector, grid))
    return launches


class CudaKernel(Kernel):
    """Copies on a GPU with Triton, on a stream of its own."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        # A high priority lets a copy in between the blocks of the engine's long kernels.
        self._stream = torch.cuda.Stream(device, priority=-1)
        self._host = torch.empty(_TABLE, dtype=torch.int64, pin_memory=True).numpy()
        with self.stream():
            self._table = torch.zeros(_TABLE, dtype=torch.int64, device=device)
            # A table of zeros copies nothing. Later launches skip Triton's slow look-up.
            self._compiled = {
                size: _copy[1, 1](self._table, *_VECTORS[size], size, _TILE) for size in _VECTORS
            }
        self._stream.synchronize()
        self._driver, self._lock = driver_of(device.index), threading.Lock()
        self._raw = self._stream.cuda_stream, self._host.ctypes.data, self._table.data_ptr()

    def attach_thread(self) -> None:
        torch.cuda.set_device(self.device)

    def run(self, copies: Sequence[Copy]) -> None:
        launches = [launch for copy in copies for launch in _tables(copy)]
        (stream, host, table), used = self._raw, 0
        with self._lock, self._driver as driver:
            try:
                for pieces, vector, grid in launches:
                    size = sum(map(len, pieces))
                    if used + size > _TABLE:
                        driver.synchronize(stream)
                        used = 0
                    np.concatenate(pieces, out=self._host[used : used + size])
                    driver.copy(table + 8 * used, host + 8 * used, 8 * size, stream)
                    launch = self._compiled[vector][*grid, 1]
                    launch(table + 8 * used, *_VECTORS[vector], vector, _TILE, stream=stream)
                    used += size + size % 2  # The kernel was compiled for an aligned table.
            finally:
                driver.synchronize(stream)

    def fence(self) -> torch.cuda.Event | None:
        stream = torch.cuda.current_stream(self.device)
        return None if stream.query() else stream.record_event(torch.cuda.Event(blocking=True))

    def stream(self) -> AbstractContextManager[object]:
        return torch.cuda.stream(self._stream)

    def close(self) -> None:
        with suppress(RuntimeError):  # A context that has failed runs nothing more.
            self._stream.synchronize()
