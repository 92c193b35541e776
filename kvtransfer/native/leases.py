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
MAX_LEASES = BUCKETS * WAYS // 2
"""The most that are open at once. With half of the slots taken, a bucket is almost never full."""

# A slot's fields, as offsets. SHARES and TABLES say where the lease's lie in the table, and LENGTH
# counts the entries of its tables. OFFSET is where the slot itself lies.
WORD, KEY, BINDING, PULL, MARK, RENEWALS = 0, 8, 24, 40, 48, 56
SHARES, TABLES, LENGTH, OFFSET = 64, 72, 80, 88
SLOT_BYTES, SHARES_BYTES = 128, 8 * MAX_READERS

# The table's parts: the count of its owner's sweeps, the slots, each lease's shares, and their
# block tables. Only the pages that are used take memory.
SWEEPS, SLOTS_AT = 0, SLOT_BYTES
SHARES_AT = SLOTS_AT + BUCKETS * WAYS * SLOT_BYTES
TABLES_AT = SHARES_AT + MAX_LEASES * SHARES_BYTES
BYTES = TABLES_AT + (256 << 20)

STATE = 7
"""The word's bits for its state: HELD, or HELD less the status that says how it ended."""
HELD = 1
_LEFT, _CONFIRMED = 1, 2
"""A share is the word once its reader has claimed it, and then the word plus one of these."""

CLAIM, RENEW, CHECK, CONFIRM, RELEASE, REREAD = range(6)
"""What a reader can do with a lease. CLAIM and REREAD give its watermark, and then its tables."""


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
    return table + SLOTS_AT + key % BUCKETS * WAYS * SLOT_BYTES


@native
def find(table: int, address: int) -> tuple[int, int]:
    """Return a reader's slot and its word, or the status of a lease that does not hold."""
    reader = Reader(address)
    first = _bucket(table, reader.key_0)
    for slot in range(first, first + WAYS * SLOT_BYTES, SLOT_BYTES):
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
def _follow(table: int, slot: int, word: int, field: int, length: int) -> int:
    """Return the address of the `length` words that a slot's field points to, or a status."""
    offset = load(slot + field)
    fits = SHARES_AT <= offset < BYTES and not offset % 8 and 0 <= length <= (BYTES - offset) // 8
    return unless_ended(slot, word, table + offset if fits else status.INVALID)


@native
def tables_of(table: int, slot: int, word: int) -> tuple[int, int]:
    """Return the address of a lease's tables, or a status, and their length."""
    length = load(slot + LENGTH)
    return _follow(table, slot, word, TABLES, length), length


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
def _end_if_all_left(slot: int, word: int, shares: int, claim: int, bell: int) -> None:
    for rank in range(-claim % MAX_READERS + 1):
        if load(shares + 8 * rank) <= word:
            return
    _end(slot, word, status.USED, bell)


@linked
def operate(table: int, bell: int, operation: int, address: int) -> int:
    """Do a reader's operation, and return the watermark or a status.

    When it ends the lease, the slot's offset is written to the pipe `bell`, which wakes the owner.
    """
    reader = Reader(address)
    slot, word = find(table, address)
    shares = _follow(table, slot, word, SHARES, MAX_READERS) if word > 0 else word
    if shares < 0:
        return shares
    if not 0 <= reader.rank < MAX_READERS:
        return status.INVALID
    share, claim, result = shares + 8 * reader.rank, load(slot + PULL), 0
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
            _end_if_all_left(slot, word, shares, claim, bell)
        return 0
    elif not ours and (reader.pull or operation != RENEW):
        result = status.NOT_CLAIMED
    elif operation == CONFIRM:
        # `find` read the word, after the reader's last byte had landed. That is the confirmation.
        if compare_and_swap(share, word, word + _CONFIRMED):
            _end_if_all_left(slot, word, shares, claim, bell)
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
    tables, length = tables_of(table, slot, word)
    if tables < 0 or length != Reader(address).length:
        return tables if tables < 0 else status.INVALID
    memcpy(out, tables, 8 * length)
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
def open_slot(table: int, address: int, generation: int, shares: int, tables: int) -> int:
    """Open a lease in the slot that has been free the longest. Return the slot, or 0 if none is."""
    lease, oldest = Reader(address), 1 << 62
    slot, first = find(table, address)[0], _bucket(table, lease.key_0)
    for each in range(first, first if slot else first + WAYS * SLOT_BYTES, SLOT_BYTES):
        word = load(each + WORD)
        if word < oldest and not load(each + SHARES):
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
        store(slot + SHARES, shares)
        store(slot + TABLES, tables)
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
