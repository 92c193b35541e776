"""Tokens and certificates, as they lie in files. No message here ever quotes one."""

import json
import logging
import os
from pathlib import Path
from typing import NamedTuple

from kvtransfer.errors import ConfigError

_MAX_FILE_BYTES = 1 << 20

log = logging.getLogger(__name__)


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


class TokenFile:
    """One token, or during a rotation two, each on its own line."""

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
        lines = (line.strip() for line in _read("--token-file", self._path).splitlines())
        tokens = tuple(check_token(line, f"a token in {self._path}") for line in lines if line)
        if not 1 <= len(tokens) <= 2:
            raise ConfigError(
                f"--token-file {self._path} has {len(tokens)} tokens; "
                "write one, or during a rotation two, each on its own line"
            )
        return tokens

    @property
    def tokens(self) -> tuple[str, ...]:
        """As the file is now. One that is damaged or gone must not open the door, or shut it."""
        (seen, tokens), version = self._known, self._version()
        if version != seen:
            try:
                tokens = self._parse()
                self._known = version, tokens
                log.info("read %d cluster token(s) from %s", len(tokens), self._path)
            except ConfigError as error:  # It may pass, so the next call tries again.
                if version != self._warned_of:
                    log.warning("keeping the cluster tokens as they were: %s", error)
                self._warned_of = version
        return tokens


class Certificates(NamedTuple):
    """Each in PEM."""

    chain: bytes | None
    key: bytes | None
    authority: bytes | None

    def __repr__(self) -> str:
        return "Certificates(...)"

    @classmethod
    def load(cls, cert: str | None, key: str | None, ca: str | None) -> "Certificates":
        """Checks them too, since gRPC would only say that each handshake failed."""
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
