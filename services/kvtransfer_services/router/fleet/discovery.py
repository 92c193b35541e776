"""Turns the names and URLs that an operator lists into the addresses of workers."""

import asyncio
import ipaddress
import logging
import re
import socket
from dataclasses import dataclass, field, replace

from kvtransfer.errors import ConfigError
from kvtransfer.rpc.trust import Address

KV_PORT_METRIC = "vllm:kvtransfer_kv_port"
KV_PORT = 14579
"""vLLM's default for `kv_port`, where our connector describes the worker. Under SGLang that is
the bootstrap port."""
_URL = re.compile(r"(https?)://([^/?]+?)(:[0-9]+)?(?:/|/v1/?)?(?:\?(.*))?")
_QUERY = re.compile(
    r"(?:kv_port=([0-9]{1,5})(?:&|$))?((?:node=[^&]+(?:&|$))*)(?:rank=([0-9]{1,4}))?"
)


log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Target:
    """An embedded worker's `host:port`, or the URL of a vLLM or SGLang worker."""

    address: Address
    scheme: str = ""
    kv_port: int = KV_PORT
    name: str = field(default="", compare=False)
    """The host as it was listed, which is what a certificate names."""
    nodes: tuple[str, ...] = field(default=(), compare=False)
    """The hosts of the headless nodes whose engines are behind this URL, in order of rank."""
    rank: int | None = None
    """Which of the engines behind the URL it is, if there are several."""
    node: str = ""
    """That engine's host, if it is not the URL's."""

    @classmethod
    def parse(cls, text: str) -> "Target":
        if "://" not in text:
            return cls(Address.parse(text))
        query = (url := _URL.fullmatch(text)) and _QUERY.fullmatch(url[4] or "")
        if not (url and query) or "@" in text or int(query[1] or 0) > 65535:
            raise ConfigError(
                "a vLLM worker's URL is http://HOST:PORT or https://HOST:PORT, "
                f"followed by ?kv_port=N if its kv_port is not {KV_PORT}, by &node=HOST for each "
                "headless node, and by nothing else"
            )
        scheme, host, port, _ = url.groups()
        address = Address.parse(host + (port or (":443" if scheme == "https" else ":80")))
        nodes = (Address.parse(f"{each}:0").host for each in re.findall("node=([^&]+)", query[2]))
        rank = int(query[3]) if query[3] else None
        return cls(address, scheme, int(query[1] or KV_PORT), address.host, tuple(nodes), rank)

    def __str__(self) -> str:
        query = "" if self.kv_port == KV_PORT else f"?kv_port={self.kv_port}"
        if self.rank is not None:
            query = f"?kv_port={self.kv_port}&rank={self.rank}"
        return f"{self.scheme}://{self.address}{query}" if self.scheme else str(self.address)

    @property
    def watched(self) -> Address:
        """The address at which the worker speaks gRPC."""
        host = self.node or self.address.host
        return Address(host, self.kv_port) if self.scheme else self.address

    def engines(self, metrics: str) -> list["Target"]:
        """Return a target for each data-parallel engine that the URL's /metrics name, if any.

        If one is on a node that the URL does not name, vLLM must go on balancing them itself.
        """
        found = [
            (dict(re.findall(r'(\w+)="(\d+)"', labels)), int(float(port)))
            for labels, port in re.findall(rf"^{KV_PORT_METRIC}\{{(.*)\}} (\S+)$", metrics, re.M)
        ]
        engines = sorted({(int(each["rank"]), int(each["node"]), port) for each, port in found})
        hosts = "", *self.nodes
        if any(node >= len(hosts) for _, node, _ in engines):
            log.warning("%s has engines on other nodes; add &node=HOST to its URL for each", self)
            return []
        return [
            replace(self, kv_port=port, rank=rank if len(engines) > 1 else None, node=hosts[node])
            for rank, node, port in engines
            if self.rank in (None, rank)
        ]

    @property
    def is_name(self) -> bool:
        """Whether it may stand for many workers. `localhost` is one, in whichever family."""
        try:
            ipaddress.ip_address(self.address.host)
        except ValueError:
            return not self.address.is_loopback
        return False

    async def resolve(self) -> list["Target"]:
        """Look up the name, and return a target for each of its addresses. Raises OSError."""
        host, port = self.address.host, self.address.port
        try:
            found = await asyncio.to_thread(socket.getaddrinfo, host, port, type=socket.SOCK_STREAM)
        except UnicodeError as error:  # How Python refuses an empty or overlong label.
            raise OSError(str(error)) from None
        addresses = {Address(str(where[0]), port) for *_, where in found}
        return [replace(self, address=address) for address in sorted(addresses, key=str)]
