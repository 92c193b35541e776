"""The tier in a distributed store, which does its own sharding, replication and eviction."""

from contextlib import suppress
from urllib.parse import urlsplit

from kvtransfer.errors import ConfigError
from kvtransfer.rpc.trust import Trust
from kvtransfer.store.backends.base import Backend
from kvtransfer.store.backends.mooncake import MooncakeBackend
from kvtransfer.store.backends.valkey import ValkeyBackend

_SCHEMES = ("mooncake", "valkey", "valkeys", "redis", "rediss", "mooncake+etcd")


def open_backend(url: str, trust: Trust) -> Backend:
    """Make the client for a URL. No error repeats the URL, which may hold a password."""
    with suppress(ValueError):
        parts = urlsplit(url)
        if parts.scheme in _SCHEMES and parts.hostname:
            is_mooncake = parts.scheme.startswith("mooncake")
            return MooncakeBackend(parts, trust) if is_mooncake else ValkeyBackend(parts)
    raise ConfigError(
        f"--backend must be SCHEME://HOST[:PORT], with a scheme from {', '.join(_SCHEMES)}"
    )
