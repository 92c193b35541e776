"""The store as vLLM's external prefix cache. Calls run on threads, and any failure is a miss."""

import logging
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress

from kvtransfer.client import StoreClient
from kvtransfer.errors import (
    ConfigError,
    DeadlineExceededError,
    KVTransferError,
    PeerUnavailableError,
)
from kvtransfer.integrations.vllm.metrics import Tally
from kvtransfer.keys import Prompt
from kvtransfer.layout import KVLayout
from kvtransfer.layout.canonical import ENTRY_TOKENS, Form
from kvtransfer.rpc.ticket import Ticket
from kvtransfer.rpc.trust import Trust

_CALLS = 64
"""Gets at once, and puts at once. Further gets wait their turn, and further puts are dropped."""
_PUT_SECONDS = 60.0
_SILENCES = (DeadlineExceededError.reason, PeerUnavailableError.reason)

log = logging.getLogger(__name__)


def check_storable(layout: KVLayout) -> None:
    if plane := next((plane for plane in layout.planes if plane.opaque), None):
        raise ConfigError(
            f"the store cannot keep this cache: {plane} is opaque ({plane.opaque}); drop the "
            "option `store`, or choose an attention backend and a dtype that kvtransfer knows"
        )


class Stored:
    """Once the store has been silent, no request asks it until it has answered a probe."""

    def __init__(
        self, address: str, timeout: float, ranks: Sequence[KVLayout], trust: Trust, tally: Tally
    ) -> None:
        self.timeout, self._tally = timeout, tally
        self._client = StoreClient(address, Form.of(*ranks).layout, trust=trust)
        self._threads = ThreadPoolExecutor(_CALLS, "kvtransfer-get")
        self._puts = ThreadPoolExecutor(_CALLS, "kvtransfer-put")
        self._putting: set[Future[None]] = set()
        self._down, self._probing = False, threading.Lock()
        self._loading = self._saving = True
        if any(group.window for layout in ranks for group in layout.groups):
            self._saving = False
            log.warning(
                "this instance will read the store but not write to it, since its sliding-window "
                "layers drop their older tokens; pass --disable-hybrid-kv-cache-manager to write"
            )

    def get(self, prompt: Prompt, held: int) -> Future[Ticket | None] | None:
        """A ticket for more of the prompt than is held, unless there is no point in asking."""
        if min(len(prompt) // ENTRY_TOKENS * ENTRY_TOKENS, len(prompt) - 1) <= held:
            return None
        if self._loading and self._is_up():
            return self._threads.submit(self._get, prompt, held)
        self._tally.count("store", "misses")
        return None

    def takes(self) -> bool:
        """Whether a put is worth the blocks that it would pin."""
        if not self._saving:
            return False
        self._putting = {put for put in self._putting if not put.done()}
        if self._is_up() and len(self._putting) < _CALLS:
            return True
        self._tally.count("store", "dropped")
        return False

    def put(
        self, prompt: Prompt, known: int, revoke: Callable[[Ticket], object], ticket: Ticket
    ) -> None:
        def put() -> None:
            try:
                stored = self._client.put(prompt, ticket, timeout=_PUT_SECONDS)
                self._tally.count("store", "saved_tokens", max(stored - known, 0))
            except KVTransferError as error:
                self.fail(error.reason, error)
            finally:
                revoke(ticket)

        self._putting.add(self._puts.submit(put))

    def fail(self, reason: str, cause: object = "a pull failed") -> None:
        self._tally.count("store", "failures")
        if not self._down:
            log.warning("going on without the store (%s): %s", reason, cause)
        self._down |= reason in _SILENCES

    def stop_saving(self) -> None:
        """The prefix cache has taken KV of another dtype, which must not pass for this one's."""
        if self._saving:
            log.warning(
                "this instance pulls KV of another dtype, so it will not write to the store"
            )
        self._saving = False

    def stop(self) -> None:
        """vLLM resets its caches when its weights change, and our keys name the old ones."""
        if self._loading:
            log.warning("vLLM has reset its caches, so it will not use the store until it restarts")
        self._loading = self._saving = False

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        self._puts.shutdown(wait=False, cancel_futures=True)
        self._client.close()

    def _get(self, prompt: Prompt, held: int) -> Ticket | None:
        ticket = None
        try:
            if not self._down:  # It may have fallen silent while this waited its turn.
                ticket = self._client.get(prompt, start=held, timeout=self.timeout)
        except KVTransferError as error:
            self.fail(error.reason, error)
        self._tally.count("store", "misses", ticket is None)
        return ticket

    def _is_up(self) -> bool:
        if self._down and self._probing.acquire(blocking=False):
            self._threads.submit(self._probe).add_done_callback(lambda _: self._probing.release())
        return not self._down

    def _probe(self) -> None:
        with suppress(KVTransferError):
            self._client.stats(timeout=self.timeout)
            self._down = False
            log.info("the store answers again")
