"""A store as any engine's worker uses it: a failure is counted, and costs only a recompute."""

import logging
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from kvtransfer.client.store import StoreClient
from kvtransfer.errors import (
    DeadlineExceededError,
    KVTransferError,
    PeerUnavailableError,
    QuarantinedError,
)
from kvtransfer.keys import Prompt
from kvtransfer.rpc.ticket import Ticket

COUNTS = {
    "loaded_tokens": ("store_tokens", "loaded"),
    "saved_tokens": ("store_tokens", "saved"),
    "misses": ("store_events", "miss"),
    "failures": ("store_events", "failure"),
    "dropped": ("store_events", "dropped_write"),
}
"""What a worker counts of its store, with the metric and the label that each goes under."""

_PROBE_SECONDS = 0.2
_SILENCES = [
    kind.reason for kind in (DeadlineExceededError, PeerUnavailableError, QuarantinedError)
]

log = logging.getLogger(__name__)


class ForgivingStore:
    """Once the store has been silent, no request asks it until it has answered a probe.

    Safe to share among threads. `count` takes a name from COUNTS and an amount.
    """

    def __init__(
        self, client: StoreClient, timeout: float, count: Callable[[str, int], None]
    ) -> None:
        self.timeout, self.count = timeout, count
        self._client, self._closed = client, threading.Event()
        self._probing = threading.Lock()

    @property
    def down(self) -> bool:
        return self._probing.locked()

    def get(self, prompt: Prompt, held: int) -> Ticket | None:
        """A ticket for more of the prompt than is held."""
        ticket = None
        if not self.down:
            with self._asking():
                ticket = self._client.get(prompt, start=held, timeout=self.timeout)
        self.count("misses", ticket is None)
        return ticket

    def lookup(self, prompt: Prompt) -> int | None:
        with self._asking():
            return self._client.lookup(prompt, timeout=self.timeout)
        return None

    def put(self, prompt: Prompt, ticket: Ticket, known: int, timeout: float) -> None:
        """`known` of its tokens were there already."""
        with self._asking():
            stored = self._client.put(prompt, ticket, timeout=timeout)
            self.count("saved_tokens", max(stored - known, 0))

    def fail(self, reason: str, cause: object = "a pull failed") -> None:
        if not self.down:
            log.warning("going on without the store (%s): %s", reason, cause)
        if reason in _SILENCES and self._probing.acquire(blocking=False):
            try:
                threading.Thread(target=self._probe, name="kvtransfer-probe", daemon=True).start()
            except RuntimeError:  # No thread can start, so the next request probes.
                self._probing.release()
        self.count("failures", 1)

    def close(self) -> None:
        self._closed.set()
        self._client.close()

    @contextmanager
    def _asking(self) -> Iterator[None]:
        try:
            yield
        except KVTransferError as error:
            self.fail(error.reason, error)
        except ValueError:  # How gRPC refuses a call that comes just after its channel has closed.
            if not self._closed.is_set():
                raise

    def _probe(self) -> None:
        while not self._closed.wait(_PROBE_SECONDS):
            with suppress(Exception):
                self._client.stats(timeout=self.timeout)
                self._probing.release()
                log.info("the store answers again")
                return
