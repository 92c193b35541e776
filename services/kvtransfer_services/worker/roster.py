"""The calls that a worker holds, and whether it takes another."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from kvtransfer.errors import OverloadedError, PeerUnavailableError
from kvtransfer_services.worker.call import Call


class Roster:
    def __init__(self, seats: int) -> None:
        self.draining = False
        self._seats = seats
        self._calls: set[Call] = set()
        self._lock = threading.Lock()

    @property
    def calls(self) -> list[Call]:
        with self._lock:
            return list(self._calls)

    def check_open(self) -> None:
        if self.draining:
            raise PeerUnavailableError("the worker is draining; send the request to another")

    @contextmanager
    def seat(self, call: Call) -> Iterator[None]:
        with self._lock:
            self.check_open()
            if len(self._calls) >= self._seats:
                raise OverloadedError(
                    f"the worker already has {self._seats} requests; retry, or add workers"
                )
            self._calls.add(call)
        try:
            yield
        finally:
            with self._lock:
                self._calls.remove(call)
