"""A backend as a tier: with our checksums, and a deadline that its client library may lack."""

import logging
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from threading import Event, Semaphore, Thread
from typing import TypeVar

from kvtransfer.errors import CorruptDataError, PeerUnavailableError
from kvtransfer.store.backends import TIMEOUT, Backend
from kvtransfer.store.record import FORMAT, HEADER_BYTES, Header
from kvtransfer.store.tier import Tally

_CALLS = 2
"""Values in transit at once. Each takes a few times its entry's size in memory."""
_PROBE_SECONDS = 1.0

_Result = TypeVar("_Result")
log = logging.getLogger(__name__)


def _name(key: bytes) -> str:
    return f"kvtransfer/{FORMAT}/{key.hex()}"


class Remote:
    """After a failure, that kind of call is a miss until the backend has answered a probe."""

    name = "backend"

    def __init__(self, backend: Backend) -> None:
        self.stats = Tally()
        self._backend, self._closed, self._warned = backend, Event(), set[str]()
        # A full backend must still be read, and a lookup must not queue behind a transfer.
        self._lanes = {kind: Semaphore(_CALLS) for kind in ("look up", "read", "write", "delete")}
        self._down: set[str] = set()
        Thread(target=self._probe, name="kvtransfer-backend", daemon=True).start()

    def extend(self, keys: Sequence[bytes], known: int) -> int:
        names = [_name(key) for key in keys[known:]]
        found = self._call("look up", lambda: self._backend.has(names)) if names else None
        return known + [*(found or ()), False].index(False)

    def read(self, key: bytes, parent: bytes, payload: memoryview) -> bool:
        if not (value := self._call("read", lambda: self._backend.get(_name(key)))):
            return False
        try:
            if len(body := memoryview(value)[HEADER_BYTES:]) != len(payload):
                raise CorruptDataError(f"it has {len(body)} bytes, not {len(payload)}")
            Header.parse(value[:HEADER_BYTES]).check(key, parent, body)
        except CorruptDataError as error:
            self.stats.errors += 1
            log.warning("%s in the backend is damaged, since %s", _name(key), error)
            self._call("delete", partial(self._delete, _name(key)))
            return False
        payload[:] = body
        return True

    def write(self, key: bytes, parent: bytes, payload: memoryview) -> bool:
        def put() -> bool:
            # Should this outlast its deadline and the slot be reused, the checksum would tell.
            self._backend.put(_name(key), b"".join([header, payload]))
            return True

        header = bytes(Header.of(key, parent, payload))
        return bool(self._call("write", put))

    def delete(self, keys: Sequence[bytes]) -> None:
        for name in map(_name, keys):
            if not self._call("delete", partial(self._delete, name)):
                raise PeerUnavailableError("the store's backend did not delete the entries; retry")

    def _delete(self, name: str) -> bool:
        self._backend.delete(name)
        return True

    def close(self) -> None:
        self._closed.set()

    def _probe(self) -> None:
        while not self._closed.wait(_PROBE_SECONDS):
            if self._down:
                with suppress(Exception):
                    self._within_deadline("look up", lambda: self._backend.has([_name(b"")]))
                    self._down.clear()

    def _call(self, kind: str, work: Callable[[], _Result]) -> _Result | None:
        """None if it failed."""
        if kind in self._down:
            return None
        try:
            result = self._within_deadline(kind, work)
        except Exception as error:  # Each client library has errors of its own.
            self.stats.errors += 1
            self._down.add(kind)
            if kind not in self._warned:
                log.warning("cannot %s entries in the backend: %r", kind, error)
            self._warned.add(kind)
            return None
        self._warned.discard(kind)
        return result

    def _within_deadline(self, kind: str, work: Callable[[], _Result]) -> _Result:
        """On a daemon thread, so that a call which hangs cannot hold up an exit."""

        def run() -> None:
            try:
                future.set_result(work())
            except Exception as error:
                future.set_exception(error)
            finally:
                lane.release()

        lane, future, deadline = self._lanes[kind], Future[_Result](), time.monotonic() + TIMEOUT
        if not lane.acquire(timeout=TIMEOUT):
            raise TimeoutError
        try:
            Thread(target=run, name="kvtransfer-backend", daemon=True).start()
        except RuntimeError:
            lane.release()
            raise
        return future.result(deadline - time.monotonic())
