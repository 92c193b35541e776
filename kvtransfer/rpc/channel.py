"""Client channels, with the options that keep every wait bounded."""

from functools import partial
from types import ModuleType
from typing import Any

import grpc

from kvtransfer.rpc.trust import Address, Trust

PEER_TIMEOUT = 8.0
"""Seconds of silence after which a peer is given up."""

MAX_MESSAGE_BYTES = 64 << 20


def _options(peer_timeout: float) -> list[tuple[str, int | str]]:
    ping_ms = max(int(peer_timeout * 1000 / 4), 100)
    return [
        ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
        ("grpc.enable_http_proxy", 0),
        ("grpc.enable_retries", 0),
        # A name that moved would otherwise stay lost for 30 s.
        ("grpc.dns_min_time_between_resolutions_ms", 1000),
        # Channels would otherwise share connections, and with them a dead peer's back-off.
        ("grpc.use_local_subchannel_pool", 1),
        ("grpc.initial_reconnect_backoff_ms", 100),
        ("grpc.max_reconnect_backoff_ms", 1000),
        ("grpc.min_reconnect_backoff_ms", 4 * ping_ms),  # Despite its name, the connect timeout.
        # Pings end a stream from a frozen peer, which no deadline on a whole stream could do.
        ("grpc.keepalive_time_ms", ping_ms),
        ("grpc.keepalive_timeout_ms", 3 * ping_ms),
        ("grpc.http2.ping_timeout_ms", 3 * ping_ms),
        ("grpc.http2.max_pings_without_data", 0),
    ]


def _open(api: ModuleType, address: Address, trust: Trust, timeout: float = PEER_TIMEOUT) -> Any:
    """Open a channel with `grpc` or `grpc.aio`, which gives up on a peer after `timeout`."""
    target, options = f"dns:///{address}", _options(timeout)
    if trust.certificates is None:
        return api.insecure_channel(target, options)
    if trust.tls_name:
        options.append(("grpc.ssl_target_name_override", trust.tls_name))
    chain, key, authority = trust.certificates
    return api.secure_channel(target, grpc.ssl_channel_credentials(authority, key, chain), options)


dial = partial(_open, grpc)
dial_async = partial(_open, grpc.aio)
