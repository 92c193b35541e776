"""The destination's handle on one pull.

    RESERVED -> READING -> CONFIRMING -> READY
    on cancel or error -> DRAINING -> FREED, through QUARANTINED if the drain is unproven

Every write to the blocks happens inside `PullState.writing`. Once the outcome is decided no write
can start, and once those in progress have ended the pull is done. So a pull is never done while
its blocks may still change, and a cancellation never waits for a peer.
"""

import asyncio
import logging
import secrets
import threading
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from copy import copy
from ctypes import c_int64
from dataclasses import dataclass
from typing import Any

from kvtransfer.connector.reader.interrupts import DeferredInterrupt
from kvtransfer.errors import (
    DeadlineExceededError,
    InvalidRequestError,
    KVTransferError,
    PullCancelledError,
    QuarantinedError,
    TransferError,
)

DRAIN_SECONDS = 1.0
"""How long an ended pull waits for a write before it is quarantined. A write takes far less."""

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Receipt:
    """The result of a pull. Every source rank has confirmed that its lease held throughout."""

    transport: str
    """The transport's name, or several joined by "+" if the source ranks differ."""
    tokens: int
    bytes: int
    """The bytes read from the sources, in their dtype."""
    seconds: float
    """The pull's duration, without the wait for the source to fill its offer."""
    converted: bool = False
    """Whether any of it came in another dtype."""


@dataclass(frozen=True)
class Readers:
    """The ranks of a sharded destination, which share one pull. Give each the same value."""

    pull_id: bytes
    count: int

    def __post_init__(self) -> None:
        if not 1 <= len(self.pull_id) <= 64 or not 1 <= self.count < 1 << 16:
            raise InvalidRequestError("readers need a pull id of 1 to 64 bytes, and a count")

    @classmethod
    def new(cls, count: int) -> "Readers":
        return cls(secrets.token_bytes(16), count)


class PullState:
    """A pull's outcome, and a count of the writes in progress that must end before it is done."""

    def __init__(self, clean_up: Callable[["PullState"], object] | None = None) -> None:
        self._clean_up = clean_up
        self.drained: Future[Receipt | KVTransferError] = Future()
        self.decided: Future[None] = Future()
        self.outcome: Receipt | KVTransferError | None = None
        self.ended = c_int64()
        self.assist: Callable[[], object] = lambda: None
        """Works on the pull, on a thread that would otherwise only wait for it."""
        self._writers = 0
        self._lock = threading.Lock()

    def decide(self, outcome: Receipt | KVTransferError) -> None:
        """Set the outcome, unless it is set already."""
        with self._lock:
            if self.outcome is not None:
                return
            self.outcome, drained = outcome, not self._writers
            self.ended.value = 1
        if drained:
            self._finish(outcome)
        self.decided.set_result(None)

    def _finish(self, outcome: Receipt | KVTransferError) -> None:
        clean_up, self._clean_up = self._clean_up, None  # A handle must not keep its connector.
        if clean_up is not None:
            clean_up(self)
        self.drained.set_result(outcome)

    def fail(self, error: BaseException) -> None:
        if not isinstance(error, KVTransferError):
            log.error("a pull failed unexpectedly", exc_info=error)
        # Its traceback would keep the pool in memory until the garbage collector runs.
        kind = type(error) if isinstance(error, TransferError) else TransferError
        self.decide(kind(str(error.with_traceback(None))))

    def check(self) -> None:
        if self.outcome is not None:
            raise PullCancelledError("the pull has ended")

    @contextmanager
    def writing(self) -> Iterator[None]:
        """Hold the pull open during one write to its blocks. Raise if the pull has ended."""
        with self._lock:
            self.check()
            self._writers += 1
        try:
            yield
        finally:
            with self._lock:
                self._writers -= 1
                outcome = None if self._writers else self.outcome
            if outcome is not None:
                self._finish(outcome)


class Pull:
    """A handle on a pull. Until it is done, its blocks may change: neither read nor reuse them."""

    def __init__(self, state: PullState) -> None:
        self._state = state

    def result(self, timeout: float | None = None) -> Receipt:
        """Wait for the receipt, or raise a TransferError. Either way the writes have ended.

        A timeout, or Ctrl-C, cancels the pull and lets it drain. Should that not end, the error is
        QuarantinedError, and the blocks are safe only once the pull is done.
        """
        try:
            if not self.done():  # A done callback may call this before `decided` is set.
                with DeferredInterrupt():
                    self._state.assist()
                self._state.decided.result(timeout)
        except TimeoutError:
            self._state.decide(DeadlineExceededError(f"the pull took more than {timeout:g} s"))
        except BaseException:
            self._abandon()
            raise
        return _unwrap(self._drain())

    def _abandon(self) -> None:
        with DeferredInterrupt():
            self.cancel()
        self._drain()

    def _drain(self, seconds: float = DRAIN_SECONDS) -> Receipt | KVTransferError:
        try:
            return self._state.drained.result(seconds)
        except TimeoutError:
            raise QuarantinedError(
                f"{self._state.outcome}, and a write to its blocks has not ended; "
                "reuse them only once the pull is done"
            ) from None

    def cancel(self) -> None:
        """End the pull without waiting. It is done when the copy in progress has ended."""
        self._state.decide(PullCancelledError("the pull was cancelled"))

    def done(self) -> bool:
        return self._state.drained.done()

    def add_done_callback(self, callback: Callable[["Pull"], object]) -> None:
        """Call back once the pull is done. It may be on any thread, so never block there."""
        self._state.drained.add_done_callback(lambda _: callback(self))

    def __await__(self) -> Generator[Any, None, Receipt]:
        return self._wait().__await__()

    async def _wait(self) -> Receipt:
        try:
            await asyncio.shield(asyncio.wrap_future(self._state.decided))
        except asyncio.CancelledError:
            self.cancel()
            await self._drain_async()
            raise
        return _unwrap(await self._drain_async())

    async def _drain_async(self) -> Receipt | KVTransferError:
        try:
            await asyncio.wait([asyncio.wrap_future(self._state.drained)], timeout=DRAIN_SECONDS)
        except asyncio.CancelledError:
            self._drain()  # Block, rather than leave while the blocks may still change.
            raise
        return self._drain(0)


def failure_of(pull: Pull) -> KVTransferError | None:
    """Return the error that has ended a pull, even if a write to its blocks may still land."""
    outcome = pull._state.outcome
    return outcome if isinstance(outcome, KVTransferError) else None


def _unwrap(outcome: Receipt | KVTransferError) -> Receipt:
    if isinstance(outcome, KVTransferError):
        raise copy(outcome)
    return outcome
