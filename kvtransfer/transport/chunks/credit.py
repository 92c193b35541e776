"""Credit-based flow control, which bounds the chunks and buffers that are in flight."""

import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from kvtransfer.errors import DeadlineExceededError

POLL_SECONDS = 0.05
"""How often a read that waits looks whether its pull has ended."""


class Credit:
    """A semaphore that serves its waiters in order, so a large transfer starves no small one."""

    def __init__(self, count: int, peer_timeout: float) -> None:
        # A silent peer's credit comes back after the timeout, unless its read cannot be recalled.
        self._patience, self._given = 1.2 * peer_timeout, 0.0
        self._free, self._waiting = count, deque[threading.Event]()
        self._lock = threading.Lock()

    def take(self, check: Callable[[], None] | None) -> bool:
        """Take one credit. Without `check`, never wait. With it, wait until it raises."""
        with self._lock:
            if self._free:
                self._free -= 1
                return True
            if check is None:
                return False
            self._waiting.append(granted := threading.Event())
        began = time.monotonic()
        try:
            while not granted.wait(POLL_SECONDS):
                check()
                if time.monotonic() - max(began, self._given) > self._patience:
                    raise DeadlineExceededError("every buffer is held by a read that does not end")
        except BaseException:
            with self._lock:
                if not granted.is_set():
                    self._waiting.remove(granted)
                    raise
            self.give()
            raise
        return True

    @contextmanager
    def held(self, check: Callable[[], None]) -> Iterator[None]:
        self.take(check)
        try:
            yield
        finally:
            self.give()

    def give(self) -> None:
        with self._lock:
            self._given = time.monotonic()
            if self._waiting:
                self._waiting.popleft().set()
            else:
                self._free += 1
