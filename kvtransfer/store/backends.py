"""Distributed stores that we stand on. Sharding, replication and eviction are theirs."""

import threading
from collections.abc import Callable, Sequence
from importlib import import_module
from types import ModuleType
from typing import Any, Protocol
from urllib.parse import parse_qsl, urlsplit

from kvtransfer.errors import ConfigError
from kvtransfer.rpc.trust import Trust
from kvtransfer.store.sizes import parse_size

TIMEOUT = 4.0
"""Seconds for one call."""
_MOONCAKE_BUFFER = 256 << 20


class Backend(Protocol):
    """Named values. A call may raise anything, or block; making one connects to nothing."""

    def has(self, names: Sequence[str]) -> list[bool]: ...

    def get(self, name: str) -> bytes | None: ...

    def put(self, name: str, value: bytes) -> None: ...

    def delete(self, name: str) -> None: ...


def _load(module: str, extra: str) -> ModuleType:
    try:
        return import_module(module)
    except ImportError as error:
        raise ConfigError(
            f"--backend cannot load {module} ({error}); install kvtransfer's `{extra}` extra"
        ) from None


class Valkey:
    """Also Redis."""

    def __init__(self, url: str, trust: Trust) -> None:
        timeouts = {"socket_timeout": TIMEOUT, "socket_connect_timeout": TIMEOUT}
        self._client = _load("valkey", "valkey").Valkey.from_url(url, **timeouts)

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


class Mooncake:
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
        self._module = _load("mooncake.store", "mooncake")
        self._setup = (
            options["host"],
            options["metadata"],
            parse_size("--backend's segment", options["segment"], least=0),
            _MOONCAKE_BUFFER,
            options["protocol"],
            options["devices"],
            parts.netloc if parts.port else f"{parts.netloc}:50051",
        )
        self._connected: Any = None
        self._connecting = threading.Lock()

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


_SCHEMES: dict[str, Callable[[str, Trust], Backend]] = {
    "mooncake": Mooncake,
    **dict.fromkeys(["valkey", "valkeys", "redis", "rediss"], Valkey),
}


def open_backend(url: str, trust: Trust) -> Backend:
    """Its errors never repeat the URL, which may hold a password."""
    try:
        parts = urlsplit(url)
        if parts.scheme in _SCHEMES and parts.hostname:
            return _SCHEMES[parts.scheme](url, trust)
    except ValueError:
        pass
    raise ConfigError(
        f"--backend must be SCHEME://HOST[:PORT], with a scheme from {', '.join(_SCHEMES)}"
    )
