"""An HTTP client that costs little enough to time a router with."""

import asyncio
import json
import ssl
import time
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from typing import cast

import httptools

from kvtransfer.errors import KVTransferError
from kvtransfer_services.bench.router.rig import HOST

_TIMEOUT = 120


def completion(fields: Mapping[str, object]) -> bytes:
    body = json.dumps(fields, separators=(",", ":")).encode()
    head = f"POST /v1/completions HTTP/1.1\r\nHost: {HOST}\r\nContent-Type: application/json\r\n"
    return f"{head}Content-Length: {len(body)}\r\n\r\n".encode() + body


class TimedConnection(asyncio.Protocol):
    """Sends one request at a time, and notes when each piece of its answer comes."""

    def __init__(self) -> None:
        self._parser = httptools.HttpResponseParser(self)
        self._ended = asyncio.Event()
        self.pieces: list[tuple[float, bytes]] = []

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        self._parser.feed_data(data)

    def on_body(self, body: bytes) -> None:
        self.pieces.append((time.perf_counter(), body))

    def on_message_complete(self) -> None:
        self._ended.set()

    def connection_lost(self, error: Exception | None) -> None:
        self._ended.set()

    async def ask(self, request: bytes, route: bytes = b"disaggregated") -> bytes:
        """Send a request and return its answer, which must show that it took this route."""
        self.pieces = []
        self._ended.clear()
        self.transport.write(request)
        async with asyncio.timeout(_TIMEOUT):
            await self._ended.wait()
        if route not in (answer := b"".join(piece for _, piece in self.pieces)):
            raise KVTransferError(f"a request was not served as {route.decode()}: {answer[:200]!r}")
        return answer


@asynccontextmanager
async def connect(port: int, tls: ssl.SSLContext | None = None) -> AsyncIterator[TimedConnection]:
    loop = asyncio.get_running_loop()
    _, connection = await loop.create_connection(TimedConnection, HOST, port, ssl=tls)
    try:
        yield connection
    finally:
        connection.transport.close()
