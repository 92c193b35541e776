"""Asks the store how much of a prompt it holds, for the cost of routing it."""

import asyncio
import logging
import time
from typing import Self

from kvtransfer import AsyncStoreClient, KVTransferError, Prompt
from kvtransfer.layout.canonical import ENTRY_TOKENS, EntryFormat
from kvtransfer.rpc.channel import dial_async
from kvtransfer.rpc.trust import Address, Trust
from kvtransfer_services.router.fleet.index import KeySpace
from kvtransfer_services.router.fleet.worker import RemoteWorker

log = logging.getLogger(__name__)

LOOKUP_TIMEOUT = 0.25
"""The seconds that a request waits for the store, whose answer is only a hint."""
RETRY_SECONDS = 2.0


class StoredPrefixes:
    """Looks prompts up in the store. While that is down, requests are routed without it."""

    def __init__(self, address: str, trust: Trust) -> None:
        self._address, self._trust, self._retry_at = address, trust, 0.0
        self._clients: dict[KeySpace, AsyncStoreClient] = {}
        self._closing: set[asyncio.Task[None]] = set()
        self._last_error: str | None = None

    async def __aenter__(self) -> Self:
        self._logging = asyncio.create_task(self._log_when_up())
        return self

    async def __aexit__(self, *_: object) -> None:
        self._logging.cancel()
        await asyncio.gather(*self._closing, *(each.close() for each in self._clients.values()))

    async def _log_when_up(self) -> None:
        log.info("waiting for the store at %s", address := Address.parse(self._address))
        async with dial_async(address, self._trust) as channel:
            await channel.channel_ready()
        log.info("the store at %s is up", address)

    async def lookup(self, prompt: Prompt, workers: list[RemoteWorker]) -> dict[KeySpace, int]:
        """Count the tokens that workers of each key space could load. A failure gives none."""
        if len(prompt) < ENTRY_TOKENS or time.monotonic() < self._retry_at:
            return {}
        self._drop_unused(workers)
        clients = {worker.space: self._client(worker) for worker in workers if worker.uses_store}
        try:
            lookups = (client.lookup(prompt, timeout=LOOKUP_TIMEOUT) for client in clients.values())
            found = dict(zip(clients, await asyncio.gather(*lookups), strict=True))
        except KVTransferError as error:
            if error.reason != self._last_error:
                log.warning("routing without the store until it answers: %s", error)
            self._last_error = error.reason
            self._retry_at = time.monotonic() + RETRY_SECONDS
            return {}
        self._last_error = None
        return found

    def _drop_unused(self, workers: list[RemoteWorker]) -> None:
        """Close the clients of past models. A fleet in training has a new one every few minutes."""
        for space in self._clients.keys() - {worker.space for worker in workers}:
            self._closing.add(task := asyncio.create_task(_close_later(self._clients.pop(space))))
            task.add_done_callback(self._closing.discard)

    def _client(self, worker: RemoteWorker) -> AsyncStoreClient:
        assert worker.info
        if worker.space not in self._clients:
            layout = EntryFormat.of(*worker.info.layouts).layout
            self._clients[worker.space] = AsyncStoreClient(self._address, layout, trust=self._trust)
        return self._clients[worker.space]


async def _close_later(client: AsyncStoreClient) -> None:
    await asyncio.sleep(4 * LOOKUP_TIMEOUT)  # Closing would cancel the lookups in progress.
    await client.close()
