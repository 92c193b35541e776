"""The destination's handle on one pull.

    RESERVED -> READING -> CONFIRMING -> READY
    on cancel or error -> DRAINING -> FREED, through QUARANTINED if the drain is unproven

Every write to the blocks happens inside `PullState.writing`. Once the outcome is decided no write
can start, and once those in progress have ended it is announced. So a pull is never done while
its blocks may still change, and a cancellation never waits for a peer.
"""

import asyncio
import logging
import secrets
import threading
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from kvtransfer.errors import (
    DeadlineExceededError,
    InvalidRequestError,
    KVTransferError,
    PullCancelledError,
    QuarantinedError,
    TransferError,
)

DRAIN_SECONDS = 1.0
"""A write takes far less. One that has not ended after this long is quarantined."""

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Receipt:
    """Every source rank has confirmed that its lease held while these bytes were read."""

    transport: str
    """Joined by "+" if the source ranks differ."""
    tokens: int
    bytes: int
    """Read from the sources, in their dtype."""
    seconds: float
    """Without the wait for the source to fill its offer."""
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
    def __init__(self) -> None:
        self.announced: Future[Receipt | KVTransferError] = Future()
        self.decided: Future[None] = Future()
        self.verdict: Receipt | KVTransferError | None = None
        self._writers = 0
        self._lock = threading.Lock()

    def decide(self, outcome: Receipt | KVTransferError) -> None:
        """The first decision stands."""
        with self._lock:
            if self.verdict is not None:
                return
            self.verdict, drained = outcome, not self._writers
        if drained:
            self.announced.set_result(outcome)
        self.decided.set_result(None)

    def fail(self, error: BaseException) -> None:
        if not isinstance(error, KVTransferError):
            log.error("a pull failed unexpectedly", exc_info=error)
        self.decide(error if isinstance(error, TransferError) else TransferError(str(error)))

    def check(self) -> None:
        if self.verdict is not None:
            raise PullCancelledError("the pull has ended")

    @contextmanager
    def writing(self) -> Iterator[None]:
        with self._lock:
            self.check()
            self._writers += 1
        try:
            yield
        finally:
            with self._lock:
                self._writers -= 1
                outcome = None if self._writers else self.verdict
            if outcome is not None:
                self.announced.set_result(outcome)


class Pull:
    """Until it is done, its blocks may be written: neither read them nor reuse them."""

    def __init__(self, outcome: PullState) -> None:
        self._outcome = outcome

    def result(self, timeout: float | None = None) -> Receipt:
        """The receipt, or a TransferError; either way nothing writes to the blocks any more.

        So a timeout, or Ctrl-C, cancels the pull and lets it drain. Should that not end, the
        error is QuarantinedError, and the blocks are safe only once the pull is done.
        """
        try:
            if not self.done():  # Its callbacks run before anyone else hears of the decision.
                self._outcome.decided.result(timeout)
        except TimeoutError:
            self._outcome.decide(DeadlineExceededError(f"the pull took more than {timeout:g} s"))
        except BaseException:
            self.cancel()
            self._drain()
            raise
        return _unwrap(self._drain())

    def _drain(self, seconds: float = DRAIN_SECONDS) -> Receipt | KVTransferError:
        try:
            return self._outcome.announced.result(seconds)
        except TimeoutError:
            raise QuarantinedError(
                f"{self._outcome.verdict}, and a write to its blocks has not ended; "
                "reuse them only once the pull is done"
            ) from None

    def cancel(self) -> None:
        """Returns at once. The pull is done when the copy in progress has ended."""
        self._outcome.decide(PullCancelledError("the pull was cancelled"))

    def done(self) -> bool:
        return self._outcome.announced.done()

    def add_done_callback(self, callback: Callable[["Pull"], object]) -> None:
        """It may run on any thread, and must not block."""
        self._outcome.announced.add_done_callback(lambda _: callback(self))

    def __await__(self) -> Generator[Any, None, Receipt]:
        return self._wait().__await__()

    async def _wait(self) -> Receipt:
        try:
            await asyncio.shield(asyncio.wrap_future(self._outcome.decided))
        except asyncio.CancelledError:
            self.cancel()
            await self._drain_async()
            raise
        return _unwrap(await self._drain_async())

    async def _drain_async(self) -> Receipt | KVTransferError:
        try:
            await asyncio.wait(
                [asyncio.wrap_future(self._outcome.announced)], timeout=DRAIN_SECONDS
            )
        except asyncio.CancelledError:
            self._drain()  # Block, rather than leave while the blocks may still change.
            raise
        return self._drain(0)


def _unwrap(outcome: Receipt | KVTransferError) -> Receipt:
    if isinstance(outcome, KVTransferError):
        raise outcome
    return outcome
