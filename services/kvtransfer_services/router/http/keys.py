"""The API keys that a router accepts."""

import hashlib

from kvtransfer.errors import ConfigError
from kvtransfer.rpc.trust import TokenFile


class KeyFile(TokenFile):
    """A file with an API key on each line. A line that begins with # is a comment."""

    flag, what = "--api-key-file", "API key"

    def _choose(self, lines: list[str]) -> list[str]:
        if not (keys := [line for line in lines if not line.startswith("#")]):
            raise ConfigError(f"--api-key-file {self._path} has no key; write one on each line")
        return keys


class ApiKeys:
    """The key of --api-key, and those that --api-key-file has now."""

    def __init__(self, key: str | None, file: str | None) -> None:
        self._own, self._file = [key] if key else [], KeyFile(file) if file else None
        self._listed: tuple[str, ...] = ()
        self._digests = set(map(_digest, self._own))

    def __bool__(self) -> bool:
        return bool(self._own or self._file)

    @property
    def first(self) -> str | None:
        return next(iter(self._own or (self._file.tokens if self._file else ())), None)

    def accepts(self, key: str) -> bool:
        """Whether that is one of them. Hashes are compared, so the time taken reveals nothing."""
        if self._file and (listed := self._file.tokens) is not self._listed:
            self._listed, self._digests = listed, set(map(_digest, [*self._own, *listed]))
        return _digest(key) in self._digests


def _digest(key: str) -> bytes:
    return hashlib.sha256(key.encode()).digest()
