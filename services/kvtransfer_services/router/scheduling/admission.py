"""The queue in which requests wait for a decode worker: in turns, in bounded number and time."""

import asyncio
import time
from collections.abc import Hashable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field

from kvtransfer import OverloadedError, PeerUnavailableError
from kvtransfer_services.router.fleet.fleet import Fleet
from kvtransfer_services.router.fleet.worker import RemoteWorker
from kvtransfer_services.router.http.requests import CLIENT
from kvtransfer_services.router.http.responses import RETRY_SECONDS
from kvtransfer_services.router.scheduling.line import FairLine, Place
from kvtransfer_services.router.scheduling.shares import SeatShares


@dataclass(eq=False)
class GroupAffinity:
    """Keeps all choices of one request in one model group. Until its first token, it may move."""

    model: str | None = None
    begun: bool = False
    no_decode_since: float | None = None
    """When the request began to wait for its group to have a decode worker."""
    holder: RemoteWorker | None = None
    """The only worker that can serve it, since that has its stored response. It may be draining."""
    client: Hashable = field(default_factory=CLIENT.get)
    place: asyncio.Lock = field(default_factory=asyncio.Lock)
    """The request's one place in the queue, which its prompts take one after another."""
    has_entered: bool = False
    """Whether one of its prompts has asked for a worker. Only the first can be turned away."""
    _calls: int = 0

    def among(self, workers: list[RemoteWorker]) -> list[RemoteWorker]:
        if holder := self.holder:
            return [] if holder.watch_error or holder.state == "gone" else [holder]
        return [each for each in workers if each.model == self.model] if self.model else workers

    @contextmanager
    def calling(self, worker: RemoteWorker) -> Iterator[None]:
        """Bind the request to the worker's group for the call, and for good once it has begun."""
        self.model, self.no_decode_since, self._calls = worker.model, None, self._calls + 1
        try:
            yield
        finally:
            self._calls -= 1
            if not (self._calls or self.begun):
                self.model = None


@dataclass
class Admission:
    """Holds a request back while every decode worker that could serve it is full."""

    fleet: Fleet
    max_queued: int
    queue_timeout: float
    peer_timeout: float
    shares: SeatShares
    waiting: int = 0
    """Those in line, and those that wait beside it: retries, and requests bound to a group."""
    _line: FairLine = field(default_factory=FairLine)
    _refused: set[Hashable] = field(default_factory=set)
    """The clients that have just been told to wait."""

    async def enter(
        self, tokens: int, seats: int, affinity: GroupAffinity, *, is_retry: bool
    ) -> list[RemoteWorker]:
        """Wait for decode workers with room for so many tokens. Reserve one before the next await.

        Only a new request is turned away from a full queue, and a retry does not queue again.
        """
        self.shares.on_arrival(affinity.client, time.monotonic())
        is_new, affinity.has_entered = not affinity.has_entered, True
        place = Place(affinity.client, seats, may_be_shed=is_new)
        if (is_retry or self._may_pass(place)) and (vacant := self._vacant(tokens, affinity)):
            return vacant
        async with affinity.place:
            if is_new and self.waiting >= self.max_queued:
                await self._make_room(affinity.client)
            return await self._wait(tokens, place, affinity, is_new, is_retry)

    def _may_pass(self, place: Place) -> bool:
        """Say whether a request need not stand in line, since it takes no seat from those there.

        The line lets one request in at each turn of the event loop, which may be a long one.
        """
        own = self._line.front_of(place.client) or place
        if not (self._has_share([place]) and self._has_share([own])):
            return False
        return (
            not self._line.head
            or self._free_seats > self.waiting
            or not self._has_share(self._line.fronts())
        )

    def _has_share(self, places: Iterable[Place]) -> bool:
        """Say whether any of the requests is within its client's share.

        Another router's clients are unknown here, so its requests count as another client's.
        """
        is_shared = time.monotonic() < self.shares.shared_until or any(
            worker.others_requests for worker in self.fleet.ready["decode"]
        )
        free = self._free_seats if is_shared else 0
        return any(self.shares.allows(place.client, place.seats, free) for place in places)

    @property
    def _free_seats(self) -> int:
        ready = self.fleet.ready["decode"]
        return sum(max(w.info.max_requests - w.requests, 0) for w in ready if w.info)

    async def _make_room(self, client: Hashable) -> None:
        """Shed a greedier client's request, or refuse this one.

        Refusals cost as much as requests, so a client that ignores Retry-After waits that out here.
        """
        full = OverloadedError(
            f"no decode worker has a seat for it, and {self.waiting} requests wait"
        )
        if self._line.shed(client, full):
            return
        if client in self._refused:
            await asyncio.sleep(RETRY_SECONDS)
        else:
            self._refused.add(client)
            asyncio.get_running_loop().call_later(RETRY_SECONDS, self._refused.discard, client)
        raise full

    async def _wait(
        self, tokens: int, place: Place, affinity: GroupAffinity, is_new: bool, is_retry: bool
    ) -> list[RemoteWorker]:
        self.waiting += 1
        try:
            # A later prompt's timeout would throw away the answers to those before it.
            async with asyncio.timeout(self.queue_timeout if is_new or is_retry else None):
                if not is_retry:
                    await self._stand_in_line(tokens, place, affinity)
                while not (vacant := self._vacant(tokens, affinity)):
                    await self._wait_for_change(tokens, affinity)
                return vacant
        except TimeoutError:
            raise OverloadedError("no decode worker had room within --queue-timeout") from None
        finally:
            self.waiting -= 1

    async def _stand_in_line(self, tokens: int, place: Place, affinity: GroupAffinity) -> None:
        """Wait until any group has room. A request that is bound to another then steps aside.

        A client beyond its share lets one go first that is not.
        """
        with self._line.joined(place):
            while True:
                await place.turn
                has_room = self._vacant(tokens, GroupAffinity()) or self._vacant(tokens, affinity)
                if has_room and self._has_share([place]):
                    return
                if has_room and self._has_share(self._line.fronts()):
                    self._line.step_back(place)
                else:
                    await self._wait_for_change(tokens, affinity)

    def _vacant(self, tokens: int, affinity: GroupAffinity) -> list[RemoteWorker]:
        return [w for w in affinity.among(self.fleet.ready["decode"]) if w.has_room(tokens)]

    async def _wait_for_change(self, tokens: int, affinity: GroupAffinity) -> None:
        """Wait for news of the fleet, or until seats are no longer kept free.

        Give up after `peer_timeout` without any decode worker.
        """
        ready, now = affinity.among(self.fleet.ready["decode"]), time.monotonic()
        timeout = max(self.shares.shared_until - now, 0) or None
        # The workers that it fitted may have gone, and it must not block the line.
        if tokens > max((w.info.max_model_len for w in ready if w.info), default=tokens):
            raise PeerUnavailableError(f"no decode worker that takes {tokens} tokens is left")
        since = affinity.no_decode_since or self.fleet.no_decode_since or now
        affinity.no_decode_since = None if ready else since
        if not ready and (timeout := since + self.peer_timeout - now) <= 0:
            which = f" of model {affinity.model}" if affinity.model else ""
            raise PeerUnavailableError(f"no decode worker{which} is ready")
        self.fleet.changed.clear()
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout):
                await self.fleet.changed.wait()
