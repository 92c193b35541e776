"""End-to-end checksums, which compare the reader's blocks with the source's.

Each side packs the same chunks from its own pool and hashes them, and only the hashes cross. So the
check shares no buffer and no address with the transfer, and serves every transport.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from kvtransfer.errors import CorruptDataError
from kvtransfer.kernels import Kernel
from kvtransfer.plan import End, Move, Runs, Selection
from kvtransfer.transport.chunks.client import ChunkLink
from kvtransfer.transport.chunks.server import Chunk, ChunkSender
from kvtransfer.transport.chunks.wire import Claim
from kvtransfer.transport.sink import Sink, digest, pack, staging

CHECKSUMS = "checksums"
_CHUNK_BYTES = 4 << 20


def _hash(kernel: Kernel, selection: Selection, runs: Runs, source: End) -> bytes:
    packed = staging(selection.nbytes(runs), kernel.device)
    kernel.run([pack(selection, runs, source, packed.data_ptr())])
    return digest(packed)


@dataclass(frozen=True)
class ChecksumSender(ChunkSender):
    """Answers a request for a chunk with the chunk's hash."""

    kernel: Kernel

    def deliver(self, chunk: Chunk) -> bytes:
        return _hash(self.kernel, chunk.selection, chunk.runs, chunk.source)


def verify(link: ChunkLink, rank: int, moves: Sequence[Move], claim: Claim, sink: Sink) -> None:
    """Compare the moves that landed from one source rank with that rank's blocks."""
    hashes = (sink.converted or {}).items()  # They were taken before the conversion.
    converted = {move: before for move, before in hashes if move.source == rank}

    def compare(chunk: Move, theirs: memoryview) -> None:
        sink.check()
        if (ours := converted.get(chunk)) is None:
            landed = chunk.dst.locate(chunk.runs, sink.cache.addresses, sink.tables)
            ours = _hash(sink.kernel, chunk.dst, chunk.runs, landed)
        if ours != theirs:
            raise CorruptDataError(
                f"KV from {link.address.host} differs from its source, in or after "
                f"{chunk.dst.layout.planes[chunk.dst.planes[0]]} and token {chunk.runs.starts[0]}"
            )

    plain = [chunk for move in moves if not move.converts for chunk in move.chunks(_CHUNK_BYTES)]
    link.fetch([*plain, *converted], claim, sink.check, compare)
