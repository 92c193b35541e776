"""A line in which clients take turns, and each client's requests keep their order."""

import asyncio
from collections import OrderedDict, deque
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field


@dataclass(eq=False)
class Place:
    """A request in the line."""

    client: Hashable
    seats: int
    may_be_shed: bool
    turn: asyncio.Future[None] = field(default_factory=asyncio.Future)
    """Done while it stands at the head."""


class FairLine:
    """Lets one request at a time stand at its head."""

    def __init__(self) -> None:
        self._waiting = OrderedDict[Hashable, deque[Place]]()
        """By client, the one whose turn is next first."""
        self.head: Place | None = None

    def front_of(self, client: Hashable) -> Place | None:
        """Return a client's oldest request."""
        if self.head and self.head.client == client:
            return self.head
        return next(iter(self._waiting.get(client, ())), None)

    def fronts(self) -> Iterator[Place]:
        """Yield each client's oldest request."""
        if head := self.head:
            yield head
            yield from (each[0] for client, each in self._waiting.items() if client != head.client)

    @contextmanager
    def joined(self, place: Place) -> Iterator[None]:
        """Stand in line during the block."""
        self._waiting.setdefault(place.client, deque()).append(place)
        if not self.head:
            self._advance()
        try:
            yield
        finally:
            if place is self.head:
                self._advance()
            elif place in (places := self._waiting.get(place.client, deque())):
                places.remove(place)
                if not places:
                    del self._waiting[place.client]

    def step_back(self, head: Place) -> None:
        """Put the head behind the other clients. It stays the first of its own."""
        head.turn = asyncio.Future()
        self._waiting.setdefault(head.client, deque()).appendleft(head)
        self._waiting.move_to_end(head.client)
        self._advance()

    def shed(self, client: Hashable, error: Exception) -> bool:
        """Make room for a client, at the cost of one that has more than it would then have.

        That one's newest request fails with the error. Return whether there was such a request.
        """
        most = max(self._waiting.values(), key=len, default=deque())
        if len(most) > len(self._waiting.get(client, ())) + 1:
            for place in reversed(most):
                if place.may_be_shed and not place.turn.done():
                    place.turn.set_exception(error)
                    return True
        return False

    def _advance(self) -> None:
        self.head = None
        while self._waiting and not self.head:
            client, places = self._waiting.popitem(last=False)
            place = places.popleft()
            if places:
                self._waiting[client] = places
            if not place.turn.done():
                self.head = place
                place.turn.set_result(None)
