"""End-to-end checksums, which compare the reader's blocks with the source's.

Each side takes the checksum of the same tiles of its own pool, on its own device, and only the
checksums cross. So the check shares no buffer and no address with the transfer, and serves every
transport. The first release knows only XXH3, which is taken on the host.
"""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

import xxhash
from torch import Tensor

from kvtransfer.errors import CorruptDataError, KVTransferError
from kvtransfer.kernels import Kernel
from kvtransfer.native import jobs, wire
from kvtransfer.native.host import SUM_MASK
from kvtransfer.plan import Move
from kvtransfer.transport.chunks.client import fetch_chunks, fetch_tiles, tiles_of
from kvtransfer.transport.chunks.connection import DataConnection
from kvtransfer.transport.chunks.server import Chunk, ChunkSender
from kvtransfer.transport.progress import Task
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


class Verifier:
    """Compares what a pull lands from one source rank with that rank's blocks."""

    def __init__(self, port: DataConnection, claim: Claim, sink: Sink) -> None:
        self._port, self._claim, self._sink, self._kernel = port, claim, sink, sink.to.kernel
        self._asked: list[tuple[tuple[bytes, int], Task[int]]] = []
        """Flattened tiles, and the source's total for them."""
        self._chunks: list[Move] = []
        sink.digest = partial(digest, self._kernel, port.native)

    def expect(self, moves: Sequence[Move]) -> None:
        """Ask for the source's checksums of some moves, which it takes while they are read."""
        port, claim, sink = self._port, self._claim, self._sink
        if tiled := [move for move in moves if port.native and not move.converts]:
            limit = wire.SUM_BYTES if self._kernel.device.type == "cuda" else _CHUNK_BYTES
            tiles = tiles_of(tiled, limit, claim, sink)
            theirs = sink.to.loop.spawn(fetch_tiles(port, jobs.FETCH_SUM, *tiles, claim, sink))
            self._asked.append((tiles, theirs))
        for move in moves:
            if self._sink.converts_at_source(move) or not (move.converts or self._port.native):
                self._chunks += move.chunks(_CHUNK_BYTES)

    async def verify(self) -> None:
        """Raise unless all that was expected now lies in the pull's blocks."""
        for tiles, theirs in self._asked:
            ours = await self._sink.run(jobs.SUM, *tiles)
            self._compare(ours & SUM_MASK, await theirs & SUM_MASK)
        chunks, sender = [*self._chunks, *self._sink.digests], SENDERS[self._port.native]
        await fetch_chunks(self._port, sender, chunks, self._claim, self._sink, self._on_digest)

    async def settle(self) -> None:
        """Wait until nothing of it uses the connection any more."""
        for _, theirs in self._asked:
            with suppress(KVTransferError):
                await theirs

    async def _on_digest(self, chunk: Move, theirs: memoryview) -> None:
        to, ours = self._sink.to, self._sink.digests.get(chunk)  # Taken before its conversion.
        ours = ours or await to.loop.offload(to.torch_thread, partial(self._digest, chunk))
        self._compare(ours, theirs)

    def _digest(self, chunk: Move) -> bytes:
        place = chunk.dst.locate(chunk.runs, self._sink.to.cache.addresses, self._sink.tables)
        with self._kernel.stream():
            landed = gather(self._kernel, chunk.dst, chunk.runs, place)
            return digest(self._kernel, self._port.native, landed)

    def _compare(self, ours: object, theirs: object) -> None:
        if ours != theirs:
            raise CorruptDataError(f"KV from {self._port.address.host} differs from its source")
