"""Who uses each block of the pool, and which prefix it holds. Pure.

A full block is published under the key of its prefix. From then on nobody writes to it, so any
number of requests may share it, and it outlives them until its space is needed.
"""

from collections import OrderedDict
from collections.abc import Callable, Iterable, Sequence
from itertools import takewhile


class BlockPool:
    """Reference counts, a free list in LRU order, and the prefix cache."""

    def __init__(self, total: int, block_size: int) -> None:
        self.total, self.block_size = total, block_size
        self._users = [0] * total
        # The first is the next to be taken.
        self._idle: OrderedDict[int, None] = OrderedDict.fromkeys(range(total))
        # The prefix cache. Only `publish` adds to it, and only `_evict` takes from it.
        self._block_of: dict[bytes, int] = {}
        self._key_of: dict[int, bytes] = {}
        self.converted: set[int] = set()
        """Published blocks whose KV came in another dtype, or was computed from such KV."""
        self.listener: Callable[[bytes, bool], None] = lambda key, stored: None
        """Is told each key that enters the prefix cache, or leaves it."""

    @property
    def in_use(self) -> int:
        return self.total - len(self._idle)

    def lookup(self, keys: Iterable[bytes]) -> list[int]:
        """Return the blocks of the longest cached prefix."""
        return [self._block_of[key] for key in takewhile(self._block_of.__contains__, keys)]

    def extend(
        self, table: list[int], tokens: int, spare: int = 0, shared: Sequence[int] = ()
    ) -> bool:
        """Grow a block table to hold `tokens` and leave `spare` blocks idle, or change nothing.

        It takes the `shared` blocks first, and then new ones.
        """
        needed = -(-tokens // self.block_size) - len(table) - len(shared)
        woken = sum(block in self._idle for block in shared)
        if needed + woken > 0 and needed + woken + spare > len(self._idle):
            return False
        table.extend(map(self._use, shared))
        table.extend(self._use(self._evict()) for _ in range(needed))
        return True

    def publish(self, key: bytes, block: int, converted: bool = False) -> None:
        """Enter a block in the prefix cache, unless another block has that key already."""
        if key not in self._block_of:
            self._block_of[key], self._key_of[block] = block, key
            if converted:
                self.converted.add(block)
            self.listener(key, True)

    def release(self, table: list[int]) -> None:
        """Take back a table's blocks, and empty it so that they cannot be released twice."""
        # From the end, so that a prefix is evicted after the blocks that continue it.
        while table:
            block = table.pop()
            self._users[block] -= 1
            if not self._users[block]:
                self._idle[block] = None
                self._idle.move_to_end(block, last=block in self._key_of)

    def _use(self, block: int) -> int:
        self._idle.pop(block, None)
        self._users[block] += 1
        return block

    def _evict(self) -> int:
        """Return an empty block, or else the one that was used least recently."""
        block = next(iter(self._idle))
        if (key := self._key_of.pop(block, None)) is not None:
            del self._block_of[key]
            self.converted.discard(block)
            self.listener(key, False)
        return block
