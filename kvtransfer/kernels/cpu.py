"""Gather-to-scatter in host memory, on threads that never hold the GIL.

Three things make scattered fragments as fast as one memcpy. Addresses are listed a batch ahead,
so that the source can be prefetched across jumps that the hardware cannot foresee. Large copies
use streaming stores, which skip the read that an ordinary store makes of its destination. And
threads take small work items from one counter, so that none waits for a slower one.
"""

import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from numba import njit

from kvtransfer.kernels import Kernel
from kvtransfer.kernels.intrinsics import LINE, fence, fetch_add, memcpy, prefetch, stream_line
from kvtransfer.layout import Ints
from kvtransfer.plan import Copy, End, Row
from kvtransfer.plan.copy import Axis

_BATCH = 512
_PREFETCH_BYTES = 2048
_ITEM_BYTES = 256 << 10
_PARALLEL_BYTES = 5 << 20
"""The bytes that are worth waking one more thread for. A transport's chunks are smaller."""
_SPINS = 20_000


@njit(nogil=True, cache=True)
def _stream(batch: Ints, count: int) -> None:
    ahead, at, lead = 0, 0, 0
    for fragment in range(count):
        src, dst, size = batch[fragment, 0], batch[fragment, 1], batch[fragment, 2]
        if (dst | size) % LINE:
            memcpy(dst, src, size)
            lead -= size
            continue
        for offset in range(0, size, LINE):
            while lead < _PREFETCH_BYTES and ahead < count:
                prefetch(batch[ahead, 0] + at)
                at, lead = at + LINE, lead + LINE
                if at >= batch[ahead, 2]:
                    ahead, at = ahead + 1, 0
            stream_line(dst + offset, src + offset)
            lead -= LINE


@njit(nogil=True, cache=True)
def _flush(batch: Ints, count: int, streaming: bool) -> None:
    if streaming:
        _stream(batch, count)
        return
    for fragment in range(count):
        if fragment + 4 < count:
            for offset in range(0, min(batch[fragment + 4, 2], 512), LINE):
                prefetch(batch[fragment + 4, 0] + offset)
        memcpy(batch[fragment, 1], batch[fragment, 0], batch[fragment, 2])


@njit(nogil=True, cache=True)
def _transpose(src: int, dst: int, axis: Axis, width: int) -> None:
    """Copy single values along an axis. A constant size compiles to one load and one store."""
    for index in range(axis.size):
        to, source = dst + index * axis.dst_stride, src + index * axis.src_stride
        if width == 2:
            memcpy(to, source, 2)
        elif width == 4:
            memcpy(to, source, 4)
        else:
            memcpy(to, source, 1)


@njit(nogil=True, cache=True)
def _work(
    progress: Ints,
    planes: tuple[Ints, Ints],
    runs: tuple[Ints, Ints, Ints],
    axes: tuple[Axis, Axis, Axis],
    width: int,
    fused: bool,
    streaming: bool,
    runs_per_item: int,
) -> bool:
    """Take items until none is left. `progress` counts those taken and those finished."""
    (token, outer, inner), (src_runs, dst_runs, counts) = axes, runs
    per_plane = -(-len(counts) // runs_per_item)
    items, batch = len(planes[0]) * per_plane, np.empty((_BATCH, 3), np.int64)
    while True:
        item = fetch_add(progress.ctypes.data, 1)
        if item >= items:
            break
        plane, first, listed = item // per_plane, item % per_plane * runs_per_item, 0
        for run in range(first, min(first + runs_per_item, len(counts))):
            steps, size = (1, width * counts[run]) if fused else (counts[run], width)
            for t in range(steps):
                for o in range(outer.size):
                    src = planes[0][plane] + src_runs[run] + t * token.src_stride
                    dst = planes[1][plane] + dst_runs[run] + t * token.dst_stride
                    src, dst = src + o * outer.src_stride, dst + o * outer.dst_stride
                    if size in (1, 2, 4):
                        _transpose(src, dst, inner, size)
                        continue
                    for i in range(inner.size):
                        batch[listed, 0] = src + i * inner.src_stride
                        batch[listed, 1] = dst + i * inner.dst_stride
                        batch[listed, 2] = size
                        listed += 1
                        if listed == _BATCH:
                            _flush(batch, listed, streaming)
                            listed = 0
        _flush(batch, listed, streaming)
        fence()  # Streaming stores are not ordered with the count that follows.
        fetch_add(progress.ctypes.data + 8, 1)
    # The other threads are within one item of the end: less than it takes to sleep and wake.
    for _ in range(_SPINS):  # noqa: SIM110 (numba has no generators)
        if fetch_add(progress.ctypes.data + 8, 0) == items:
            return True
    return False


class CpuKernel(Kernel):
    """Copies in host memory with numba, on up to `threads` threads."""

    def __init__(self, threads: int) -> None:
        self.device = torch.device("cpu")
        self.threads = threads
        self._helpers = ThreadPoolExecutor(max(threads - 1, 1), "kvtransfer-copy")
        scratch, one = np.zeros(2, np.uint8), np.ones(1, np.int64)
        src, dst = (End.packed(scratch.ctypes.data + i, 1, one, Row(1, 1, 1)) for i in (0, 1))
        self.run([Copy(src, dst, one, Row(1, 1, 1))])

    def run(self, copies: Sequence[Copy]) -> None:
        for copy in copies:
            self._run(copy)

    def _run(self, copy: Copy) -> None:
        src, dst, loops, size = copy.src, copy.dst, copy.loops(), copy.nbytes
        run_bytes = size // (len(src.planes) * len(copy.counts))
        arguments: tuple[Any, ...] = (
            np.zeros(2, np.int64),
            (src.planes, dst.planes),
            (src.runs, dst.runs, copy.counts),
            (Axis(0, src.token_stride, dst.token_stride), loops.outer, loops.inner),
            loops.width,
            loops.fused,
            not dst.staging,
            max(_ITEM_BYTES // run_bytes, 1),
        )
        # A helper that cannot start now stays queued, so every item is done before we return.
        with suppress(RuntimeError):
            for _ in range(min(self.threads - 1, size // _PARALLEL_BYTES)):
                self._helpers.submit(_work, *arguments)
        while not _work(*arguments):
            time.sleep(0.0001)

    def close(self) -> None:
        self._helpers.shutdown()
