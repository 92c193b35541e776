"""A line in which clients take turns, and each client's requests keep their order."""

import asyncio
from collections import OrderedDict, deque
from collections.abc import AsyncIterator, Hashable, Iterator
from contextlib import asynccontextmanager
from itertools import chain
from typing import NamedTuple


class _Place(NamedTuple):
    turn: asyncio.Future[None]
    may_be_shed: bool


class FairLine:
    """Lets one request at a time stand at its head."""

    def __init__(self) -> None:
        self._waiting = OrderedDict[Hashable, deque[_Place]]()
        """By client, the one whose turn is next first."""
        self._head: Hashable = None
        self.is_busy = False

    @property
    def clients(self) -> Iterator[Hashable]:
        """Those that have a request in the line, the one at its head first."""
        return chain([self._head] if self.is_busy else [], self._waiting)

    @asynccontextmanager
    async def head(self, client: Hashable, may_be_shed: bool) -> AsyncIterator[None]:
        """Wait for the head of the line, and stand there during the block."""
        if self.is_busy:
            await self._wait(client, _Place(asyncio.Future(), may_be_shed))
        self._head, self.is_busy = client, True
        try:
            yield
        finally:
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

    async def _wait(self, client: Hashable, place: _Place) -> None:
        places = self._waiting.setdefault(client, deque())
        places.append(place)
        try:
            await place.turn
        except BaseException:
            if place in places:
                places.remove(place)
                if not places:
                    del self._waiting[client]
            elif not (place.turn.cancelled() or place.turn.exception()):  # Its turn had just come.
                self._advance()
            raise

    def _advance(self) -> None:
        while self._waiting:
            client, places = self._waiting.popitem(last=False)
            turn = places.popleft().turn
            if places:
                self._waiting[client] = places
            if not turn.done():
                self._head = client
                turn.set_result(None)
                return
        self.is_busy = False
