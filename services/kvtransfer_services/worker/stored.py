"""A worker's use of a store. It writes behind, from its prefix cache."""

import logging
import threading
from collections import Counter
from functools import partial
from queue import Empty, Full, Queue

from kvtransfer import Connector, Prompt, StoreClient
from kvtransfer.client.forgiving import COUNTS, ForgivingStore
from kvtransfer.errors import KVTransferError
from kvtransfer.layout.canonical import ENTRY_TOKENS
from kvtransfer.rpc.tracing import REQUEST_ID
from kvtransfer_services.engine.engine import Engine
from kvtransfer_services.worker.cached import offer_cached
from kvtransfer_services.worker.settings import WorkerSettings

_BACKLOG = 64
"""Prompts that wait to be written. They hold no blocks until their turn."""
_TICK = 0.2

log = logging.getLogger(__name__)


class Stored(ForgivingStore):
    def __init__(self, settings: WorkerSettings, engine: Engine, connector: Connector) -> None:
        assert settings.store
        dial = partial(StoreClient, settings.store, engine.cache.layout, trust=settings.trust)
        super().__init__(dial(), settings.store_timeout, self._count)
        self._engine, self._connector = engine, connector
        self._stall_timeout = settings.stall_timeout
        self._backlog = Queue[tuple[Prompt, str]](_BACKLOG)
        self._counts, self._lock = Counter(dict.fromkeys(COUNTS, 0)), threading.Lock()
        threading.Thread(target=self._write_behind, name="kvtransfer-store", daemon=True).start()
        threading.Thread(target=self._greet, args=[dial(), settings.store], daemon=True).start()

    def _greet(self, client: StoreClient, address: str) -> None:
        """On a channel of its own, since one that has failed then fails its calls for a while."""
        try:
            with client:
                client.stats(timeout=self.timeout)
        except KVTransferError as error:
            log.info("waiting for the store %s, and serving without it: %s", address, error)

    @property
    def counts(self) -> dict[str, int]:
        with self._lock:
            return dict(self._counts)

    def _count(self, name: str, amount: int) -> None:
        with self._lock:
            self._counts[name] += amount

    def save_later(self, prompt: Prompt) -> None:
        if len(prompt) >= ENTRY_TOKENS:
            try:
                self._backlog.put_nowait((prompt, REQUEST_ID.get()))
            except Full:
                self.count("dropped", 1)

    def save_now(self, prompt: Prompt) -> None:
        self._save(prompt, self.timeout)

    def _save(self, prompt: Prompt, timeout: float) -> None:
        """Store as much of the prompt as the prefix cache holds."""
        if self.down:
            self.count("dropped", 1)
            return
        if (known := self.lookup(prompt)) is None or len(prompt) < (least := known + ENTRY_TOKENS):
            return
        engine, patience = self._engine, self._stall_timeout
        with (
            self._asking(),
            offer_cached(engine, self._connector, prompt, least, patience) as offer,
        ):
            if offer:
                self.put(prompt.prefix(offer.ticket.tokens), offer.ticket, known, timeout)

    def _write_behind(self) -> None:
        while not self._closed.is_set():
            try:
                prompt, request_id = self._backlog.get(timeout=_TICK)
                REQUEST_ID.set(request_id)
                self._save(prompt, self._stall_timeout)
            except Empty:
                pass
            except Exception:
                log.exception("could not write to the store")
