"""The tiers as one: which entries are anywhere, and how they move between memory and below."""

import logging
import math
import threading
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from itertools import compress

from kvtransfer.layout.canonical import Entry
from kvtransfer.store.backends.tier import BackendTier
from kvtransfer.store.disk import DiskTier
from kvtransfer.store.memory import MemoryTier, Slot
from kvtransfer.store.pins import Pins
from kvtransfer.store.tier import Shares, Tier, Usage

_LOADERS = 4
"""How many entries are read at once. This keeps the disk busy while checksums are computed."""
_WINDOW_BYTES = 256 << 20
_REFRESH_SECONDS, _PIN_ROUNDS, _MAX_REFRESHES = 0.2, 10, 1024

log = logging.getLogger(__name__)


class Tiers:
    """Memory, and below it a disk and a backend if there are any. Threads may share it."""

    def __init__(
        self, data: memoryview, disk: DiskTier | None, backend: BackendTier | None, shares: Shares
    ) -> None:
        self._data, self._disk, self._backend = data, disk, backend
        self.memory = MemoryTier(len(data), shares)
        self.lower: list[Tier] = [tier for tier in (disk, backend) if tier]
        self.counters = {"memory": self.memory.stats} | {t.name: t.stats for t in self.lower}
        sizes = len(data), disk.stats.limit_bytes if disk else 0
        self.room = math.inf if backend else sum(sizes)
        self.checkpoint_room = math.inf if backend else shares.checkpoints * max(sizes)
        self.pins = Pins(int(shares.pins * max(sizes)), disk.folder if disk else None)
        if disk:
            disk.on_patrol = self.pins.restore_files
        self._follow_pins()
        self._loaders = ThreadPoolExecutor(_LOADERS, "kvtransfer-load")
        # All start now: a load whose thread failed to start would run late, into a freed slot.
        started = threading.Barrier(_LOADERS, timeout=60)
        list(self._loaders.map(lambda _: started.wait(), range(_LOADERS)))
        self._counting, self._deleting = threading.Lock(), threading.Lock()
        self._served: dict[bytes, Sequence[Entry]] = {}
        """The prefixes that the backend has yet to hear of, by their last keys."""
        self._closed = threading.Event()
        if backend:
            refresh = partial(self._keep_refreshing, backend)
            threading.Thread(target=refresh, name="kvtransfer-refresh", daemon=True).start()

    def close(self) -> None:
        self._closed.set()

    def window(self, sharers: int = 1) -> int:
        """Return the bytes that one of so many long transfers moves through memory at a time."""
        return min(_WINDOW_BYTES, len(self._data) // (2 * max(sharers, 2)))

    def fits(self, entries: Sequence[Entry]) -> bool:
        return sum(entry.size for entry in entries) <= len(self._data)

    def has(self, entries: Sequence[Entry]) -> list[bool]:
        """Return whether each entry is in any tier."""
        return self._ask_below(entries, self.memory.has(entries))

    def only_in_memory(self, entries: Sequence[Entry]) -> list[Entry]:
        elsewhere = self._ask_below(entries, [not has for has in self.memory.has(entries)])
        return [entry for entry, found in zip(entries, elsewhere, strict=True) if not found]

    def keep(self, entries: Sequence[Entry], kept: ExitStack) -> None:
        """Keep memory and the disk from evicting their copy of a prefix, until `kept` closes."""
        kept.callback(self.memory.release, self.memory.hold(self.only_in_memory(entries)))
        if self._disk:
            kept.enter_context(self._disk.holding(entries))

    def _ask_below(self, entries: Sequence[Entry], found: list[bool]) -> list[bool]:
        """Ask the lower tiers for the entries that are not `found` yet."""
        for tier in self.lower:
            if missing := [index for index, is_found in enumerate(found) if not is_found]:
                answers = tier.has([entries[index] for index in missing])
                for index, answer in zip(missing, answers, strict=True):
                    found[index] = answer
        return found

    def use(self, entries: Sequence[Entry]) -> None:
        """Make a prefix the most recently used, on disk and, if it fits there, in memory."""
        if self.fits(entries):
            self.memory.use(entries)
        if self._disk:
            self._disk.use(entries)

    def on_served(self, entries: Sequence[Entry]) -> None:
        """Note that a get or a put has used a prefix, and has said whose it is."""
        self.use(entries)
        if self._disk:
            self._disk.label(entries)
        if self._backend and entries and len(self._served) < _MAX_REFRESHES:
            self._served[entries[-1].key] = entries

    def fetch(self, entries: Sequence[Entry], patient: bool = False) -> list[Slot] | None:
        """Return a slot for each entry, if there is room. Those not in memory start to load."""
        return self.memory.fetch(entries, self._start_load, patient)

    def wait_for_room(self, seconds: float) -> None:
        """Free the memory of pins that are safe below, or else wait until a slot is released."""
        safe = self.safe_below(self.memory.pinned())
        if not (safe and self.memory.give_up(safe)):
            self.memory.wait(seconds)

    def safe_below(self, pinned: Sequence[Entry]) -> list[Entry]:
        """Return the pinned entries that a lower tier has, and protects."""
        safe = set(filter(self._disk.protects, pinned) if self._disk else ())
        if self._backend:
            safe.update(compress(pinned, self._backend.has(pinned)))
        return [*safe]

    def write(self, tier: Tier, slot: Slot) -> bool:
        return tier.write(slot.entry, self._payload(slot))

    def pin(self, name: bytes, entries: Sequence[Entry]) -> None:
        with self._deleting:
            self.pins.add(name, entries)
            self._follow_pins()

    def unpin(self, names: Sequence[bytes]) -> list[bytes]:
        with self._deleting:
            removed = self.pins.remove(names)
            self._follow_pins()
        return removed

    def delete(self, entries: Sequence[Entry]) -> None:
        """Delete from every tier. Memory is last, so that no load brings an entry back."""
        with self._deleting, ExitStack() as every_tier:  # One that fails stops no other.
            every_tier.callback(self._follow_pins)
            every_tier.callback(self.pins.remove, self.pins.holding({e.key for e in entries}))
            every_tier.callback(self.memory.delete, entries)
            for tier in self.lower:
                every_tier.callback(tier.delete, entries)

    def clear(self, model: str | None) -> None:
        with self._deleting, ExitStack() as every_tier:
            pinned = {entry.key for entry in self.pins.entries if model in (None, entry.model)}
            every_tier.callback(self._follow_pins)
            every_tier.callback(self.pins.remove, self.pins.holding(pinned))
            every_tier.callback(self.memory.clear, model)
            for tier in self.lower:
                every_tier.callback(tier.clear, model)
            self._served.clear()

    def usage(self) -> dict[str, dict[str, Usage | None]]:
        """Return what each tier holds, by the tier's name and then by model."""
        return {"memory": self.memory.usage()} | {tier.name: tier.usage() for tier in self.lower}

    def _follow_pins(self) -> None:
        self.memory.pin(self.pins.entries)
        if self._disk:
            self._disk.pin(self.pins.entries)

    def _payload(self, slot: Slot) -> memoryview:
        return self._data[slot.offset : slot.offset + slot.entry.size]

    def _start_load(self, slot: Slot) -> Future[bool]:
        return self._loaders.submit(self._load, slot)

    def _load(self, slot: Slot) -> bool:
        intact = any(self._read(tier, slot) for tier in self.lower)
        self.memory.on_loaded(slot, intact)
        return intact

    def _read(self, tier: Tier, slot: Slot) -> bool:
        try:
            found = tier.read(slot.entry, self._payload(slot))
        except Exception:
            log.exception("could not read an entry from the %s", tier.name)
            return False
        with self._counting:
            tier.stats.hits += found
        return found

    def _keep_refreshing(self, backend: BackendTier) -> None:
        """Tell the backend what is in use, since it sees no get that memory or the disk serves."""
        rounds = 0
        while not self._closed.wait(_REFRESH_SECONDS):
            rounds += 1
            prefixes = [self._served.pop(key, ()) for key in list(self._served)]
            for entries in [*prefixes, self.pins.entries if rounds % _PIN_ROUNDS == 0 else ()]:
                for entry in backend.refresh(entries):
                    self._write_back(backend, entry)

    def _write_back(self, backend: BackendTier, entry: Entry) -> None:
        with self._deleting:
            for slot in self.memory.hold([entry]):
                try:
                    self.write(backend, slot)
                finally:
                    self.memory.release([slot])
