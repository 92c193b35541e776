"""End-to-end checksums, which compare the reader's blocks with the source's.

Each side takes the checksum of the same tiles of its own pool, on its own device, and only the
checksums cross. So the check shares no buffer and no address with the transfer, and serves every
transport. The first release knows only XXH3, which is taken on the host.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import xxhash
from torch import Tensor

from kvtransfer.kernels import Kernel
from kvtransfer.native import jobs, status, wire
from kvtransfer.plan import Move
from kvtransfer.transport.chunks.client import fetch_chunks, run_tiles
from kvtransfer.transport.chunks.connection import DataConnection
from kvtransfer.transport.chunks.server import Chunk, ChunkSender
from kvtransfer.transport.sink import Sink, gather
from kvtransfer.transport.table import Claim

SENDERS = {False: "checksums", True: "sums"}
"""The senders of a chunk's digest, by whether it is the native checksum."""
_CHUNK_BYTES = 4 << 20


def digest(kernel: Kernel, native: bool, packed: Tensor) -> bytes:
    if native:
        return kernel.checksum(packed).to_bytes(8, "little")
    return xxhash.xxh3_64_digest(packed.cpu().numpy().data)


@dataclass(frozen=True)
class ChecksumSender(ChunkSender):
    """Answers a request for a chunk with the chunk's digest."""

    kernel: Kernel
    native: bool

    def deliver(self, chunk: Chunk) -> bytes:
        with self.kernel.stream():
            return digest(self.kernel, self.native, chunk.gathered())


async def verify(port: DataConnection, moves: Sequence[Move], claim: Claim, sink: Sink) -> None:
    """Compare the moves that landed from one source rank with that rank's blocks."""
    kernel = sink.to.kernel

    def landed(chunk: Move) -> bytes:
        place = chunk.dst.locate(chunk.runs, sink.to.cache.addresses, sink.tables)
        with kernel.stream():
            return digest(kernel, port.native, gather(kernel, chunk.dst, chunk.runs, place))

    async def compare(chunk: Move, theirs: memoryview) -> None:
        ours = sink.digests.get(chunk)  # Those were taken before their conversion.
        if theirs != (
            ours or await sink.to.loop.offload(sink.to.torch_thread, partial(landed, chunk))
        ):
            raise status.error_of(status.DIFFERS, f"the data port {port.address}")

    plain = [move for move in moves if not move.converts]
    if port.native and plain:
        limit = wire.SUM_BYTES if kernel.device.type == "cuda" else _CHUNK_BYTES
        await run_tiles(port, jobs.VERIFY, plain, limit, claim, sink)
    if not port.native:
        chunked = plain
    else:
        chunked = [move for move in moves if sink.converts_at_source(move)]
    chunks = [chunk for move in chunked for chunk in move.chunks(_CHUNK_BYTES)]
    await fetch_chunks(port, SENDERS[port.native], [*chunks, *sink.digests], claim, sink, compare)
