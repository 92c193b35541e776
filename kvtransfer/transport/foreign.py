"""Read another process's private memory with process_vm_readv.

The call pins pages anew for every fragment, which makes small fragments slow. So it reads whole
spans of the source's blocks into a buffer that stays in cache, and our kernel picks from there.
"""

import ctypes
import errno
import os
import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np

from kvtransfer.errors import PeerUnavailableError, TransportUnavailableError
from kvtransfer.layout import Ints
from kvtransfer.plan import End, Move
from kvtransfer.transport.credit import POLL_SECONDS
from kvtransfer.transport.sink import Sink

_IOV_MAX = 1024
_CHUNK_BYTES = 1 << 20


@cache
def _process_vm_readv() -> Any:
    function = ctypes.CDLL(None, use_errno=True).process_vm_readv
    function.argtypes, function.restype = [ctypes.c_long] * 6, ctypes.c_long
    return function


def read_spans(pid: int, starts: Ints, sizes: Ints, address: int) -> None:
    """Copy spans of that process's memory, one after another, to an address in ours."""
    for first in range(0, len(starts), _IOV_MAX):
        part = slice(first, first + _IOV_MAX)
        theirs, total = np.stack([starts[part], sizes[part]], 1), int(sizes[part].sum())
        ours = np.array([address, total])
        got = _process_vm_readv()(pid, ours.ctypes.data, 1, theirs.ctypes.data, len(theirs), 0)
        if got != total:
            code = ctypes.get_errno() if got < 0 else errno.EFAULT
            raise OSError(code, os.strerror(code))
        address += total


class ForeignMemory:
    def __init__(self, pid: int, probe: int, threads: int) -> None:
        self._pid, self._threads = pid, threads
        try:
            byte = np.empty(1, np.uint8)
            read_spans(pid, np.array([probe]), np.array([1]), byte.ctypes.data)
        except OSError as error:
            raise TransportUnavailableError(
                f"its pool is private memory, and process_vm_readv is refused ({error.strerror}); "
                "make the pool with PagedCache.allocate, set kernel.yama.ptrace_scope to 0, "
                "or grant CAP_SYS_PTRACE"
            ) from error
        # Every read runs on these threads, so their buffers are all the staging there is.
        self._readers = ThreadPoolExecutor(threads, "kvtransfer-read")
        self._own = threading.local()

    def read(
        self, moves: Sequence[Move], addresses: Ints, tables: Sequence[Ints], sink: Sink
    ) -> None:
        def land(chunks: list[Move]) -> None:
            for chunk in chunks:
                source = chunk.src.locate(chunk.runs, addresses, tables)
                sink.copy([(chunk, self._stage(chunk, source))])

        for move in moves:
            # A span also holds the bytes between those that we want, so take fewer at a time.
            like, size = move.src.like, move.src.group.block_size
            spread = (like.end(size) - like.offset) // size
            limit = _CHUNK_BYTES * move.src.row.nbytes // max(spread, move.src.row.nbytes)
            chunks, ways = list(move.chunks(limit)), self._threads
            readers = [self._readers.submit(land, chunks[way::ways]) for way in range(ways)]
            while wait(readers, POLL_SECONDS).not_done:
                sink.check()
            for reader in readers:
                reader.result()

    def _stage(self, chunk: Move, source: End) -> End:
        """Read each run's span in each plane, and return where the source now lies here."""
        heads, channels, itemsize = chunk.src.row
        sizes = (chunk.runs.counts - 1) * source.token_stride + itemsize
        sizes += (heads - 1) * source.head_stride + (channels - 1) * source.channel_stride
        ends, planes = np.cumsum(sizes), len(source.planes)
        if len(getattr(self._own, "buffer", ())) < planes * ends[-1]:
            self._own.buffer = np.empty(planes * ends[-1], np.uint8)
        address = self._own.buffer.ctypes.data
        starts = np.add.outer(source.planes, source.runs).ravel()
        try:
            read_spans(self._pid, starts, np.tile(sizes, planes), address)
        except OSError as error:
            raise PeerUnavailableError(f"process {self._pid} cannot be read: {error}") from error
        return replace(source, planes=address + np.arange(planes) * ends[-1], runs=ends - sizes)

    def close(self) -> None:
        self._readers.shutdown()
