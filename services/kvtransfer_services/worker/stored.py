"""A worker's use of a store. Its failures are counted, and cost only a recompute."""

import logging
import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from queue import Empty, Full, Queue

from kvtransfer import Connector, Prompt, StoreClient, Ticket
from kvtransfer.errors import (
    DeadlineExceededError,
    KVTransferError,
    PeerUnavailableError,
    QuarantinedError,
)
from kvtransfer.layout.canonical import ENTRY_TOKENS
from kvtransfer.rpc.tracing import REQUEST_ID
from kvtransfer_services.engine.engine import Engine
from kvtransfer_services.worker.cached import offer_cached
from kvtransfer_services.worker.settings import WorkerSettings

_BACKLOG = 64
"""Prompts that wait to be written. They hold no blocks until their turn."""
_TICK = 0.2
_SILENCES = (DeadlineExceededError, PeerUnavailableError, QuarantinedError)
_COUNTERS = ("loaded_tokens", "saved_tokens", "misses", "failures", "dropped")

log = logging.getLogger(__name__)


class Stored:
    """Once the store has been slow or dead, no request asks it until it has answered a probe."""

    def __init__(self, settings: WorkerSettings, engine: Engine, connector: Connector) -> None:
        assert settings.store
        self.timeout, self._stall_timeout = settings.store_timeout, settings.stall_timeout
        self._engine, self._connector = engine, connector
        dial = partial(StoreClient, settings.store, engine.cache.layout, trust=settings.trust)
        self._client = dial()
        self._backlog = Queue[tuple[Prompt, str]](_BACKLOG)
        self._counts, self._lock = Counter(dict.fromkeys(_COUNTERS, 0)), threading.Lock()
        self._down, self._saving, self._closed = False, True, threading.Event()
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

    def count(self, name: str, amount: int = 1) -> None:
        with self._lock:
            self._counts[name] += amount

    def fail(self, error: KVTransferError) -> None:
        self.count("failures")
        if not self._down:
            log.warning("going on without the store (%s): %s", error.reason, error)
        self._down |= isinstance(error, _SILENCES)

    @contextmanager
    def _asking(self) -> Iterator[None]:
        try:
            yield
        except KVTransferError as error:
            self.fail(error)
        except ValueError:  # How gRPC refuses a call that comes just after its channel has closed.
            if not self._closed.is_set():
                raise

    def get(self, prompt: Prompt, held: int) -> Ticket | None:
        """A ticket for more of the prompt than is held."""
        if len(prompt) // ENTRY_TOKENS * ENTRY_TOKENS <= held:
            return None
        ticket = None
        if not self._down:
            with self._asking():
                ticket = self._client.get(prompt, start=held, timeout=self.timeout)
        self.count("misses", ticket is None)
        return ticket

    def stop_saving(self) -> None:
        """The prefix cache has taken KV of another dtype, which must not pass for this one's."""
        if self._saving:
            log.warning("this worker pulls KV of another dtype, so it will not write to the store")
        self._saving = False

    def save_later(self, prompt: Prompt) -> None:
        if len(prompt) >= ENTRY_TOKENS:
            try:
                self._backlog.put_nowait((prompt, REQUEST_ID.get()))
            except Full:
                self.count("dropped")

    def save_now(self, prompt: Prompt) -> None:
        self._save(prompt, self.timeout)

    def _save(self, prompt: Prompt, timeout: float) -> None:
        """Store as much of the prompt as the prefix cache holds."""
        if self._down:
            self.count("dropped")
            return
        with self._asking():
            known = self._client.lookup(prompt, timeout=self.timeout)
            if len(prompt) - known >= ENTRY_TOKENS:
                self._put(prompt, known, timeout)

    def _put(self, prompt: Prompt, known: int, timeout: float) -> None:
        least, patience = known + ENTRY_TOKENS, self._stall_timeout
        with offer_cached(self._engine, self._connector, prompt, least, patience) as offer:
            if offer and not self._saving:  # Asked only now that the blocks are held.
                self.count("dropped")
            elif offer:
                prefix = prompt.prefix(offer.ticket.tokens)
                stored = self._client.put(prefix, offer.ticket, timeout=timeout)
                self.count("saved_tokens", max(stored - known, 0))

    def _write_behind(self) -> None:
        while not self._closed.is_set():
            try:
                prompt, request_id = self._backlog.get(timeout=_TICK)
                REQUEST_ID.set(request_id)
                self._save(prompt, self._stall_timeout)
            except Empty:
                REQUEST_ID.set("")
            except Exception:
                log.exception("could not write to the store")
            if self._down and self._backlog.empty():
                self._probe()

    def _probe(self) -> None:
        with suppress(KVTransferError, ValueError):  # The second, once the channel is closed.
            self._client.stats(timeout=self.timeout)
            self._down = False
            log.info("the store answers again")

    def close(self) -> None:
        self._closed.set()
        self._client.close()
