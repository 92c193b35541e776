"""Which blocks of the pool are free. Pure."""


class BlockPool:
    def __init__(self, total: int, block_size: int) -> None:
        self.total, self.block_size = total, block_size
        self._free = list(reversed(range(total)))

    @property
    def in_use(self) -> int:
        return self.total - len(self._free)

    def extend(self, table: list[int], tokens: int, spare: int = 0) -> bool:
        """Grow a block table to hold `tokens` and leave `spare` blocks free, or change nothing."""
        needed = -(-tokens // self.block_size) - len(table)
        if needed > 0 and needed + spare > len(self._free):
            return False
        table.extend(self._free.pop() for _ in range(needed))
        return True

    def release(self, table: list[int]) -> None:
        """Take back a table's blocks, and empty it so that they cannot be released twice."""
        self._free.extend(reversed(table))
        table.clear()
