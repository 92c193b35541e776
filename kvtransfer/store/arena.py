"""Places entries of any sizes in one span of memory. Pure.

An entry starts at a multiple of its own size. So to each model the whole span is an ordinary pool
of blocks, which our transports serve like any other.
"""

from bisect import bisect_left


class Arena:
    def __init__(self, size: int) -> None:
        self._holes = [(0, size)]  # As (start, stop): sorted, and never touching.

    def take(self, size: int) -> int | None:
        """The offset of the first free block of that size."""
        for index, (start, stop) in enumerate(self._holes):
            offset = -(-start // size) * size
            if offset + size <= stop:
                rests = (start, offset), (offset + size, stop)
                self._holes[index : index + 1] = [rest for rest in rests if rest[0] < rest[1]]
                return offset
        return None

    def give(self, offset: int, size: int) -> None:
        holes, start, stop = self._holes, offset, offset + size
        index = bisect_left(holes, (start, stop))
        if index < len(holes) and holes[index][0] == stop:
            stop = holes.pop(index)[1]
        if index and holes[index - 1][1] == start:
            index -= 1
            start = holes.pop(index)[0]
        holes.insert(index, (start, stop))
