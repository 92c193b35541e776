"""The contract of a tier below memory."""

from collections import OrderedDict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import takewhile
from typing import Generic, Protocol, TypeVar


@dataclass
class TierCounters:
    """A tier's running counts, which a client sees as TierStats."""

    entries: int = 0
    bytes: int = 0
    limit_bytes: int = 0
    hits: int = 0
    errors: int = 0


class Tier(Protocol):
    """Safe to share among threads. A failure is a miss, which it logs and counts.

    No method writes to `payload` after it has returned.
    """

    name: str
    stats: TierCounters

    def extend(self, keys: Sequence[bytes], known: int) -> int:
        """How many of the keys can be had in a row, given that faster tiers have `known`."""

    def read(self, key: bytes, parent: bytes, payload: memoryview) -> bool:
        """Whether `payload` now holds the entry, checked."""

    def write(self, key: bytes, parent: bytes, payload: memoryview) -> bool: ...

    def delete(self, keys: Sequence[bytes]) -> None:
        """Raises if they may still be there."""

    def close(self) -> None: ...


ROOT = bytes(32)
"""The parent of a prompt's first entry."""

_Value = TypeVar("_Value")


def parent_of(keys: Sequence[bytes], index: int) -> bytes:
    return keys[index - 1] if index else ROOT


@dataclass(slots=True)
class _Node(Generic[_Value]):
    parent: bytes
    value: _Value
    children: set[bytes] = field(default_factory=set)


class PrefixTree(Generic[_Value]):
    def __init__(self) -> None:
        self._nodes = OrderedDict[bytes, _Node[_Value]]()  # The least recently used first.

    def __len__(self) -> int:
        return len(self._nodes)

    def __contains__(self, key: bytes) -> bool:
        return key in self._nodes

    def use(self, keys: Sequence[bytes]) -> list[_Value]:
        """The values of the longest prefix, which becomes the most recently used."""
        found = list(takewhile(self._nodes.__contains__, keys))
        for key in reversed(found):  # Leaves first, so that the search for a victim is short.
            self._nodes.move_to_end(key)
        return [self._nodes[key].value for key in found]

    def accepts(self, key: bytes, parent: bytes) -> bool:
        return key not in self._nodes and (parent == ROOT or parent in self._nodes)

    def add(self, key: bytes, parent: bytes, value: _Value) -> None:
        assert self.accepts(key, parent)
        self._nodes[key] = _Node(parent, value)
        if parent != ROOT:
            self._nodes[parent].children.add(key)

    def remove(self, key: bytes) -> dict[bytes, _Value]:
        """Removes all that continues it too. Returns them, each after its parent."""
        if key not in self._nodes:
            return {}
        if (parent := self._nodes[key].parent) != ROOT:
            self._nodes[parent].children.remove(key)
        removed, doomed = {}, [key]
        for each in doomed:
            node = self._nodes.pop(each)
            removed[each] = node.value
            doomed += node.children
        return removed

    def evict(self, spare: Callable[[bytes, _Value], bool]) -> dict[bytes, _Value]:
        """Remove the least recently used leaf that is not to be spared, if there is one."""
        for key, node in self._nodes.items():
            if not node.children and not spare(key, node.value):
                return self.remove(key)
        return {}
