"""The source's staging slots for packed one-sided reads.

We cannot see a one-sided read end. So a slot is leased too: it is reused only once its reader says
that it has landed, or once its lease has ended, after which that reader can confirm nothing.
"""

from dataclasses import dataclass

from kvtransfer.errors import InvalidRequestError, OverloadedError, TransferError
from kvtransfer.kernels import Kernel
from kvtransfer.transport.chunk_server import Authorize, Chunk

SLOTS, SLOT_BYTES = 12, 4 << 20


@dataclass(frozen=True)
class _Tenant:
    connection: bytes
    request: int
    lease: bytes
    pull: bytes


class Stager:
    def __init__(self, kernel: Kernel, address: int, authorize: Authorize) -> None:
        self._kernel, self._address, self._authorize = kernel, address, authorize
        self._tenants: dict[int, _Tenant] = {}

    def deliver(self, chunk: Chunk) -> bytes:
        if chunk.nbytes > SLOT_BYTES:
            raise InvalidRequestError(
                f"a row of {chunk.nbytes:,} bytes is too large to pack for ucx"
            )
        if len(self._tenants) == SLOTS:
            self._tenants = {slot: at for slot, at in self._tenants.items() if self._holds(at)}
        slot = next((slot for slot in range(SLOTS) if slot not in self._tenants), None)
        if slot is None:
            raise OverloadedError("every staging slot is in use")
        self._kernel.run([chunk.into(self._address + slot * SLOT_BYTES)])
        request = chunk.request
        self._tenants[slot] = _Tenant(chunk.connection, request.id, request.lease, request.pull)
        return slot.to_bytes(4, "little")

    def acknowledge(self, connection: bytes, landed: int) -> None:
        for slot, tenant in list(self._tenants.items()):
            if tenant.connection == connection and tenant.request <= landed:
                del self._tenants[slot]

    def _holds(self, tenant: _Tenant) -> bool:
        try:
            self._authorize(tenant.lease, tenant.pull)
        except TransferError:
            return False
        return True
