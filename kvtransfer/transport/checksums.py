"""End to end: what lies in the reader's blocks is compared with what lies in the source's.

Each side packs the same chunks from its own pool and hashes them, and only the hashes cross. So the
check shares no buffer and no address with the transfer, and serves every transport.
"""

from collections.abc import Mapping, Sequence

from kvtransfer.cache import PagedCache
from kvtransfer.errors import CorruptDataError
from kvtransfer.kernels import Kernel
from kvtransfer.plan import End, Move, Runs, Selection
from kvtransfer.transport.chunk_client import ChunkLink
from kvtransfer.transport.chunk_server import Chunk
from kvtransfer.transport.chunk_wire import Claim
from kvtransfer.transport.sink import Sink, digest, pack, staging

COURIER = "checksums"
_CHUNK_BYTES = 4 << 20


class Hasher:
    """The source's courier, and the reader's means to do the same. One thread may use it."""

    def __init__(self, cache: PagedCache, kernel: Kernel) -> None:
        self._kernel, self._buffer = kernel, staging(0, cache.device)

    def hash(self, selection: Selection, runs: Runs, source: End) -> bytes:
        size = len(selection) * runs.rows * selection.row.nbytes
        if len(self._buffer) < size:
            self._buffer = staging(max(size, _CHUNK_BYTES), self._kernel.device)
        self._kernel.run([pack(selection, runs, source, self._buffer.data_ptr())])
        return digest(self._buffer[:size])

    def deliver(self, chunk: Chunk) -> bytes:
        return self.hash(chunk.selection, chunk.runs, chunk.source)

    def acknowledge(self, connection: bytes, landed: int) -> None:
        """It holds nothing for a reader."""


def verify(
    link: ChunkLink,
    moves: Sequence[Move],
    converted: Mapping[Move, bytes],
    claim: Claim,
    sink: Sink,
) -> None:
    """`converted` has the hashes of the bytes that went into conversions, as those are gone now."""
    hasher = Hasher(sink.cache, sink.kernel)

    def compare(chunk: Move, theirs: memoryview) -> None:
        if (ours := converted.get(chunk)) is None:
            landed = chunk.dst.locate(chunk.runs, sink.cache.addresses, sink.tables)
            ours = hasher.hash(chunk.dst, chunk.runs, landed)
        if ours != theirs:
            raise CorruptDataError(
                f"KV from {link.address.host} differs from its source, in or after "
                f"{chunk.dst.layout.planes[chunk.dst.planes[0]]} and token {chunk.runs.starts[0]}"
            )

    plain = [chunk for move in moves if not move.converts for chunk in move.chunks(_CHUNK_BYTES)]
    link.fetch([*plain, *converted], claim, sink.check, compare)
