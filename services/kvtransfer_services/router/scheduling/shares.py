"""Each client's share of the decode workers' seats. Pure.

A running request is never put aside, so a flood that took every seat would make all others wait
for one of its answers to end. While several clients are about, each therefore leaves some free.
"""

from collections import Counter
from collections.abc import Hashable, Iterator
from contextlib import contextmanager

SHARED_SECONDS = 60.0
"""How long seats are kept free after two clients' requests have followed each other."""


class SeatShares:
    """Counts the seats that each client holds. It leaves `headroom` free for each of them."""

    def __init__(self, headroom: float) -> None:
        self._headroom, self._held = headroom, Counter[Hashable]()
        self._latest: Hashable = None
        self.shared_until = 0.0

    def on_arrival(self, client: Hashable, now: float) -> None:
        if self._latest not in (None, client):
            self.shared_until = now + SHARED_SECONDS
        self._latest = client

    def allows(self, client: Hashable, seats: int, free: int) -> bool:
        """Say whether a client may take so many of the free seats. With none, nothing is kept."""
        held, before_last = self._held[client], seats - 1
        if not (held and free and self._headroom):
            return True
        return free - before_last >= (held + before_last) * self._headroom

    @contextmanager
    def holding(self, client: Hashable, seats: int) -> Iterator[None]:
        self._held[client] += seats
        try:
            yield
        finally:
            if rest := self._held.pop(client, 0) - seats:
                self._held[client] = rest
