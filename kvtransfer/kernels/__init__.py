"""Runs a plan's copies on the device that holds a pool."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext

import numpy as np
import torch
from torch import Tensor

from kvtransfer import host
from kvtransfer.errors import ConfigError
from kvtransfer.native import jobs, status
from kvtransfer.native.pipes import address_of
from kvtransfer.native.tiles import flatten
from kvtransfer.plan import Copy, End, Row

_DEFAULT_THREADS = 8
"""More threads than this seldom add bandwidth."""


class Kernel:
    """Runs copies in host memory, and trusts every address. Safe to share among threads."""

    tile_bytes = 256 << 10
    """The most that one thread copies at a time. With small tiles, none waits for another."""

    def __init__(self, threads: int) -> None:
        self.device, self.threads = torch.device("cpu"), threads
        self._own_stream = 0
        self._own_lock: AbstractContextManager[object] = nullcontext()

    def attach_thread(self) -> None:
        """Bind a new thread to the device. CUDA would otherwise make it a context on GPU 0."""

    def new_stream(self, staged: bool = False) -> int:
        """Return what one native thread needs to use the device. It lasts until `close`."""
        return 0

    def staging(self, size: int) -> Tensor:
        """Allocate host memory that the device can address. Freed buffers are reused."""
        # torch would align it, and glibc does not reuse an aligned buffer.
        return torch.from_numpy(np.empty(size, np.uint8))

    def run(self, copies: Sequence[Copy], pid: int = 0) -> None:
        """Copy on this thread, out of that process if any. Return once nothing can land."""
        self._run(copies, pid, summing=False)

    def checksum(self, data: Tensor) -> int:
        """Return the checksum of some bytes on the device, as native/host.py defines it."""
        row, counts = Row(1, len(data), 1), np.ones(1, np.int64)
        src, places = (End.packed(address, 1, counts, row) for address in (data.data_ptr(), 0))
        return self._run([Copy(src, places, counts, row)], 0, summing=True)

    def _run(self, copies: Sequence[Copy], pid: int, summing: bool) -> int:
        flat, tiles = flatten(copies, self.tile_bytes, summing)
        memory = bytearray(flat or b"\0")
        with self._own_lock:
            result = jobs.run(address_of(memory), tiles, pid, self._own_stream)
        return status.check(result, f"process {pid}")

    def fence(self) -> torch.cuda.Event | None:
        """Mark the work queued on the caller's current stream. None if there is none left."""
        return None

    def stream(self) -> AbstractContextManager[object]:
        """Return a context in which torch's work is ordered with `run`, apart from the engine's."""
        return nullcontext()

    def close(self) -> None:
        """Free the streams, once no thread uses them."""


def thread_count(given: int | None) -> int:
    if given is not None and given < 1:
        raise ConfigError(f"threads is {given}; it must be 1 or more")
    return given or min(host.cores(), _DEFAULT_THREADS)


def kernel_for(device: torch.device, threads: int | None = None) -> Kernel:
    """Return the device's kernel, compiled now so that no request has to wait for that."""
    threads = thread_count(threads)
    if device.type == "cuda":
        from kvtransfer.kernels.cuda import CudaKernel

        return CudaKernel(device, threads)
    return Kernel(threads)
