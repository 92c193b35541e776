"""The memory tier's bookkeeping: where each entry lies, and who is using it. It touches no KV."""

import threading
from bisect import bisect_left
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from kvtransfer.store.tier import PrefixTree, TierCounters, parent_of


class Arena:
    """Allocates entries of any sizes in one span of memory.

    An entry starts at a multiple of its own size. So to each model the whole span is an ordinary
    pool of blocks, which our transports serve like any other.
    """

    def __init__(self, size: int) -> None:
        self._holes = [(0, size)]  # As (start, stop): sorted, and never touching.

    def allocate(self, size: int) -> int | None:
        """Take the first free block of that size, and return its offset."""
        for index, (start, stop) in enumerate(self._holes):
            offset = -(-start // size) * size
            if offset + size <= stop:
                rests = (start, offset), (offset + size, stop)
                self._holes[index : index + 1] = [rest for rest in rests if rest[0] < rest[1]]
                return offset
        return None

    def free(self, offset: int, size: int) -> None:
        holes, start, stop = self._holes, offset, offset + size
        index = bisect_left(holes, (start, stop))
        if index < len(holes) and holes[index][0] == stop:
            stop = holes.pop(index)[1]
        if index and holes[index - 1][1] == start:
            index -= 1
            start = holes.pop(index)[0]
        holes.insert(index, (start, stop))


@dataclass(eq=False, slots=True)
class Slot:
    """An entry's place. It is reused only once it is neither listed nor used."""

    offset: int
    size: int
    users: int = 1
    listed: bool = False

    @property
    def block(self) -> int:
        return self.offset // self.size


class MemoryTier:
    """Gives out slots, lists the entries in them, and evicts the least recently used."""

    def __init__(self, limit: int) -> None:
        self.stats = TierCounters(limit_bytes=limit)
        self._arena, self._tree = Arena(limit), PrefixTree[Slot](self.stats)
        self._lock = threading.Lock()

    def count(self, keys: Sequence[bytes]) -> int:
        with self._lock:
            return len(self._tree.use(keys))

    def claim(self, keys: Sequence[bytes], size: int) -> tuple[list[Slot], int]:
        """Return a slot for each key that fits, and how many are hits. Release all the slots."""
        with self._lock:
            slots = self._tree.use(keys)
            for slot in slots:
                slot.users += 1
            held = len(slots)
            while len(slots) < len(keys) and size * (len(slots) + 1) <= self.stats.limit_bytes:
                if (offset := self._arena.allocate(size)) is not None:
                    slots.append(Slot(offset, size))
                    self.stats.bytes += size
                elif victim := self._tree.oldest_leaf(lambda _, slot: slot.users > 0):
                    self._remove(victim)
                else:
                    break
            return slots, held

    def publish(self, keys: Sequence[bytes], slots: Sequence[Slot], first: int) -> None:
        """List the filled slots from `first` on. Of two copies of an entry, the first stays."""
        with self._lock:
            for index in range(first, len(slots)):
                if self._tree.accepts(keys[index], parent_of(keys, index)):
                    self._tree.add(keys[index], parent_of(keys, index), slots[index])
                    slots[index].listed = True
            self._tree.use(keys)

    def release(self, slots: Iterable[Slot]) -> None:
        with self._lock:
            for slot in slots:
                slot.users -= 1
                self._free_if_unused(slot)

    def delete(self, keys: Sequence[bytes]) -> None:
        with self._lock:
            for key in keys:
                self._remove(key)

    def _remove(self, key: bytes) -> None:
        for slot in self._tree.remove(key).values():
            slot.listed = False
            self._free_if_unused(slot)

    def _free_if_unused(self, slot: Slot) -> None:
        if not (slot.users or slot.listed):
            self._arena.free(slot.offset, slot.size)
            self.stats.bytes -= slot.size
