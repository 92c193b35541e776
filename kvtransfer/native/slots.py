"""A source's staging slots, into which it packs small fragments for a one-sided read.

We cannot see a one-sided read end. So a slot is leased too: it is reused only once its reader gives
it back, or once its lease has ended, after which that reader can confirm nothing.
"""

from kvtransfer.native import leases, status
from kvtransfer.native.machine import (
    Struct,
    brief,
    load,
    mutex_lock,
    mutex_unlock,
    native,
    size_of,
    struct,
)
from kvtransfer.native.pipes import MUTEX_BYTES

COUNT, BYTES = 4, 12 << 20


@struct
class _Slot(Struct):
    grant: int
    """A number that never recurs, and whose remainder by COUNT is the slot's. 0 if it is free."""
    lease: int
    """Its lease's slot in the lease table, or 0 while it is being packed."""
    word: int


@struct
class _Counter(Struct):
    grants: int


_SLOT, _FIRST = size_of(_Slot), MUTEX_BYTES + size_of(_Counter)
TABLE_BYTES = _FIRST + COUNT * _SLOT
"""The table of slots has a mutex, the count of grants, and each slot's tenant."""


@native
def _is_held(address: int) -> bool:
    slot = _Slot(address)
    return slot.grant != 0 and (not slot.lease or load(slot.lease + leases.WORD) == slot.word)


@brief
def take(table: int) -> int:
    """Take a slot to pack, and return its grant or BUSY."""
    counter, grant = _Counter(table + MUTEX_BYTES), status.BUSY
    mutex_lock(table)
    for index in range(COUNT):
        if not _is_held(table + _FIRST + index * _SLOT):
            counter.grants += 1
            slot, grant = _Slot(table + _FIRST + index * _SLOT), counter.grants * COUNT + index
            slot.grant, slot.lease = grant, 0
            break
    mutex_unlock(table)
    return grant


@brief
def hand_over(table: int, grant: int, lease_table: int, reader: int) -> None:
    """Keep a packed slot for as long as its reader's lease holds."""
    lease, word = leases.find(lease_table, reader)
    slot = _Slot(table + _FIRST + grant % COUNT * _SLOT)
    mutex_lock(table)
    slot.grant, slot.lease, slot.word = grant if word > 0 else 0, lease, word
    mutex_unlock(table)


@brief
def give_back(table: int, grant: int) -> None:
    """Free a slot that was handed over, unless it has been granted again since."""
    slot = _Slot(table + _FIRST + grant % COUNT * _SLOT)
    mutex_lock(table)
    if slot.grant == grant and slot.lease:
        slot.grant = 0
    mutex_unlock(table)
