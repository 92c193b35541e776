"""The entries of a tier, as a forest of prefixes. Pure.

An entry is there only while its parent is, so no suffix is ever stranded.
"""

from collections import OrderedDict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import takewhile
from typing import Generic, TypeVar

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


class Tree(Generic[_Value]):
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
