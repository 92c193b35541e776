"""A client of Mooncake Store."""

from collections.abc import Sequence
from threading import Lock
from typing import Any
from urllib.parse import SplitResult, parse_qsl

from kvtransfer.errors import ConfigError
from kvtransfer.rpc.trust import Trust
from kvtransfer.settings import parse_size
from kvtransfer.store.backends.base import import_extra

_BUFFER_BYTES = 256 << 20
"""Every value passes through this buffer, so all those in flight must fit in it."""
_NOT_FOUND = -704


class MooncakeBackend:
    """The URL names the master, or with `mooncake+etcd` the etcd in which masters elect one."""

    def __init__(self, url: SplitResult, trust: Trust) -> None:
        if not trust.beyond_loopback:
            raise ConfigError(
                "Mooncake's client listens on every address, without authentication; "
                "set KVTRANSFER_TOKEN, or pass --insecure, on a network that you trust"
            )
        options = {"host": "127.0.0.1", "segment": "0", "protocol": "tcp", "devices": ""}
        options["metadata"], given = "P2PHANDSHAKE", dict(parse_qsl(url.query))
        if unknown := given.keys() - options:
            raise ConfigError(f"--backend has {min(unknown)}=; choose from {', '.join(options)}")
        options |= given
        self._module = import_extra("mooncake.store", "mooncake")
        self._setup = (
            options["host"],
            options["metadata"],
            parse_size(options["segment"]),
            _BUFFER_BYTES,
            options["protocol"],
            options["devices"],
            _master(url),
        )
        self._connected: Any = None
        self._connecting = Lock()

    @property
    def _client(self) -> Any:
        with self._connecting:
            if self._connected is None:
                client = self._module.MooncakeDistributedStore()
                _check("reach its master", client.setup(*self._setup))
                self._connected = client
            return self._connected

    def has(self, names: Sequence[str], touch: bool = False) -> list[bool]:
        """Mooncake renews the lease of each value that is asked about, and evicts by that."""
        found = self._client.batch_is_exist(list(names))
        _check("look entries up", *found)
        return [*map(bool, found)]

    def get(self, name: str) -> bytes | None:
        value: bytes | None = self._client.get(name) or None
        if value is None and self.has([name])[0]:
            raise OSError("Mooncake has an entry, but could not read it")
        return value

    def put(self, name: str, pieces: Sequence[bytes | memoryview], replace: bool = False) -> None:
        put = self._client.upsert_parts if replace else self._client.put_parts
        _check("store an entry; does any client lend it a segment?", put(name, *pieces))

    def delete(self, names: Sequence[str]) -> None:
        statuses = self._client.batch_remove(list(names), True)
        _check("delete entries", *(each for each in statuses if each != _NOT_FOUND))

    def delete_under(self, prefix: str) -> None:
        _check("delete entries", self._client.remove_by_regex(f"^{prefix}", True))

    def sizes_under(self, prefix: str) -> None:
        """Its client has no call that lists names."""

    def check_health(self) -> None:
        self.has(["kvtransfer"])


def _master(url: SplitResult) -> str:
    """Return the master's address as Mooncake spells it."""
    if url.scheme == "mooncake":
        return url.netloc if url.port else f"{url.netloc}:50051"
    hosts = (url._replace(netloc=host) for host in url.netloc.split(","))
    return "etcd://" + ";".join(h.netloc if h.port else f"{h.netloc}:2379" for h in hosts)


def _check(action: str, *statuses: int) -> None:
    if (status := min(statuses, default=0)) < 0:
        raise OSError(f"Mooncake, with status {status}, could not {action}")
