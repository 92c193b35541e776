"""A client of Valkey or Redis: of one server, or of a cluster."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import islice
from threading import Lock
from typing import Any
from urllib.parse import SplitResult, urlsplit

from kvtransfer.rpc.trust import Address
from kvtransfer.store.backends.base import TIMEOUT, import_extra

_TIMEOUTS = {"socket_timeout": TIMEOUT, "socket_connect_timeout": TIMEOUT}
_BATCH = 1000


class ValkeyBackend:
    """The URL names a server, or some nodes of a cluster with commas. The first to answer says
    which it is."""

    def __init__(self, url: SplitResult) -> None:
        login, at, hosts = url.netloc.rpartition("@")
        self._login, self._named = login + at, hosts.split(",")
        for host in self._named:
            _ = urlsplit(f"//{host}").port  # It raises for a bad one.
        self._module, self._url = import_extra("valkey", "valkey"), url
        self._module.Valkey.from_url(self._url_of(self._named[0]))  # And this for a bad option.
        self._learnt: list[str] = []
        """The cluster's nodes, through which it is found again if those in the URL are gone."""
        self._connected: Any = None
        self._connecting = Lock()

    def _url_of(self, host: str) -> str:
        return self._url._replace(netloc=self._login + host).geturl()

    @property
    def _client(self) -> Any:
        with self._connecting:
            client, (*others, last) = self._connected, dict.fromkeys([*self._named, *self._learnt])
            for host in others:
                with suppress(
                    self._module.ValkeyError, self._module.exceptions.ValkeyClusterException
                ):
                    client = client or self._connect(host)
            self._connected = client = client or self._connect(last)
            return client

    def _connect(self, host: str) -> Any:
        server = self._module.Valkey.from_url(url := self._url_of(host), **_TIMEOUTS)
        try:
            server.execute_command("CLUSTER SLOTS")
        except self._module.ResponseError:  # It is no cluster, or a proxy hides that it is.
            return server
        server.close()
        once = {"cluster_error_retry_attempts": 1, "require_full_coverage": False}
        cluster = self._module.ValkeyCluster.from_url(url, **once, **_TIMEOUTS)
        self._learnt = [str(Address(node.host, node.port)) for node in cluster.get_nodes()]
        return cluster

    def _each(self, command: str, names: Sequence[str]) -> list[int]:
        """Run a command once for each name, since a cluster's names lie on several nodes."""
        batch = self._client.pipeline(transaction=False)
        for name in names:
            batch.execute_command(command, name)
        return list(batch.execute())

    def _batches_under(self, prefix: str) -> Iterator[list[str]]:
        names = (name.decode() for name in self._client.scan_iter(f"{prefix}*", _BATCH))
        while batch := list(islice(names, _BATCH)):
            yield batch

    def has(self, names: Sequence[str], touch: bool = False) -> list[bool]:
        return [*map(bool, self._each("TOUCH" if touch else "EXISTS", names))]

    def get(self, name: str) -> bytes | None:
        value: bytes | None = self._client.get(name)
        return value

    def put(self, name: str, pieces: Sequence[bytes | memoryview], replace: bool = False) -> None:
        self._client.set(name, b"".join(pieces))

    def delete(self, names: Sequence[str]) -> None:
        self._each("UNLINK", names)

    def delete_under(self, prefix: str) -> None:
        for names in self._batches_under(prefix):
            self.delete(names)

    def sizes_under(self, prefix: str) -> dict[str, int]:
        sizes: dict[str, int] = {}
        for names in self._batches_under(prefix):
            sizes.update(zip(names, self._each("STRLEN", names), strict=True))
        return sizes

    def check_health(self) -> None:
        """Connect anew, since another node may have taken a lost one's slots."""
        self._connected = None
        is_cluster = isinstance(client := self._client, self._module.ValkeyCluster)
        client.ping(**{"target_nodes": client.PRIMARIES} if is_cluster else {})
