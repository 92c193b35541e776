"""The tier in a distributed store, which does its own sharding, replication and eviction."""

import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from importlib import import_module
from threading import Event, Lock, Semaphore, Thread
from types import ModuleType
from typing import Any, Protocol, TypeVar
from urllib.parse import parse_qsl, urlsplit

from kvtransfer.errors import ConfigError, CorruptDataError, PeerUnavailableError
from kvtransfer.rpc.trust import Trust
from kvtransfer.settings import parse_size
from kvtransfer.store.record import FORMAT, HEADER_BYTES, Header, check_record
from kvtransfer.store.tier import TierCounters

TIMEOUT = 4.0
"""The timeout of one call, in seconds."""
_MAX_CALLS = 2
"""Calls of one kind at once. Each takes a few times its entry's size in memory."""
_PROBE_SECONDS = 1.0
_MOONCAKE_BUFFER = 256 << 20
_SCHEMES = ("mooncake", "valkey", "valkeys", "redis", "rediss")
_KINDS = ("look up", "read", "write", "delete")

_Result = TypeVar("_Result")


class Backend(Protocol):
    """A key-value store's client. It connects on first use. A call may block or raise anything."""

    def has(self, names: Sequence[str]) -> list[bool]: ...

    def get(self, name: str) -> bytes | None: ...

    def put(self, name: str, value: bytes) -> None: ...

    def delete(self, name: str) -> None: ...


def _import(module: str, extra: str) -> ModuleType:
    try:
        return import_module(module)
    except ImportError as error:
        raise ConfigError(
            f"--backend cannot load {module} ({error}); install kvtransfer's `{extra}` extra"
        ) from None


class ValkeyBackend:
    """A client of Valkey or Redis."""

    def __init__(self, url: str) -> None:
        timeouts = {"socket_timeout": TIMEOUT, "socket_connect_timeout": TIMEOUT}
        self._client = _import("valkey", "valkey").Valkey.from_url(url, **timeouts)

    def has(self, names: Sequence[str]) -> list[bool]:
        batch = self._client.pipeline(transaction=False)
        for name in names:
            batch.exists(name)
        return [bool(found) for found in batch.execute()]

    def get(self, name: str) -> bytes | None:
        value: bytes | None = self._client.get(name)
        return value

    def put(self, name: str, value: bytes) -> None:
        self._client.set(name, value)

    def delete(self, name: str) -> None:
        self._client.delete(name)


class MooncakeBackend:
    def __init__(self, url: str, trust: Trust) -> None:
        if not trust.beyond_loopback:
            raise ConfigError(
                "Mooncake's client listens on every address, without authentication; "
                "set KVTRANSFER_TOKEN, or pass --insecure, on a network that you trust"
            )
        options = {"host": "127.0.0.1", "segment": "0", "protocol": "tcp", "devices": ""}
        options["metadata"], parts = "P2PHANDSHAKE", urlsplit(url)
        given = dict(parse_qsl(parts.query))
        if unknown := given.keys() - options:
            raise ConfigError(f"--backend has {min(unknown)}=; choose from {', '.join(options)}")
        options |= given
        self._module = _import("mooncake.store", "mooncake")
        self._setup = (
            options["host"],
            options["metadata"],
            parse_size(options["segment"]),
            _MOONCAKE_BUFFER,
            options["protocol"],
            options["devices"],
            parts.netloc if parts.port else f"{parts.netloc}:50051",
        )
        self._connected: Any = None
        self._connecting = Lock()

    @property
    def _client(self) -> Any:
        with self._connecting:
            if self._connected is None:
                client = self._module.MooncakeDistributedStore()
                _check(client.setup(*self._setup), "reach its master")
                self._connected = client
            return self._connected

    def has(self, names: Sequence[str]) -> list[bool]:
        found = self._client.batch_is_exist(list(names))
        _check(min(0, *found), "look entries up")
        return [bool(each) for each in found]

    def get(self, name: str) -> bytes | None:
        return self._client.get(name) or None

    def put(self, name: str, value: bytes) -> None:
        _check(self._client.put(name, value), "store an entry; does any client lend it a segment?")

    def delete(self, name: str) -> None:
        if self.has([name])[0]:
            _check(self._client.remove(name, True), "delete an entry")


def _check(status: int, action: str) -> None:
    if status:
        raise OSError(f"Mooncake, with status {status}, could not {action}")


def open_backend(url: str, trust: Trust) -> Backend:
    """Make the client for a URL. No error repeats the URL, which may hold a password."""
    with suppress(ValueError):
        parts = urlsplit(url)
        if parts.scheme in _SCHEMES and parts.hostname:
            return MooncakeBackend(url, trust) if parts.scheme == "mooncake" else ValkeyBackend(url)
    raise ConfigError(
        f"--backend must be SCHEME://HOST[:PORT], with a scheme from {', '.join(_SCHEMES)}"
    )


def _name(key: bytes) -> str:
    return f"kvtransfer/{FORMAT}/{key.hex()}"


class BackendTier:
    """Makes a tier of a backend, by adding checksums and a timeout.

    After a failure, that kind of call is a miss until the backend has answered a health check.
    """

    name = "backend"

    def __init__(self, backend: Backend) -> None:
        self.stats = TierCounters()
        self._backend, self._closed, self._warned = backend, Event(), set[str]()
        # A full backend must still be read, and a lookup must not queue behind a transfer.
        self._permits = {kind: Semaphore(_MAX_CALLS) for kind in _KINDS}
        self._down: set[str] = set()
        Thread(target=self._probe, name="kvtransfer-backend", daemon=True).start()

    def lookup(self, keys: Sequence[bytes], known: int) -> int:
        if names := [_name(key) for key in keys[known:]]:
            with suppress(PeerUnavailableError):
                found = self._call("look up", lambda: self._backend.has(names))
                return known + [*found, False].index(False)
        return known

    def read(self, key: bytes, parent: bytes, payload: memoryview) -> bool:
        with suppress(PeerUnavailableError):
            if value := self._call("read", lambda: self._backend.get(_name(key))):
                body = memoryview(value)[HEADER_BYTES:]
                try:
                    check_record(value[:HEADER_BYTES], key, parent, body, len(payload))
                    payload[:] = body
                    return True
                except CorruptDataError as error:
                    self.stats.report(f"{_name(key)} in the backend is damaged, since {error}")
                    self.delete([key])
        return False

    def write(self, key: bytes, parent: bytes, payload: memoryview) -> bool:
        # If the call outlasts its timeout and the slot is reused, the checksum will not match.
        pieces = bytes(Header.of(key, parent, payload)), payload
        with suppress(PeerUnavailableError):
            self._call("write", lambda: self._backend.put(_name(key), b"".join(pieces)))
            return True
        return False

    def delete(self, keys: Sequence[bytes]) -> None:
        for key in keys:
            self._call("delete", partial(self._backend.delete, _name(key)))

    def close(self) -> None:
        self._closed.set()

    def _probe(self) -> None:
        while not self._closed.wait(_PROBE_SECONDS):
            if self._down:
                with suppress(Exception):
                    self._with_timeout("look up", lambda: self._backend.has([_name(b"")]))
                    self._down.clear()

    def _call(self, kind: str, work: Callable[[], _Result]) -> _Result:
        """Return the result of `work`, unless it fails or its kind of call is down."""
        if kind not in self._down:
            try:
                result = self._with_timeout(kind, work)
                self._warned.discard(kind)
                return result
            except Exception as error:  # Each client library has errors of its own.
                self._down.add(kind)
                problem = f"cannot {kind} entries in the backend: {error!r}"
                self.stats.report(problem, repeated=kind in self._warned)
                self._warned.add(kind)
        raise PeerUnavailableError(f"the store's backend did not {kind} the entries; retry")

    def _with_timeout(self, kind: str, work: Callable[[], _Result]) -> _Result:
        """Run `work` on a daemon thread, so that a call which hangs cannot hold up an exit."""

        def run() -> None:
            try:
                future.set_result(work())
            except Exception as error:
                future.set_exception(error)
            finally:
                permits.release()

        permits, future = self._permits[kind], Future[_Result]()
        deadline = time.monotonic() + TIMEOUT
        if not permits.acquire(timeout=TIMEOUT):
            raise TimeoutError
        try:
            Thread(target=run, name="kvtransfer-backend", daemon=True).start()
        except RuntimeError:
            permits.release()
            raise
        return future.result(deadline - time.monotonic())
