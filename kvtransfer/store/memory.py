"""The memory tier's bookkeeping: where each entry lies, and who is using it. It touches no KV."""

import threading
import time
from bisect import bisect_left
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass

from kvtransfer.layout.canonical import Entry
from kvtransfer.store.tier import Index, Shares, TierCounters, Usage, usage_of

_PATIENCE = 1.0
"""Seconds for which streams leave an entry in memory for a reader that is just behind them."""
_FILLED = Future[bool]()
_FILLED.set_result(True)


class Arena:
    """Allocates entries of any sizes in one span of memory.

    An entry starts at a multiple of its blocks' size. So to each model the whole span is an
    ordinary pool of blocks, which our transports serve like any other.
    """

    def __init__(self, size: int) -> None:
        self._holes = [(0, size)]  # As (start, stop): sorted, and never touching.

    def allocate(self, size: int, block: int) -> int | None:
        """Take the first free run of blocks that has that size, and return its offset."""
        for index, (start, stop) in enumerate(self._holes):
            offset = -(-start // block) * block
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

    entry: Entry
    offset: int
    users: int = 0
    loaded: Future[bool] = _FILLED
    """Whether the entry came from a lower tier. All its readers wait for the one load."""
    awaited_until: float = 0.0

    @property
    def blocks(self) -> range:
        first = self.offset // (self.entry.size // len(self.entry.blocks))
        return range(first, first + len(self.entry.blocks))


class MemoryTier:
    """Gives out slots, lists the entries in them, and evicts the least recently used.

    Whoever is given a slot must release it.
    """

    def __init__(self, limit: int, shares: Shares) -> None:
        self.stats = TierCounters(limit_bytes=limit)
        self._arena, self._index = Arena(limit), Index(self.stats, shares)
        self._slots: dict[bytes, Slot] = {}
        self._used_bytes = 0
        self._released = threading.Condition()

    def has(self, entries: Sequence[Entry]) -> list[bool]:
        slots = (self._slots.get(entry.key) for entry in entries)
        return [bool(slot and slot.loaded is _FILLED) for slot in slots]

    def use(self, entries: Sequence[Entry]) -> None:
        with self._released:
            self._index.use([entry.key for entry in entries])

    def hold(self, entries: Iterable[Entry]) -> list[Slot]:
        """Return the slots of those entries that are here."""
        with self._released:
            slots = (self._slots.get(entry.key) for entry in entries)
            return [self._take(slot) for slot in slots if slot and slot.loaded is _FILLED]

    def fetch(
        self, entries: Sequence[Entry], load: Callable[[Slot], Future[bool]], patient: bool = False
    ) -> list[Slot] | None:
        """Return a slot for each entry, or None if there is no room for all.

        `load` starts to fill each new slot, and then calls `on_loaded`. A `patient` caller evicts
        nothing that another reader awaits.
        """
        with self._released:
            found = {e.key: self._take(self._slots[e.key]) for e in entries if e.key in self._slots}
            missing = [entry for entry in entries if entry.key not in found]
            if (new := self._allocate(missing, patient)) is None:
                self._give_back(found.values())
                return None
            self.stats.hits += len(found)
            for slot in new:
                found[slot.entry.key], slot.loaded = slot, load(slot)
                self._list(self._take(slot))  # The load uses it too.
            return [found[entry.key] for entry in entries]

    def on_loaded(self, slot: Slot, intact: bool) -> None:
        with self._released:
            if intact:
                slot.loaded = _FILLED
            elif self._slots.get(slot.entry.key) is slot:
                self._remove(slot.entry.key)
            self.release([slot])

    def reserve(self, entries: Sequence[Entry]) -> list[Slot] | None:
        """Return a new slot for each entry, or None if there is no room for all."""
        with self._released:
            return self._allocate(entries, patient=False)

    def publish(self, slots: Iterable[Slot]) -> None:
        """List reserved slots, which are filled now. Of two copies of an entry, the first stays."""
        with self._released:
            for slot in slots:
                if slot.entry.key not in self._slots:
                    self._list(slot)

    def release(self, slots: Sequence[Slot], passing: bool = False, awaited: bool = False) -> None:
        """Give slots back.

        `passing` entries are of a prefix too long for memory. They are evicted first, so that one
        such prefix does not empty the tier, unless they are `awaited` by another of its readers.
        """
        with self._released:
            if passing:
                self._index.use([slot.entry.key for slot in slots], recent=awaited)
                for slot in slots:
                    slot.awaited_until = time.monotonic() + _PATIENCE if awaited else 0.0
            self._give_back(slots)
            while self._index.exceeds_share():
                if not (key := self._index.victim(self._is_unused, checkpoint=True)):
                    break
                self._remove(key)
            self._released.notify_all()

    def wait(self, seconds: float) -> None:
        """Wait until a slot is released, or so long."""
        with self._released:
            self._released.wait(seconds)

    def pin(self, entries: Iterable[Entry]) -> None:
        with self._released:
            self._index.pin(entries)

    def pinned(self) -> list[Entry]:
        """Return the entries that are here, and that a pin keeps here."""
        with self._released:
            return [self._slots[key].entry for key in self._index.pinned if key in self._slots]

    def give_up(self, pinned: Iterable[Entry]) -> bool:
        """Evict those that are unused, unless a reader will soon make room. Say if any went."""
        with self._released:
            now = time.monotonic()
            if any(slot.awaited_until > now for slot in self._slots.values()):
                return False
            keys = [e.key for e in pinned if e.key in self._slots and self._is_unused(e.key)]
            for key in keys:
                self._remove(key)
            return bool(keys)

    def delete(self, entries: Sequence[Entry]) -> None:
        with self._released:
            for entry in entries:
                for key in self._index.family(entry.key):
                    self._remove(key)

    def clear(self, model: str | None) -> None:
        with self._released:
            for entry in list(self._index.entries.values()):
                if model in (None, entry.model):
                    self._remove(entry.key)

    def usage(self) -> dict[str, Usage | None]:
        with self._released:
            entries = list(self._index.entries.values())
        return usage_of(entries)

    def _allocate(self, entries: Sequence[Entry], patient: bool) -> list[Slot] | None:
        def may_go(key: bytes) -> bool:
            return self._is_unused(key) and not (patient and self._slots[key].awaited_until > now)

        pinned = map(self._slots.get, self._index.pinned)
        kept = self._used_bytes + sum(slot.entry.size for slot in pinned if slot and not slot.users)
        if kept + sum(entry.size for entry in entries) > self.stats.limit_bytes:
            return None  # Before anything is evicted for it.
        slots, now = list[Slot](), time.monotonic()
        for entry in entries:
            block = entry.size // len(entry.blocks)
            while (offset := self._arena.allocate(entry.size, block)) is None:
                if not (victim := self._index.victim(may_go)):
                    self._give_back(slots)
                    return None
                self._remove(victim)
            self.stats.bytes += entry.size
            slots.append(self._take(Slot(entry, offset)))
        return slots

    def _is_unused(self, key: bytes) -> bool:
        return not self._slots[key].users

    def _take(self, slot: Slot) -> Slot:
        self._used_bytes += 0 if slot.users else slot.entry.size
        slot.users += 1
        return slot

    def _give_back(self, slots: Iterable[Slot]) -> None:
        for slot in slots:
            slot.users -= 1
            self._used_bytes -= 0 if slot.users else slot.entry.size
            self._free_if_unused(slot)

    def _list(self, slot: Slot) -> None:
        self._slots[slot.entry.key] = slot
        self._index.add(slot.entry)

    def _remove(self, key: bytes) -> None:
        self._index.remove(key)
        self._free_if_unused(self._slots.pop(key))

    def _free_if_unused(self, slot: Slot) -> None:
        if not slot.users and self._slots.get(slot.entry.key) is not slot:
            self._arena.free(slot.offset, slot.entry.size)
            self.stats.bytes -= slot.entry.size
