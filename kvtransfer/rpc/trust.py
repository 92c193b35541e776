"""Addresses, tokens and certificates: who may listen and dial. No message quotes a secret."""

import hashlib
import hmac
import ipaddress
import json
import logging
import os
import re
import socket
from dataclasses import KW_ONLY, dataclass, field, fields
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from kvtransfer.errors import ConfigError

# Strict, so that gRPC never reads an address as "unix:..." or another of its schemes.
_ADDRESS = re.compile(r"(?:\[([0-9A-Fa-f:.]+)\]|([A-Za-z0-9_.-]+)):([0-9]{1,5})")
_TRUE = ("1", "true", "t", "yes", "y", "on")
_MAX_FILE_BYTES = 1 << 20
NEEDS_TOKEN = "set KVTRANSFER_TOKEN, or pass --insecure on a network that you trust"

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Address:
    host: str
    port: int

    def __post_init__(self) -> None:
        object.__setattr__(self, "host", self.host.strip("[]"))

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
    def family(self) -> socket.AddressFamily:
        return socket.AF_INET6 if ":" in self.host else socket.AF_INET

    def resolved(self) -> "Address":
        """Return the numeric address to listen on. A name's IPv4 address comes first."""
        found = socket.getaddrinfo(self.host, None, type=socket.SOCK_STREAM)
        return Address(str(min(found, key=lambda each: each[0])[4][0]), self.port)

    @property
    def is_loopback(self) -> bool:
        return _is_loopback(self.host)

    @property
    def is_wildcard(self) -> bool:
        return self.host in ("0.0.0.0", "::")


@lru_cache(maxsize=4096)
def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


class TokenFile:
    """A file with one token, or during a rotation two, each on its own line."""

    flag, what = "--token-file", "cluster token"

    def __init__(self, path: str) -> None:
        self._path = os.path.expanduser(path)
        self._known = self._version(), self._parse()
        self._warned_of: tuple[int, ...] | None = None

    def _version(self) -> tuple[int, ...]:
        try:
            found = os.stat(self._path)
        except OSError:
            return ()
        return found.st_ino, found.st_size, found.st_ctime_ns

    def _parse(self) -> tuple[str, ...]:
        lines = [line.strip() for line in _read(self.flag, self._path).splitlines() if line.strip()]
        return tuple(check_token(each, f"a token in {self._path}") for each in self._choose(lines))

    def _choose(self, lines: list[str]) -> list[str]:
        if not 1 <= len(lines) <= 2:
            raise ConfigError(
                f"--token-file {self._path} has {len(lines)} tokens; "
                "write one, or during a rotation two, each on its own line"
            )
        return lines

    @property
    def tokens(self) -> tuple[str, ...]:
        """The tokens in the file now. If it is damaged or gone, the last good ones stay."""
        (seen, tokens), version = self._known, self._version()
        if version != seen:
            try:
                tokens = self._parse()
                self._known = version, tokens
                log.info("read %d %s(s) from %s", len(tokens), self.what, self._path)
            except ConfigError as error:  # It may pass, so the next call tries again.
                if version != self._warned_of:
                    log.warning("keeping the %ss as they were: %s", self.what, error)
                self._warned_of = version
        return tokens


class Certificates(NamedTuple):
    """A certificate chain, its key and the peers' authority, each in PEM."""

    chain: bytes | None
    key: bytes | None
    authority: bytes | None

    def __repr__(self) -> str:
        return "Certificates(...)"

    @classmethod
    def load(cls, cert: str | None, key: str | None, ca: str | None) -> "Certificates":
        """Read and check the files, since gRPC would only say that each handshake failed."""
        import ssl

        if bool(cert) != bool(key):
            raise ConfigError("give --tls-cert and --tls-key together")
        files = (("--tls-cert", cert), ("--tls-key", key), ("--tls-ca", ca))
        loaded = cls(*(_read(flag, path).encode() if path else None for flag, path in files))
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        try:
            if cert and key:
                context.load_cert_chain(Path(cert).expanduser(), Path(key).expanduser(), "")
        except ssl.SSLError:
            raise ConfigError(
                f"--tls-cert {cert} and --tls-key {key} are not a PEM certificate and its key; "
                "the key must have no passphrase"
            ) from None
        try:
            if loaded.authority is not None:
                context.load_verify_locations(cadata=loaded.authority.decode("ascii", "ignore"))
        except (ssl.SSLError, ValueError):
            raise ConfigError(f"--tls-ca {ca} holds no PEM certificate") from None
        return loaded


@dataclass(frozen=True)
class Trust:
    """The cluster token and TLS. Beyond loopback, a process needs a token or `insecure`.

    Each option means the same as a daemon's flag of that name, in docs/configuration.md. Any `tls_`
    value makes encryption a requirement, for calls and for KV. Whatever listens then needs
    `tls_cert` and `tls_key`. Without `tls_ca`, the public authorities are trusted.
    """

    token: str | None = field(default=None, repr=False)
    _: KW_ONLY
    token_file: str | None = None
    insecure: bool = False
    tls_cert: str | None = None
    tls_key: str | None = None
    tls_ca: str | None = None
    tls_name: str | None = None
    tls_mutual: bool = False

    def __post_init__(self) -> None:
        token = check_token((self.token or "").strip(), "the cluster token")
        object.__setattr__(self, "token", token or None)
        if token and self.token_file:
            raise ConfigError("give either KVTRANSFER_TOKEN or --token-file, not both")
        if self.tls_mutual and not (self.tls_cert and self.tls_ca):
            raise ConfigError("--tls-mutual needs --tls-cert, --tls-key and --tls-ca")
        _ = self.tokens, self.certificates  # A bad file is refused now, and not at the first call.

    @classmethod
    def from_environment(cls, **given: Any) -> "Trust":
        """Take what is not given from KVTRANSFER_TOKEN, KVTRANSFER_TLS_CERT and so on."""
        for each in fields(cls):
            name = f"KVTRANSFER_{each.name.upper()}"
            if each.name not in given and (text := os.environ.get(name)):
                given[each.name] = _truth(name, text) if each.type is bool else text
        return cls(**given)

    @cached_property
    def _file(self) -> TokenFile | None:
        return TokenFile(self.token_file) if self.token_file else None

    @property
    def tokens(self) -> tuple[str, ...]:
        """The tokens that are accepted now. The first is sent."""
        return self._file.tokens if self._file else (self.token,) if self.token else ()

    @cached_property
    def certificates(self) -> Certificates | None:
        """The certificates, or None unless encryption is required."""
        if self.tls_cert or self.tls_key or self.tls_ca or self.tls_name:
            return Certificates.load(self.tls_cert, self.tls_key, self.tls_ca)
        return None

    @property
    def beyond_loopback(self) -> bool:
        return bool(self.token or self.token_file or self.insecure)

    def allows(self, address: Address) -> bool:
        return address.is_loopback or self.beyond_loopback

    def check_bind(self, address: Address) -> None:
        if not self.allows(address):
            raise ConfigError(
                f"refusing to listen on {address.host}, which is not loopback, without a cluster "
                f"token; {NEEDS_TOKEN}"
            )

    def accepts(self, bearer: str, method: str = "") -> bool:
        """Whether that is a cluster token, a token for this one method, or none is needed.

        The time taken reveals nothing.
        """
        given = _digest(bearer)
        tokens = [method_token(each, method) if method else each for each in self.tokens]
        matches = [hmac.compare_digest(given, _digest(token)) for token in tokens]
        return any(matches) or not tokens


def method_token(token: str, method: str) -> str:
    """Derive a token that opens one gRPC method, for a peer whose address a client has chosen."""
    return hmac.digest(token.encode(), method.encode(), "sha256").hex()


def _read(flag: str, path: str) -> str:
    try:
        with Path(path).expanduser().open("rb") as file:
            data = file.read(_MAX_FILE_BYTES)
        return data.decode(json.detect_encoding(data))  # Windows adds a BOM, or writes UTF-16.
    except OSError as error:
        raise ConfigError(f"cannot read {flag} {path}: {error.strerror}") from None
    except UnicodeError:
        raise ConfigError(f"{flag} {path} is not a text file") from None


def check_token(token: str, origin: str) -> str:
    if not (token.isascii() and token.isprintable() and len(token) <= 1024):
        raise ConfigError(f"{origin} must be printable ASCII, of at most 1,024 characters")
    return token


def _digest(token: str) -> bytes:
    """Hash a token to a fixed length, so that a comparison does not reveal its own."""
    return hashlib.sha256(token.encode(errors="replace")).digest()


def _truth(name: str, text: str) -> bool:
    word = text.strip().lower()
    if word not in (*_TRUE, "0", "false", "f", "no", "n", "off"):
        raise ConfigError(f"{name} is {text!r}; it must be true or false")
    return word in _TRUE
