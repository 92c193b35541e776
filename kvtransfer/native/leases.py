"""The lease table in shared memory, which readers use without the source's Python.

Each lease has a slot, whose *word* holds a generation that never recurs and the lease's state. The
owner ends the word before it changes an offered byte. So a reader that finds the word unchanged
after its last byte has landed knows that the lease held throughout.

Nothing here takes a lock, since a reader may die at any point. A reader may also sleep at any
point, and wake when the slot is another lease's. So it writes only by compare-and-swap, and only
over values that name its own generation or an older one.
"""

from kvtransfer.native import status
from kvtransfer.native.machine import (
    Struct,
    brief,
    compare_and_swap,
    fetch_add,
    linked,
    load,
    memcpy,
    native,
    store,
    struct,
    write,
)

BUCKETS, WAYS = 512, 64
"""A lease's id chooses a bucket, in which it may take any slot."""
MAX_READERS = 1024
BYTES = 256 << 20
"""The table's size. Only the pages that are used take memory."""

# A slot's fields, as offsets. A lease's *extent* has a share for each reader, and then its tables.
WORD, KEY, BINDING, PULL, MARK, RENEWALS, EXTENT, LENGTH, OFFSET = 0, 8, 24, 40, 48, 56, 64, 72, 80
SLOT, SHARES = 128, 8 * MAX_READERS
# The table has the count of its owner's sweeps, the slots, and then the extents.
SWEEPS, SLOTS = 0, SLOT
EXTENTS = SLOTS + BUCKETS * WAYS * SLOT

STATE = 7
"""The word's bits for its state: HELD, or HELD less the status that says how it ended."""
HELD = 1
_LEFT, _CONFIRMED = 1, 2
"""A share is the word once its reader has claimed it, and then the word plus one of these."""

CLAIM, RENEW, CHECK, CONFIRM, RELEASE = range(5)
"""What a reader can do with a lease."""


@struct
class Reader(Struct):
    """One reader of one lease."""

    key_0: int
    key_1: int
    """A hash of the lease's id."""
    pull: int
    """A positive hash of the pull's id, or 0 for whoever holds the ticket."""
    rank: int
    readers: int
    binding_0: int
    binding_1: int
    """A hash of the model and the prompt that the reader believes it pulls."""
    length: int
    """The entries that it expects in the lease's tables."""


@native
def _bucket(table: int, key: int) -> int:
    return table + SLOTS + key % BUCKETS * WAYS * SLOT


@native
def find(table: int, address: int) -> tuple[int, int]:
    """Return a reader's slot and its word, or the status of a lease that does not hold."""
    reader = Reader(address)
    first = _bucket(table, reader.key_0)
    for slot in range(first, first + WAYS * SLOT, SLOT):
        word = load(slot + WORD)
        if word and load(slot + KEY) == reader.key_0 and load(slot + KEY + 8) == reader.key_1:
            return slot, word if word & STATE == HELD else HELD - (word & STATE)
    return 0, status.UNKNOWN


@native
def unless_ended(slot: int, word: int, result: int) -> int:
    """Return `result` if the lease still holds, and otherwise the status of its end."""
    now = load(slot + WORD)
    if now == word:
        return result
    return word - now if 0 < now - word < STATE else status.UNKNOWN


@native
def extent_of(table: int, slot: int, word: int) -> tuple[int, int]:
    """Return a lease's extent, or a status, and the length of its tables."""
    offset, length = load(slot + EXTENT), load(slot + LENGTH)
    fits = EXTENTS <= offset < BYTES and 0 <= length <= (BYTES - offset - SHARES) // 8
    return unless_ended(slot, word, table + offset if fits else status.INVALID), length


@native
def _is_pull(claim: int, pull: int) -> bool:
    """Whether a slot's claim is that pull's. A claim is negative, and counts its readers too."""
    return claim < 0 and -claim // MAX_READERS == pull


@native
def _raise_to(share: int, value: int) -> bool:
    """Raise a share. Return False if it had come that far already."""
    while True:
        old = load(share)
        if old >= value or compare_and_swap(share, old, value):
            return bool(old < value)


@native
def _claim(slot: int, word: int, share: int, address: int) -> int:
    reader = Reader(address)
    if reader.pull <= 0 or not reader.rank < reader.readers <= MAX_READERS:
        return status.INVALID
    if load(slot + BINDING) != reader.binding_0 or load(slot + BINDING + 8) != reader.binding_1:
        return status.MISMATCH
    claim = -(reader.pull * MAX_READERS + reader.readers - 1)
    compare_and_swap(slot + PULL, word, claim)
    first = load(slot + PULL)
    if first != claim:
        return status.REPLAYED if first else status.GIVEN_BACK
    return 0 if _raise_to(share, word) else status.REPLAYED


@native
def _end(slot: int, word: int, ending: int, bell: int) -> None:
    if compare_and_swap(slot + WORD, word, word - ending) and bell >= 0:
        write(bell, slot + OFFSET, 8)  # If the pipe is full, the owner's next sweep finds it.


@native
def _end_if_all_left(slot: int, word: int, extent: int, claim: int, bell: int) -> None:
    for rank in range(-claim % MAX_READERS + 1):
        if load(extent + 8 * rank) <= word:
            return
    _end(slot, word, status.USED, bell)


@linked
def operate(table: int, bell: int, operation: int, address: int) -> int:
    """Do a reader's operation, and return the watermark or a status.

    When it ends the lease, the slot's offset is written to the pipe `bell`, which wakes the owner.
    """
    reader = Reader(address)
    slot, word = find(table, address)
    extent = extent_of(table, slot, word)[0] if word > 0 else word
    if extent < 0:
        return extent
    if not 0 <= reader.rank < MAX_READERS:
        return status.INVALID
    share, claim, result = extent + 8 * reader.rank, load(slot + PULL), 0
    ours = _is_pull(claim, reader.pull)
    if operation == CLAIM:
        result = _claim(slot, word, share, address)
    elif operation == RELEASE:
        # Before a claim anyone may give the lease back, and after it only its readers.
        if compare_and_swap(slot + PULL, word, 0):
            _end(slot, word, status.GIVEN_BACK, bell)
        claim = load(slot + PULL)
        if _is_pull(claim, reader.pull):
            _raise_to(share, word + _LEFT)
            _end_if_all_left(slot, word, extent, claim, bell)
        return 0
    elif not ours and (reader.pull or operation != RENEW):
        result = status.NOT_CLAIMED
    elif operation == CONFIRM:
        # `find` read the word, after the reader's last byte had landed. That is the confirmation.
        if compare_and_swap(share, word, word + _CONFIRMED):
            _end_if_all_left(slot, word, extent, claim, bell)
            return 0
        result = status.NO_SHARE
    if not result and operation != CHECK:
        fetch_add(slot + RENEWALS, 1)  # Only the owner has the clock, so it sets the new time.
    return unless_ended(slot, word, result or load(slot + MARK))


@native
def copy_tables(table: int, address: int, out: int) -> int:
    """Copy a lease's tables, and return a status."""
    slot, word = find(table, address)
    if word < 0:
        return word
    extent, length = extent_of(table, slot, word)
    if extent < 0 or length != Reader(address).length:
        return extent if extent < 0 else status.INVALID
    memcpy(out, extent + SHARES, 8 * length)
    return unless_ended(slot, word, 0)


@native
def stamp(slot: int) -> int:
    """Return a number that changes when a lease advances, is renewed or ends."""
    return int(load(slot + WORD) ^ load(slot + MARK) ^ load(slot + RENEWALS) << 32)


@brief
def call(table: int, bell: int, operation: int, address: int, tables: int) -> int:
    """Do an operation for Python. If `tables` is not 0, also copy the lease's tables there."""
    result = operate(table, bell, operation, address)
    return (copy_tables(table, address, tables) or result) if tables and result >= 0 else result


# The owner's side.


@brief
def open_slot(table: int, address: int, generation: int, extent: int) -> int:
    """Open a lease in the slot that has been free the longest. Return the slot, or 0 if none is."""
    lease, oldest = Reader(address), 1 << 62
    slot, first = find(table, address)[0], _bucket(table, lease.key_0)
    for each in range(first, first if slot else first + WAYS * SLOT, SLOT):
        word = load(each + WORD)
        if word < oldest and not load(each + EXTENT):
            slot, oldest = each, word
    if slot:
        word = generation * (STATE + 1) + HELD
        store(slot + WORD, 0)
        store(slot + KEY, lease.key_0)
        store(slot + KEY + 8, lease.key_1)
        store(slot + BINDING, lease.binding_0)
        store(slot + BINDING + 8, lease.binding_1)
        store(slot + PULL, word)
        store(slot + MARK, 0)
        store(slot + EXTENT, extent)
        store(slot + LENGTH, lease.length)
        store(slot + OFFSET, slot - table)
        store(slot + WORD, word)
    return slot


@brief
def end(slot: int, ending: int) -> None:
    """End a lease, unless it has ended."""
    word = load(slot + WORD)
    if word & STATE == HELD:
        _end(slot, word, ending, -1)


@brief
def publish(address: int, value: int) -> None:
    """Store a word after every write that came before it."""
    store(address, value)
