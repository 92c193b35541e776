"""A pull whose caller has room for only a part of it at a time."""

from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field

from kvtransfer.layout import Ints
from kvtransfer.transport.progress import Loop


@dataclass(frozen=True)
class Part:
    """Some of a pull's tokens, and block tables that have their blocks."""

    tokens: range
    tables: Sequence[Ints]
    landed: Future[None] = field(default_factory=Future)
    """Is done once every source rank has confirmed the part. If the pull fails, it never is."""
    next: Future["Part | None"] = field(default_factory=Future)


class Parts:
    """Carries parts from the caller's thread to its pull, which reads them in order."""

    def __init__(self) -> None:
        self._given = self._taken = Future[Part | None]()

    def add(self, tokens: range, tables: Sequence[Ints]) -> Part:
        self._given.set_result(part := Part(tokens, tables))
        self._given = part.next
        return part

    def close(self) -> None:
        """Have the pull confirm its leases after the last part. It waits for this, even to fail."""
        if not self._given.done():
            self._given.set_result(None)

    async def take(self, loop: Loop) -> Part | None:
        await loop.signal_of(self._taken)
        if part := self._taken.result():
            self._taken = part.next
        return part
