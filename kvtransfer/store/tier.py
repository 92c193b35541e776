"""What the tiers share: the contract of a tier, its counters, and its index of entries."""

import logging
from collections import OrderedDict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import takewhile
from typing import Generic, Protocol, TypeVar

ROOT = bytes(32)
"""The parent of a prompt's first entry."""

_Value = TypeVar("_Value")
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


class Tier(Protocol):
    """A place for entries below memory. Threads may share it.

    A failure is a miss, which the tier logs and counts. No method writes to `payload` after it
    has returned.
    """

    name: str
    stats: TierCounters

    def lookup(self, keys: Sequence[bytes], known: int) -> int:
        """Count the leading keys that can be had, given that faster tiers have `known` of them."""

    def read(self, key: bytes, parent: bytes, payload: memoryview) -> bool:
        """Read an entry into `payload`, and return whether it was there and intact."""

    def write(self, key: bytes, parent: bytes, payload: memoryview) -> bool: ...

    def delete(self, keys: Sequence[bytes]) -> None:
        """Delete the entries, or raise if they may still be there."""


def parent_of(keys: Sequence[bytes], index: int) -> bytes:
    return keys[index - 1] if index else ROOT


@dataclass(slots=True)
class _Node(Generic[_Value]):
    parent: bytes
    value: _Value
    children: set[bytes] = field(default_factory=set)


class PrefixTree(Generic[_Value]):
    """A tier's index. It holds an entry only with its parent, so no suffix is ever stranded."""

    def __init__(self, stats: TierCounters) -> None:
        self._stats = stats
        self._nodes = OrderedDict[bytes, _Node[_Value]]()  # The least recently used first.

    def __contains__(self, key: bytes) -> bool:
        return key in self._nodes

    def use(self, keys: Sequence[bytes]) -> list[_Value]:
        """Return the values of the longest prefix, which becomes the most recently used."""
        found = list(takewhile(self._nodes.__contains__, keys))
        for key in reversed(found):  # Leaves go first, so that eviction finds one quickly.
            self._nodes.move_to_end(key)
        return [self._nodes[key].value for key in found]

    def accepts(self, key: bytes, parent: bytes) -> bool:
        return key not in self._nodes and (parent == ROOT or parent in self._nodes)

    def add(self, key: bytes, parent: bytes, value: _Value) -> None:
        assert self.accepts(key, parent)
        self._nodes[key] = _Node(parent, value)
        self._stats.entries += 1
        if parent != ROOT:
            self._nodes[parent].children.add(key)

    def remove(self, key: bytes) -> dict[bytes, _Value]:
        """Remove an entry and all that continue it. Return them, each after its parent."""
        if key not in self._nodes:
            return {}
        if (parent := self._nodes[key].parent) != ROOT:
            self._nodes[parent].children.remove(key)
        removed, queue = {}, [key]
        for each in queue:
            node = self._nodes.pop(each)
            removed[each] = node.value
            queue += node.children
        self._stats.entries -= len(removed)
        return removed

    def oldest_leaf(self, keep: Callable[[bytes, _Value], bool]) -> bytes | None:
        """Return the entry to evict: the least recently used leaf that `keep` does not protect."""
        leaves = ((key, node) for key, node in self._nodes.items() if not node.children)
        return next((key for key, node in leaves if not keep(key, node.value)), None)
