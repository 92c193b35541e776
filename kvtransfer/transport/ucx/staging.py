"""Packs chunks into a source's staging slots, for the readers that ask its Python."""

from kvtransfer.errors import InvalidRequestError, OverloadedError
from kvtransfer.native import pipes, slots
from kvtransfer.transport.chunks.server import Chunk, ChunkSender
from kvtransfer.transport.table import pack_reader

CHUNK_BYTES = 4 << 20
"""The largest chunk. A reply counts a slot's place in these, as the first release's slots were."""


class StagingSender(ChunkSender):
    """Packs a chunk into a free slot, and answers with the slot's place."""

    def __init__(self, staging: int, slot_table: int, lease_table: int) -> None:
        self._staging, self._slots, self._leases = staging, slot_table, lease_table
        self._held: dict[int, tuple[bytes, int, int]] = {}
        """By slot: the connection, the request's id and the grant."""

    def deliver(self, chunk: Chunk) -> bytes:
        if chunk.nbytes > CHUNK_BYTES:
            raise InvalidRequestError(
                f"a row of {chunk.nbytes:,} bytes is too large to pack for ucx"
            )
        if (grant := slots.take(self._slots)) < 0:
            raise OverloadedError("every staging slot is in use")
        offset = grant % slots.COUNT * slots.BYTES
        try:
            chunk.pack(self._staging + offset)
        finally:
            reader = bytearray(pack_reader(chunk.request.lease))
            slots.hand_over(self._slots, grant, self._leases, pipes.address_of(reader))
            self._held[offset] = chunk.connection, chunk.request.id, grant
        return (offset // CHUNK_BYTES).to_bytes(4, "little")

    def acknowledge(self, connection: bytes, landed: int) -> None:
        for its_connection, number, grant in self._held.values():
            if its_connection == connection and number <= landed:
                slots.give_back(self._slots, grant)
