"""Each client's share of the decode workers' seats. Pure.

A running request is never put aside, so a flood that took every seat would make all others wait
for one of its answers to end. While several clients are about, each therefore leaves some free.
"""

from collections import Counter
from collections.abc import Hashable, Iterator
from contextlib import contextmanager

SEATS_PER_FREE = 8
"""How many seats a client may hold for each that is free. One flood so leaves a ninth of them."""
SHARED_SECONDS = 60.0
"""How long seats are kept free after two clients' requests have followed each other."""


class SeatShares:
    """Counts the seats that each client holds."""

    def __init__(self) -> None:
        self._held = Counter[Hashable]()
        self._latest: Hashable = None
        self._shared_until = 0.0

    def on_arrival(self, client: Hashable, now: float) -> None:
        if self._latest not in (None, client):
            self._shared_until = now + SHARED_SECONDS
        self._latest = client

    def allows(self, client: Hashable, free: int, now: float) -> bool:
        """Say whether a client may take one of the free seats. With none, nothing is kept."""
        return now >= self._shared_until or not 0 < free * SEATS_PER_FREE < self._held[client]

    @contextmanager
    def holding(self, client: Hashable, seats: int) -> Iterator[None]:
        self._held[client] += seats
        try:
            yield
        finally:
            if rest := self._held.pop(client, 0) - seats:
                self._held[client] = rest
