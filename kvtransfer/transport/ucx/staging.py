"""The source's staging slots for packed one-sided reads.

We cannot see a one-sided read end. So a slot is leased too: it is reused only once its reader says
that it has landed, or once its lease has ended, after which that reader can confirm nothing.
"""

from dataclasses import dataclass

from kvtransfer.errors import InvalidRequestError, OverloadedError, TransferError
from kvtransfer.kernels import Kernel
from kvtransfer.transport.chunks.server import Authorize, Chunk, ChunkSender

SLOTS, SLOT_BYTES = 12, 4 << 20


@dataclass(frozen=True)
class _SlotOwner:
    """The request for which a slot holds a chunk."""

    connection: bytes
    request: int
    lease: bytes
    pull: bytes


class StagingSender(ChunkSender):
    """Packs a chunk into a free slot, and answers with the slot's number."""

    def __init__(self, kernel: Kernel, address: int, authorize: Authorize) -> None:
        self._kernel, self._address, self._authorize = kernel, address, authorize
        self._owners: dict[int, _SlotOwner] = {}

    def deliver(self, chunk: Chunk) -> bytes:
        if chunk.nbytes > SLOT_BYTES:
            raise InvalidRequestError(
                f"a row of {chunk.nbytes:,} bytes is too large to pack for ucx"
            )
        if len(self._owners) == SLOTS:
            self._owners = {slot: at for slot, at in self._owners.items() if self._holds(at)}
        slot = next((slot for slot in range(SLOTS) if slot not in self._owners), None)
        if slot is None:
            raise OverloadedError("every staging slot is in use")
        self._kernel.run([chunk.into(self._address + slot * SLOT_BYTES)])
        request = chunk.request
        self._owners[slot] = _SlotOwner(chunk.connection, request.id, request.lease, request.pull)
        return slot.to_bytes(4, "little")

    def acknowledge(self, connection: bytes, landed: int) -> None:
        for slot, owner in list(self._owners.items()):
            if owner.connection == connection and owner.request <= landed:
                del self._owners[slot]

    def _holds(self, owner: _SlotOwner) -> bool:
        try:
            self._authorize(owner.lease, owner.pull)
        except TransferError:
            return False
        return True
