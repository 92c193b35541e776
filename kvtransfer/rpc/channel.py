"""Client channels, with the options that keep every wait bounded."""

import grpc

from kvtransfer.rpc.trust import Address

PEER_TIMEOUT = 8.0
"""Seconds of silence after which a peer is given up."""

MAX_MESSAGE_BYTES = 64 << 20


def _options(peer_timeout: float) -> list[tuple[str, int]]:
    ping_ms = max(int(peer_timeout * 1000 / 4), 100)
    return [
        ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
        ("grpc.enable_http_proxy", 0),
        ("grpc.enable_retries", 0),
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


def dial(address: Address, peer_timeout: float = PEER_TIMEOUT) -> grpc.Channel:
    return grpc.insecure_channel(f"dns:///{address}", _options(peer_timeout))


def dial_async(address: Address, peer_timeout: float = PEER_TIMEOUT) -> grpc.aio.Channel:
    return grpc.aio.insecure_channel(f"dns:///{address}", _options(peer_timeout))
