"""What the store holds of a prompt, for the cost of routing it."""

import asyncio
import logging
import time
from typing import Self

from kvtransfer.client import AsyncStoreClient
from kvtransfer.errors import KVTransferError
from kvtransfer.keys import Prompt
from kvtransfer.layout.canonical import ENTRY_TOKENS, EntryFormat
from kvtransfer.rpc.channel import dial_async
from kvtransfer.rpc.trust import Address
from kvtransfer_services.router.fleet.index import KeySpace
from kvtransfer_services.router.fleet.worker import Worker
from kvtransfer_services.router.settings import RouterSettings

log = logging.getLogger(__name__)

PATIENCE = 0.25
"""It is only a hint, so a request waits no longer for it."""
REST_SECONDS = 2.0


class StoredPrefixes:
    """Requests are served without the store, so a router waits for it only in the background."""

    def __init__(self, settings: RouterSettings) -> None:
        self._settings, self._resting_until = settings, 0.0
        self._clients: dict[KeySpace, AsyncStoreClient] = {}
        self._closing: set[asyncio.Task[None]] = set()
        self._trouble: str | None = None

    async def __aenter__(self) -> Self:
        self._greeting = asyncio.create_task(self._greet())
        return self

    async def __aexit__(self, *_: object) -> None:
        self._greeting.cancel()
        await asyncio.gather(*self._closing, *(each.close() for each in self._clients.values()))

    async def _greet(self) -> None:
        address = Address.parse(self._settings.store or "")
        log.info("waiting for the store at %s", address)
        async with dial_async(address, self._settings.trust) as channel:
            await channel.channel_ready()
        log.info("the store at %s is up", address)

    async def lookup(self, prompt: Prompt, workers: list[Worker]) -> dict[KeySpace, int]:
        """The tokens that workers of each kind could load. A failure leaves them out."""
        if len(prompt) < ENTRY_TOKENS or time.monotonic() < self._resting_until:
            return {}
        self._drop_unused(workers)
        clients = {worker.space: self._client(worker) for worker in workers if worker.uses_store}
        try:
            lookups = (client.lookup(prompt, timeout=PATIENCE) for client in clients.values())
            found = dict(zip(clients, await asyncio.gather(*lookups), strict=True))
        except KVTransferError as error:
            if error.reason != self._trouble:
                log.warning("routing without the store until it answers: %s", error)
            self._trouble = error.reason
            self._resting_until = time.monotonic() + REST_SECONDS
            return {}
        self._trouble = None
        return found

    def _drop_unused(self, workers: list[Worker]) -> None:
        """A fleet that is being trained has a new model every few minutes."""
        for space in self._clients.keys() - {worker.space for worker in workers}:
            self._closing.add(task := asyncio.create_task(_close_later(self._clients.pop(space))))
            task.add_done_callback(self._closing.discard)

    def _client(self, worker: Worker) -> AsyncStoreClient:
        assert self._settings.store and worker.info
        if worker.space not in self._clients:
            address, trust = self._settings.store, self._settings.trust
            layout = EntryFormat.of(*worker.info.layouts).layout
            self._clients[worker.space] = AsyncStoreClient(address, layout, trust=trust)
        return self._clients[worker.space]


async def _close_later(client: AsyncStoreClient) -> None:
    await asyncio.sleep(4 * PATIENCE)  # Closing would cancel the requests that still wait for it.
    await client.close()
