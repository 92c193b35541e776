"""What the store holds of a prompt, for the cost of routing it."""

import asyncio
import time

from kvtransfer.client import AsyncStoreClient
from kvtransfer.errors import KVTransferError
from kvtransfer.keys import Prompt
from kvtransfer.layout.canonical import ENTRY_TOKENS
from kvtransfer_services.router.index import KeySpace
from kvtransfer_services.router.settings import RouterSettings
from kvtransfer_services.router.worker import Worker

PATIENCE = 0.25
"""It is only a hint, so a request waits no longer for it."""
REST_SECONDS = 2.0


class StoredPrefixes:
    def __init__(self, settings: RouterSettings) -> None:
        self._settings, self._resting_until = settings, 0.0
        self._clients: dict[KeySpace, AsyncStoreClient] = {}

    async def lookup(self, prompt: Prompt, workers: list[Worker]) -> dict[KeySpace, int]:
        """The tokens that workers of each kind could load. A failure leaves them out."""
        if len(prompt) < ENTRY_TOKENS or time.monotonic() < self._resting_until:
            return {}
        clients = {worker.space: self._client(worker) for worker in workers if worker.uses_store}
        try:
            lookups = (client.lookup(prompt, timeout=PATIENCE) for client in clients.values())
            return dict(zip(clients, await asyncio.gather(*lookups), strict=True))
        except KVTransferError:
            self._resting_until = time.monotonic() + REST_SECONDS
            return {}

    def _client(self, worker: Worker) -> AsyncStoreClient:
        assert self._settings.store and worker.info
        if worker.space not in self._clients:
            address, trust = self._settings.store, self._settings.trust
            self._clients[worker.space] = AsyncStoreClient(address, worker.info.layout, trust=trust)
        return self._clients[worker.space]

    async def close(self) -> None:
        await asyncio.gather(*(client.close() for client in self._clients.values()))
