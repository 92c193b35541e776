"""The store as an engine's external prefix cache. A failure costs only a recompute."""

import logging
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from contextvars import copy_context
from functools import partial
from queue import Queue
from typing import NamedTuple

from kvtransfer.adapter.base import AdapterConfig
from kvtransfer.adapter.status import Counters
from kvtransfer.client.store import HostedStoreClient
from kvtransfer.errors import (
    ConfigError,
    DeadlineExceededError,
    KVTransferError,
    LayoutError,
    PeerUnavailableError,
    QuarantinedError,
)
from kvtransfer.keys import Prompt
from kvtransfer.layout import KVLayout
from kvtransfer.layout.canonical import ENTRY_TOKENS, EntryFormat
from kvtransfer.rpc.ticket import Ticket

PUT_SECONDS = 60.0
_MAX_WRITES = 64
"""The most unfinished writes. More are dropped."""
_PROBE_SECONDS = 0.2
_SILENCES = DeadlineExceededError, PeerUnavailableError, QuarantinedError

log = logging.getLogger(__name__)


class StoreAnswer(NamedTuple):
    """What a get found."""

    ticket: Ticket | None = None
    """For a prefix of the prompt."""
    seconds: float = 0.0
    shared: int = 0
    """The tokens that the prompt shares with stored ones, whether or not a checkpoint is there."""


def whole_entries(tokens: int) -> int:
    """Return how many of so many tokens fill whole entries."""
    return tokens // ENTRY_TOKENS * ENTRY_TOKENS


class StoreCache:
    """Gets and puts entries for one engine in the background. Safe to share among threads.

    Once the store has been silent, no request asks it until it has answered a probe.
    """

    def __init__(
        self, config: AdapterConfig, layouts: Sequence[KVLayout], counters: Counters
    ) -> None:
        address, self.timeout = str(config.settings.store), config.settings.store_timeout
        try:
            form = EntryFormat.of(*layouts)
        except LayoutError as error:
            raise ConfigError(
                f"the store cannot keep this cache: {error}; drop --store, or choose another "
                "block size, attention backend or dtype"
            ) from None
        connect = partial(HostedStoreClient, address, form.layout, trust=config.trust)
        self._client, self._counters = connect(), counters
        self.model: str | None = form.layout.model
        """The fingerprint whose entries are used, or None if none are."""
        self.has_checkpoints = form.has_checkpoints
        """Whether a prefix can be saved only at the moment at which the engine passes its end."""
        self._gets = ThreadPoolExecutor(config.store_gets, "kvtransfer-get")
        self._writes = Queue[Callable[[], object] | None]()
        self._writers = threading.Semaphore(config.store_writers)
        self._probing, self._closed = threading.Lock(), threading.Event()
        _start(partial(self._check_health, connect(), address))

    @property
    def down(self) -> bool:
        return self._probing.locked()

    def use(self, model: str | None) -> None:
        """Load and save this fingerprint's entries from now on, or with None, none at all."""
        self.model = model
        if model:
            self._client.rename(model)

    def start_get(self, prompt: Prompt, cached: int, stop: int) -> Future[StoreAnswer] | None:
        """Ask for the prompt's tokens [cached, stop), unless no entry can hold any of them."""
        if min(whole_entries(len(prompt)), stop) <= cached:
            return None
        if self.has_checkpoints:  # One that is further on would be of no use.
            prompt = prompt.prefix(stop)
        if self.model and not self.down:
            with suppress(RuntimeError):  # The cache is closed, or no thread can start.
                return self._gets.submit(copy_context().run, self._get, prompt, cached)
        self._counters.add("store_events", "miss")
        return None

    def _get(self, prompt: Prompt, cached: int) -> StoreAnswer:
        began, ticket, shared = time.monotonic(), None, 0
        with self.counting_failures():
            if not self.down:
                ticket, shared = self._client.get_shared(prompt, cached, self.timeout)
        if not ticket:
            self._counters.add("store_events", "miss")
        return StoreAnswer(ticket, time.monotonic() - began, shared)

    def lookup(self, prompt: Prompt) -> int | None:
        """Return how many of the prompt's tokens are stored, or None if the store fails."""
        with self.counting_failures():
            return self._client.lookup(prompt, timeout=self.timeout)
        return None

    def admits_write(self, queued: bool = True) -> bool:
        """Whether a write may start, or be queued. One that may not is counted as dropped."""
        if dropped := self.down or (queued and self._writes.unfinished_tasks >= _MAX_WRITES):
            self._counters.add("store_events", "dropped_write")
        return not dropped

    def write_behind(self, write: Callable[[], object]) -> None:
        """Queue a function that calls `put`. Writes start in order."""
        self._writes.put(partial(copy_context().run, write))
        if self._writers.acquire(blocking=False) and not _start(self._write):
            self._writers.release()

    def _write(self) -> None:
        while (write := self._writes.get()) and not self._closed.is_set():
            try:
                write()
            except Exception:
                log.exception("could not write to the store")
            self._writes.task_done()
        self._writes.put(None)  # Wakes the next writer, to end it too.

    def put(self, prompt: Prompt, ticket: Ticket, known: int, timeout: float) -> None:
        """Have the store pull an offer. It had `known` of the tokens already."""
        if ticket.model == self.model:  # Or the weights have changed since the offer.
            with self.counting_failures():
                stored = self._client.put(prompt, ticket, timeout=timeout)
                self._counters.add("store_tokens", "saved", max(stored - known, 0))

    @contextmanager
    def counting_failures(self) -> Iterator[None]:
        """Turn an error in the block into a counted failure of the store."""
        try:
            yield
        except KVTransferError as error:
            self.fail(error)
        except ValueError:  # How gRPC refuses a call that comes just after its channel has closed.
            if not self._closed.is_set():
                raise

    def fail(self, error: KVTransferError) -> None:
        """Count a failure. If the store was silent, skip it until it answers a probe."""
        if not self.down:
            log.warning("going on without the store (%s): %s", error.reason, error)
        silent = isinstance(error, _SILENCES) and self._probing.acquire(blocking=False)
        if silent and not _start(self._probe):
            self._probing.release()  # The next request is the probe.
        self._counters.add("store_events", "failure")

    def _probe(self) -> None:
        while not self._closed.wait(_PROBE_SECONDS):
            with suppress(Exception):
                self._client.stats(timeout=self.timeout)
                self._probing.release()
                log.info("the store answers again")
                return

    def _check_health(self, client: HostedStoreClient, address: str) -> None:
        """Say at start-up if the store is missing. A channel that has failed then fails its calls
        for a while, so this call has its own."""
        try:
            with client:
                client.stats(timeout=self.timeout)
        except KVTransferError as error:
            log.info("waiting for the store %s, and serving without it: %s", address, error)

    def close(self) -> None:
        self._closed.set()
        self._writes.put(None)
        self._gets.shutdown(wait=False)
        self._client.close()


def _start(work: Callable[[], None]) -> bool:
    """Start a thread that does not keep the process alive. Returns False if none can start."""
    with suppress(RuntimeError):
        threading.Thread(target=work, name="kvtransfer-store", daemon=True).start()
        return True
    return False
