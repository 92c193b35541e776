"""The source's staging slots for packed one-sided reads.

We cannot see a one-sided read end. So a slot is leased too: it is reused only once its reader says
that it has landed, or once its lease has ended, after which that reader can confirm nothing.
"""

from kvtransfer.errors import InvalidRequestError, OverloadedError, TransferError
from kvtransfer.transport.chunks.server import Authorize, Chunk, ChunkSender

SLOTS, SLOT_BYTES = 12, 4 << 20


class StagingSender(ChunkSender):
    """Packs a chunk into a free slot, and answers with the slot's number."""

    def __init__(self, address: int, authorize: Authorize) -> None:
        self._address, self._authorize = address, authorize
        self._held: dict[int, Chunk] = {}

    def deliver(self, chunk: Chunk) -> bytes:
        if chunk.nbytes > SLOT_BYTES:
            raise InvalidRequestError(
                f"a row of {chunk.nbytes:,} bytes is too large to pack for ucx"
            )
        if len(self._held) == SLOTS:
            self._held = {slot: old for slot, old in self._held.items() if self._holds(old)}
        slot = next((slot for slot in range(SLOTS) if slot not in self._held), None)
        if slot is None:
            raise OverloadedError("every staging slot is in use")
        chunk.pack(self._address + slot * SLOT_BYTES)
        self._held[slot] = chunk
        return slot.to_bytes(4, "little")

    def acknowledge(self, connection: bytes, landed: int) -> None:
        for slot, chunk in list(self._held.items()):
            if chunk.connection == connection and chunk.request.id <= landed:
                del self._held[slot]

    def _holds(self, chunk: Chunk) -> bool:
        try:
            self._authorize(chunk.request.lease, chunk.request.pull)
        except TransferError:
            return False
        return True
