"""Turns the names and URLs that an operator lists into the addresses of workers."""

import asyncio
import ipaddress
import re
import socket
from dataclasses import dataclass, field, replace

from kvtransfer.errors import ConfigError
from kvtransfer.rpc.trust import Address

KV_PORT = 14579
"""vLLM's default for `kv_port`, where our connector describes the worker. Under SGLang that is
the bootstrap port."""
_URL = re.compile(r"(https?)://([^/?]+?)(:[0-9]+)?(?:/|/v1/?)?(?:\?kv_port=([0-9]{1,5}))?")


@dataclass(frozen=True)
class Target:
    """An embedded worker's `host:port`, or the URL of a vLLM or SGLang worker."""

    address: Address
    scheme: str = ""
    kv_port: int = KV_PORT
    name: str = field(default="", compare=False)
    """The host as it was listed, which is what a certificate names."""

    @classmethod
    def parse(cls, text: str) -> "Target":
        if "://" not in text:
            return cls(Address.parse(text))
        if (url := _URL.fullmatch(text)) is None or "@" in text or int(url[4] or 0) > 65535:
            raise ConfigError(
                "a vLLM worker's URL is http://HOST:PORT or https://HOST:PORT, "
                f"followed by ?kv_port=N if its kv_port is not {KV_PORT}, and by nothing else"
            )
        scheme, host, port, kv_port = url.groups()
        address = Address.parse(host + (port or (":443" if scheme == "https" else ":80")))
        return cls(address, scheme, int(kv_port or KV_PORT), address.host)

    def __str__(self) -> str:
        query = "" if self.kv_port == KV_PORT else f"?kv_port={self.kv_port}"
        return f"{self.scheme}://{self.address}{query}" if self.scheme else str(self.address)

    @property
    def watched(self) -> Address:
        """The address at which the worker speaks gRPC."""
        return Address(self.address.host, self.kv_port) if self.scheme else self.address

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
