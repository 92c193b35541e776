"""The asyncio client of a worker. It mirrors the blocking one."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Coroutine, Sequence
from contextlib import aclosing, asynccontextmanager, suppress
from functools import partial
from typing import Any, Self, TypeVar

import grpc

from kvtransfer.client.blocking import REQUEST_TIMEOUT
from kvtransfer.client.calls import Calls
from kvtransfer.client.values import Logprobs, Report, Sampling, Step, WorkerInfo
from kvtransfer.errors import KVTransferError
from kvtransfer.keys import Prompt
from kvtransfer.rpc.channel import PEER_TIMEOUT, dial_async
from kvtransfer.rpc.status import typed_errors
from kvtransfer.rpc.ticket import Ticket
from kvtransfer.rpc.trust import Address, Trust

_TICKET_ON_ITS_WAY = 0.25
_Value = TypeVar("_Value")


class AsyncPrefill:
    """A prefill in progress. Its ticket can be used at once: a pull waits for the KV."""

    def __init__(self, ticket: Ticket, cached_tokens: int, events: Any, address: Address) -> None:
        self.ticket = ticket
        self.cached_tokens = cached_tokens
        """How many of the prompt's tokens the worker had cached, or pulled."""
        self.spent = False
        """Internal. Set once a decode worker has used the ticket, to spare giving it back."""
        self._scores: list[Logprobs] = []
        self._events, self._address = events, address

    async def wait(
        self, *, on_progress: Callable[[int], object] = lambda tokens: None
    ) -> tuple[Logprobs, ...]:
        """Return once the prompt is computed: if asked for, its logprobs from token 1 on.

        `on_progress` hears how many of its tokens are computed so far.
        """
        with typed_errors(self._address):
            while (event := await self._events.read()) is not grpc.aio.EOF:
                if event.HasField("watermark"):
                    on_progress(event.watermark.tokens)
                self._scores += map(Logprobs.from_proto, event.done.prompt_logprobs)
        return tuple(self._scores)


class AsyncWorkerClient:
    """Create it in the event loop that will use it. `trust` defaults to the environment's."""

    def __init__(
        self, address: str, *, trust: Trust | None = None, peer_timeout: float = PEER_TIMEOUT
    ) -> None:
        self._address, trust = Address.parse(address), trust or Trust.from_environment()
        self._channel = dial_async(self._address, trust, peer_timeout)
        self._calls = Calls(self._address, self._channel, trust, peer_timeout)
        self._releases: set[asyncio.Task[None]] = set()

    async def describe(self) -> WorkerInfo:
        with typed_errors(self._address):
            return WorkerInfo.from_proto(await self._calls.describe())

    def watch(self) -> AsyncGenerator[Report, None]:
        """The worker's whole state, and then each change of its cache or load."""
        return self._read(self._calls.watch, Report.from_proto)

    @asynccontextmanager
    async def offer_cached(
        self, prompt: Prompt | Sequence[int], *, timeout: float = REQUEST_TIMEOUT
    ) -> AsyncIterator[Ticket | None]:
        """A ticket for as much of the prompt as is cached. Leaving the block revokes it."""
        call = partial(self._calls.offer_cached, prompt, timeout)
        async with aclosing(self._read(call, Ticket.from_proto)) as tickets:
            yield await anext(tickets, None)

    @asynccontextmanager
    async def prefill(
        self,
        prompt: Prompt | Sequence[int],
        ticket: Ticket | None = None,
        *,
        prompt_logprobs: int | None = None,
        to_store: bool = False,
        request_id: str = "",
        timeout: float = REQUEST_TIMEOUT,
    ) -> AsyncIterator[AsyncPrefill]:
        """Have the prompt computed. Leaving the block gives back a ticket that nobody pulled.

        With a `ticket` from `offer_cached`, the worker pulls that much instead of computing it.
        With `to_store`, `wait` returns only once the worker's store has had the prompt.
        """
        events = self._calls.prefill(prompt, ticket, prompt_logprobs, to_store, request_id, timeout)
        opening, spent = asyncio.create_task(self._open(events)), False
        try:
            prefill = await asyncio.shield(opening)
            yield prefill
            spent = prefill.spent
        finally:
            if spent:
                events.cancel()
            else:
                self._release_later(self._give_back(events, opening))

    def _release_later(self, release: Coroutine[None, None, None]) -> None:
        """In its own task, so that it outlives a cancelled caller and delays no other."""
        self._releases.add(task := asyncio.create_task(release))
        task.add_done_callback(self._releases.discard)

    async def _open(self, events: Any) -> AsyncPrefill:
        with typed_errors(self._address):
            first = await events.read()
            ticket = self._calls.ticket_in(first)
        return AsyncPrefill(ticket, first.cached_tokens, events, self._address)

    async def _give_back(self, events: Any, opening: asyncio.Task[AsyncPrefill]) -> None:
        """Cancelling revokes nothing once the worker is done, so a ticket on its way is awaited."""
        # If this fails, the lease expires by itself.
        with suppress(TimeoutError, KVTransferError), typed_errors(self._address):
            try:
                prefill = await asyncio.wait_for(opening, _TICKET_ON_ITS_WAY)
            finally:
                events.cancel()
            await self._calls.release(prefill.ticket)

    def decode(
        self,
        prompt: Prompt | Sequence[int],
        sampling: Sampling | None,
        ticket: Ticket | None = None,
        *,
        n: int = 1,
        generated: Sequence[int] = (),
        prompt_logprobs: int | None = None,
        request_id: str = "",
        timeout: float = REQUEST_TIMEOUT,
    ) -> AsyncGenerator[Step, None]:
        """Generate from the ticket's KV, or without one from scratch. Closing it cancels.

        The steps of `n` samples are interleaved. To carry on from what was `generated` elsewhere,
        keep the prompt and the sampling as they were; a ticket must then cover both.

        KV holds no logits, so with `prompt_logprobs` this worker computes the prompt itself. To
        keep the transfer, ask `prefill` for them instead. With no `sampling`, it only scores.
        """
        asked = prompt, sampling, ticket, n, generated, prompt_logprobs, request_id, timeout
        return self._read(partial(self._calls.decode, *asked), Step.from_proto)

    async def drop(self, request_id: str, sample: int) -> None:
        """End one sample of this client's `decode`, after its first step. The others go on."""
        with typed_errors(self._address):
            await self._calls.drop(request_id, sample)

    async def _read(
        self, start: Callable[[], Any], parse: Callable[[Any], _Value]
    ) -> AsyncGenerator[_Value, None]:
        """The call starts with the first read, so that one which is never read holds nothing."""
        call = start()
        try:
            with typed_errors(self._address):
                while (message := await call.read()) is not grpc.aio.EOF:
                    yield parse(message)
        finally:
            call.cancel()

    async def close(self) -> None:
        await asyncio.gather(*self._releases)
        await self._channel.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()
