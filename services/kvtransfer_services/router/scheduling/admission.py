"""Where requests wait while every decode worker is full: in order, in bounded number and time."""

import asyncio
import time
from contextlib import suppress

from kvtransfer.errors import OverloadedError, PeerUnavailableError
from kvtransfer_services.router.fleet.fleet import Fleet
from kvtransfer_services.router.fleet.groups import Affinity
from kvtransfer_services.router.fleet.worker import Worker
from kvtransfer_services.router.settings import RouterSettings


class Admission:
    def __init__(self, fleet: Fleet, settings: RouterSettings) -> None:
        self._fleet, self._settings = fleet, settings
        self._line = asyncio.Lock()  # It wakes its waiters in order.
        self._in_line = 0
        self.waiting = 0
        """Those in line, and those that wait beside it: retries, and requests bound to a group."""

    async def enter(
        self, tokens: int, affinity: Affinity, *, is_new: bool, is_retry: bool
    ) -> list[Worker]:
        """The decode workers with a seat for so many tokens. Claim one before the next await.

        Only a new request is turned away from a full queue, and a retry does not queue again.
        """
        if (is_retry or not self._in_line) and (vacant := self._vacant(tokens, affinity)):
            return vacant
        if is_new and self.waiting >= self._settings.max_queued:
            raise OverloadedError(f"every decode worker is full, and {self.waiting} requests wait")
        self.waiting += 1
        try:
            async with asyncio.timeout(self._settings.queue_timeout):
                if not is_retry:
                    await self._stand_in_line(tokens, affinity)
                while not (vacant := self._vacant(tokens, affinity)):
                    await self._change(tokens, affinity)
                return vacant
        except TimeoutError:
            raise OverloadedError("no decode worker had room within --queue-timeout") from None
        finally:
            self.waiting -= 1

    async def _stand_in_line(self, tokens: int, affinity: Affinity) -> None:
        """Until any group has a seat. A request that is bound to another then steps aside."""
        self._in_line += 1
        try:
            async with self._line:
                while not self._vacant(tokens, Affinity()):
                    await self._change(tokens, affinity)
        finally:
            self._in_line -= 1

    def _ready(self, affinity: Affinity) -> list[Worker]:
        return affinity.among(self._fleet.ready["decode"])

    def _vacant(self, tokens: int, affinity: Affinity) -> list[Worker]:
        return [worker for worker in self._ready(affinity) if worker.takes(tokens)]

    def _check_fits(self, tokens: int, affinity: Affinity) -> None:
        """The workers that it fitted may have gone, and it must not keep the line from the rest."""
        limits = [w.info.max_model_len for w in self._ready(affinity) if w.info]
        if tokens > max(limits, default=tokens):
            raise PeerUnavailableError(f"no decode worker that takes {tokens} tokens is left")

    async def _change(self, tokens: int, affinity: Affinity) -> None:
        """A fleet or a group without decode workers is given up as a silent peer is."""
        self._check_fits(tokens, affinity)
        fleet, now, patience = self._fleet, time.monotonic(), None
        since = affinity.deserted_at or fleet.deserted_at or now
        affinity.deserted_at = None if self._ready(affinity) else since
        if affinity.deserted_at is not None:
            patience = since + self._settings.peer_timeout - now
            if patience <= 0:
                which = f" of model {affinity.model}" if affinity.model else ""
                raise PeerUnavailableError(f"no decode worker{which} is ready")
        fleet.changed.clear()
        with suppress(TimeoutError):
            async with asyncio.timeout(patience):
                await fleet.changed.wait()
