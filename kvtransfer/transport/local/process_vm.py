"""Read another process's private memory with process_vm_readv.

The call pins pages anew for every fragment, which makes small fragments slow. So it reads whole
spans of the source's blocks into a buffer that stays in cache, and our kernel picks from there.
"""

import ctypes
import errno
import os
import threading
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import replace
from functools import cache
from typing import Any, TypeVar

import numpy as np

from kvtransfer.errors import PeerUnavailableError, TransportUnavailableError
from kvtransfer.layout import Ints
from kvtransfer.plan import Copy, End, Joiner, Move, Row
from kvtransfer.transport.chunks.credit import POLL_SECONDS
from kvtransfer.transport.chunks.wire import Claim
from kvtransfer.transport.sink import Sink

_IOV_MAX = 1024
_CHUNK_BYTES = 1 << 20
_Part = TypeVar("_Part", Copy, Move)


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


def _spans(source: End, counts: Ints, row: Row) -> Ints:
    """The bytes from each run's first to its last, in one plane."""
    within = (row.heads - 1) * source.head_stride + (row.channels - 1) * source.channel_stride
    return (counts - 1) * source.token_stride + within + row.itemsize


def _limit(source: End, counts: Ints, row: Row) -> int:
    """How many wanted bytes fill a buffer, since a span also holds the bytes between them."""
    return _CHUNK_BYTES * int(counts.sum()) * row.nbytes // int(_spans(source, counts, row).sum())


class PrivateMemory:
    """Reads a source's pool that cannot be mapped, on several threads."""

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

    def read(self, joiner: Joiner, moves: Sequence[Move], claim: Claim, sink: Sink) -> None:
        """Land moves as `Sink.read` does, but through this process's buffers."""

        def copy(part: Copy) -> None:
            sink.copy([replace(part, src=self._stage(part.src, part.counts, part.row))])

        def convert(chunk: Move) -> None:
            source = chunk.src.locate(chunk.runs, joiner.src, claim.tables)
            sink.land(chunk, self._stage(source, chunk.runs.counts, chunk.src.row))

        for _, copies in joiner.join(moves, claim.tables, sink.tables):
            for each in copies:
                self._share(copy, each.parts(_limit(each.src, each.counts, each.row)), sink)
        for move in (move for move in moves if move.converts):
            source = move.src.locate(move.runs, joiner.src, claim.tables)
            self._share(convert, move.chunks(_limit(source, move.runs.counts, move.src.row)), sink)

    def _share(self, land: Callable[[_Part], None], parts: Iterable[_Part], sink: Sink) -> None:
        """Land the parts on all of the threads."""

        def land_all(some: list[_Part]) -> None:
            for part in some:
                land(part)

        listed, ways = list(parts), self._threads
        readers = [self._readers.submit(land_all, listed[way::ways]) for way in range(ways)]
        while wait(readers, POLL_SECONDS).not_done:
            sink.check()
        for reader in readers:
            reader.result()

    def _stage(self, source: End, counts: Ints, row: Row) -> End:
        """Read each run's span in each plane, and return where the source now lies here."""
        sizes = _spans(source, counts, row)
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
