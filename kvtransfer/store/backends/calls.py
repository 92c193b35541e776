"""Calls to a backend, each with a timeout. After a failure they are refused until it is healthy."""

import logging
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from threading import Event, Semaphore, Thread
from typing import Literal, TypeVar, get_args

from kvtransfer.errors import PeerUnavailableError
from kvtransfer.store.backends.base import TIMEOUT
from kvtransfer.store.tier import TierCounters

Kind = Literal["look up", "read", "write", "refresh", "delete", "list"]
"""Each kind fails and queues by itself, so a full backend is still read, and a lookup never waits
behind a transfer."""

_MAX_CALLS = 2
"""Calls of one kind at once. Each takes a few times its value's size in memory."""
_PROBE_SECONDS = 1.0

_Result = TypeVar("_Result")
log = logging.getLogger(__name__)


class GuardedCalls:
    """Counts and logs the failures, and checks the backend's health until `close`."""

    def __init__(self, check_health: Callable[[], object], stats: TierCounters) -> None:
        self._check_health, self._stats, self._closed = check_health, stats, Event()
        self._permits = {kind: Semaphore(_MAX_CALLS) for kind in get_args(Kind)}
        self._down, self._warned = set[Kind](), set[Kind]()
        Thread(target=self._probe, name="kvtransfer-backend", daemon=True).start()

    def close(self) -> None:
        self._closed.set()

    def call(self, kind: Kind, work: Callable[[], _Result], timeout: float = TIMEOUT) -> _Result:
        """Return the result of `work`, unless it fails or its kind of call is down."""
        if kind not in self._down:
            try:
                result = self._with_timeout(kind, work, timeout)
                if kind in self._warned:
                    log.info("the backend can %s entries again", kind)
                self._warned.discard(kind)
                return result
            except Exception as error:  # Each client library has errors of its own.
                self._down.add(kind)
                problem = f"cannot {kind} entries in the backend: {error!r}"
                self._stats.report(problem, repeated=kind in self._warned)
                self._warned.add(kind)
        raise PeerUnavailableError(f"the store's backend did not {kind} the entries; retry")

    def is_down(self, kind: Kind) -> bool:
        return kind in self._down

    def _probe(self) -> None:
        while not self._closed.wait(_PROBE_SECONDS):
            if self._down:
                with suppress(Exception):
                    self._with_timeout("look up", self._check_health, TIMEOUT)
                    self._down.clear()

    def _with_timeout(self, kind: Kind, work: Callable[[], _Result], timeout: float) -> _Result:
        """Run `work` on a daemon thread, so that a call which hangs cannot hold up an exit."""

        def run() -> None:
            try:
                future.set_result(work())
            except Exception as error:
                future.set_exception(error)
            finally:
                permits.release()

        permits, future = self._permits[kind], Future[_Result]()
        deadline = time.monotonic() + timeout
        if not permits.acquire(timeout=timeout):
            raise TimeoutError
        try:
            Thread(target=run, name="kvtransfer-backend", daemon=True).start()
        except RuntimeError:
            permits.release()
            raise
        return future.result(deadline - time.monotonic())
