"""How a client makes a gRPC call, blocking or with asyncio.

The worker's and the store's calls are each written once, on top of `Client`. Mixing in
`BlockingClient` or `AsyncioClient` decides whether they return values or awaitables.
"""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Callable, Coroutine, Generator
from typing import Any, Self, TypeVar

import grpc

from kvtransfer.rpc.channel import PEER_TIMEOUT, dial, dial_async
from kvtransfer.rpc.status import typed_errors
from kvtransfer.rpc.tracing import metadata
from kvtransfer.rpc.trust import Address, Trust

_Value = TypeVar("_Value")
Awaited = Coroutine[Any, Any, _Value]
Start = Callable[[], Any]
"""Builds a request and starts its call."""


class Client(ABC):
    """A channel to one daemon. `trust` defaults to the environment's."""

    _dial: Callable[[Address, Trust, float], Any]

    def __init__(self, address: str, trust: Trust | None, timeout: float = PEER_TIMEOUT) -> None:
        self._address, self._trust = Address.parse(address), trust or Trust.from_environment()
        self._channel = self._dial(self._address, self._trust, timeout)
        self._releases: set[asyncio.Task[None]] = set()

    def _start(self, rpc: Any, request: object, timeout: float | None) -> Any:
        return rpc(request, timeout=timeout, metadata=metadata(self._trust))

    @abstractmethod
    def _call(self, start: Start, parse: Callable[[Any], object] = lambda reply: None) -> Any:
        """Make a unary call, and parse its reply. A failure raises one of our own errors."""

    @abstractmethod
    def _stream(self, start: Start, parse: Callable[[Any], object]) -> Any:
        """Yield the parsed replies of a stream. Closing the generator cancels the call.

        The call starts with the first read, so a stream that is never read holds nothing.
        """


class BlockingClient(Client):
    """Makes each call on the caller's thread."""

    _dial = staticmethod(dial)

    def _call(self, start: Start, parse: Callable[[Any], object] = lambda reply: None) -> Any:
        with typed_errors(self._address):
            return parse(start())

    def _stream(
        self, start: Start, parse: Callable[[Any], _Value]
    ) -> Generator[_Value, None, None]:
        call = start()
        try:
            with typed_errors(self._address):
                yield from map(parse, call)
        finally:
            call.cancel()

    def close(self) -> None:
        self._channel.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class AsyncioClient(Client):
    """Makes each call in the event loop in which the client was created."""

    _dial = staticmethod(dial_async)

    async def _call(self, start: Start, parse: Callable[[Any], object] = lambda reply: None) -> Any:
        with typed_errors(self._address):
            return parse(await start())

    async def _stream(
        self, start: Start, parse: Callable[[Any], _Value]
    ) -> AsyncGenerator[_Value, None]:
        call = start()
        try:
            with typed_errors(self._address):
                while (message := await call.read()) is not grpc.aio.EOF:
                    yield parse(message)
        finally:
            call.cancel()

    def _release_later(self, release: Awaited[None]) -> None:
        """Run a clean-up in its own task, which outlives a cancelled caller and delays no other."""
        self._releases.add(task := asyncio.create_task(release))
        task.add_done_callback(self._releases.discard)

    async def close(self) -> None:
        await asyncio.gather(*self._releases)
        await self._channel.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()
