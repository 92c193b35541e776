"""What the tiers share: the contract of a tier, its counters, and its index of entries."""

import logging
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from kvtransfer.layout.canonical import Entry, is_checkpoint

log = logging.getLogger(__name__)


@dataclass
class TierCounters:
    """A tier's running counts, which a client sees as TierStats."""

    entries: int = 0
    bytes: int = 0
    limit_bytes: int = 0
    hits: int = 0
    errors: int = 0

    def report(self, problem: str, repeated: bool = False) -> None:
        """Count an error. One that is `repeated` is not logged, so an outage takes one line."""
        self.errors += 1
        if not repeated:
            log.warning("%s", problem)


class Shares(NamedTuple):
    """The parts of a tier's space that checkpoints and pinned entries may take."""

    checkpoints: float
    pins: float


class Usage(NamedTuple):
    """What a tier holds of one model."""

    entries: int
    bytes: int


class Tier(Protocol):
    """A place for entries below memory. Threads may share it.

    A failure is a miss, which the tier logs and counts. No method writes to `payload` after it
    has returned.
    """

    name: str
    stats: TierCounters

    def has(self, entries: Sequence[Entry]) -> list[bool]: ...

    def read(self, entry: Entry, payload: memoryview) -> bool:
        """Read an entry into `payload`, and return whether it was there and intact."""

    def write(self, entry: Entry, payload: memoryview) -> bool: ...

    def delete(self, entries: Sequence[Entry]) -> None:
        """Delete the entries, or raise if they may still be there."""

    def clear(self, model: str | None) -> None:
        """Delete one model's entries, or with None all, or raise if they may still be there."""

    def usage(self) -> dict[str, Usage | None]:
        """Return what it holds by model, or None if it cannot count. "" is for unnamed entries."""


def usage_of(entries: Iterable[Entry]) -> dict[str, Usage | None]:
    sizes = defaultdict[str, list[int]](list)
    for entry in entries:
        sizes[entry.model].append(entry.size)
    return {model: Usage(len(each), sum(each)) for model, each in sizes.items()}


class Index:
    """The entries that a tier holds, and the order in which it evicts them. It takes no lock."""

    def __init__(self, stats: TierCounters, shares: Shares) -> None:
        self._stats, self._shares = stats, shares
        self.entries = OrderedDict[bytes, Entry]()
        """By key, the least recently used first. Only the index changes it."""
        self._checkpoints, self._checkpoint_bytes = OrderedDict[bytes, None](), 0
        self._children = dict[bytes, set[bytes]]()
        self.pinned = set[bytes]()

    def add(self, entry: Entry) -> None:
        assert entry.key not in self.entries
        self.entries[entry.key] = entry
        self._children.setdefault(entry.parent, set()).add(entry.key)
        self._stats.entries += 1
        if is_checkpoint(entry.key):
            self._checkpoints[entry.key] = None
            self._checkpoint_bytes += entry.size

    def remove(self, key: bytes) -> Entry:
        entry = self.entries.pop(key)
        self._children[entry.parent].remove(key)
        if not self._children[entry.parent]:
            del self._children[entry.parent]
        self._stats.entries -= 1
        if is_checkpoint(key):
            del self._checkpoints[key]
            self._checkpoint_bytes -= entry.size
        return entry

    def family(self, key: bytes) -> list[bytes]:
        """Return an entry, if it is here, and all that continue it, each after its parent."""
        keys = [key]
        for each in keys:
            keys += self._children.get(each, ())
        return keys if key in self.entries else keys[1:]

    def is_leaf(self, key: bytes) -> bool:
        return key not in self._children

    def name(self, root: bytes, model: str) -> None:
        """Say whose an entry is, and so all that continue it."""
        for key in self.family(root):
            self.entries[key] = self.entries[key]._replace(model=model)

    def use(self, keys: Sequence[bytes], recent: bool = True) -> None:
        """Make entries the most recently used, or the least. A prefix outlives its suffix."""
        for key in reversed(keys) if recent else keys:
            for order in (self.entries, self._checkpoints):
                if key in order:
                    order.move_to_end(key, recent)

    def pin(self, entries: Iterable[Entry]) -> None:
        """Protect these entries and no others, as far as the pins' share of this tier goes."""
        self.pinned, room = set(), self._shares.pins * self._stats.limit_bytes
        for entry in entries:
            if (room := room - entry.size) < 0:
                break
            self.pinned.add(entry.key)

    def exceeds_share(self, more: int = 0) -> bool:
        """Whether checkpoints take more than their share, with so many more bytes of them."""
        return self._checkpoint_bytes + more > self._shares.checkpoints * self._stats.limit_bytes

    def victim(self, may_go: Callable[[bytes], bool], checkpoint: bool = False) -> bytes | None:
        """Return the least recently used entry that may be evicted, or such a checkpoint's."""
        keys = self._checkpoints if checkpoint else self.entries
        return next((key for key in keys if key not in self.pinned and may_go(key)), None)
