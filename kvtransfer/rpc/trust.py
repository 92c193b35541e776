"""Addresses, and who may listen on or dial them."""

import ipaddress
import os
import re
from dataclasses import dataclass, field

from kvtransfer.errors import ConfigError

# Strict, so that gRPC never reads an address as "unix:..." or another of its schemes.
_ADDRESS = re.compile(r"(?:\[([0-9A-Fa-f:.]+)\]|([A-Za-z0-9_.-]+)):([0-9]{1,5})")


@dataclass(frozen=True)
class Address:
    host: str
    port: int

    @classmethod
    def parse(cls, text: str) -> "Address":
        match = _ADDRESS.fullmatch(text)
        if match is None or int(match[3]) > 65535:
            raise ConfigError(
                f"{text!r} is not an address; write host:port, such as 127.0.0.1:7100 or [::1]:7100"
            )
        return cls(match[1] or match[2], int(match[3]))

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    @property
    def is_loopback(self) -> bool:
        try:
            return ipaddress.ip_address(self.host).is_loopback
        except ValueError:
            return self.host.lower() == "localhost"

    @property
    def is_wildcard(self) -> bool:
        return self.host in ("0.0.0.0", "::")


@dataclass(frozen=True)
class Trust:
    """Beyond loopback, a process needs the cluster token or an explicit `insecure`."""

    token: str | None = field(default=None, repr=False)
    insecure: bool = False

    @classmethod
    def of(cls, token: str | None = None, insecure: bool = False) -> "Trust":
        """Without a token, takes KVTRANSFER_TOKEN."""
        token = (os.environ.get("KVTRANSFER_TOKEN", "") if token is None else token).strip()
        if not (token.isascii() and token.isprintable()):
            raise ConfigError("the cluster token must be printable ASCII")
        return cls(token or None, insecure)

    def allows(self, address: Address) -> bool:
        return address.is_loopback or self.token is not None or self.insecure

    def check_bind(self, address: Address) -> None:
        if not self.allows(address):
            raise ConfigError(
                f"refusing to listen on {address.host}, which is not loopback, without a cluster "
                "token; set KVTRANSFER_TOKEN, or pass --insecure on a network that you trust"
            )

    @property
    def metadata(self) -> tuple[tuple[str, str], ...]:
        """What every gRPC call carries."""
        return (("authorization", f"Bearer {self.token}"),) if self.token else ()
