"""The asyncio client of a worker. It mirrors the blocking one."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress
from typing import Any, Self

import grpc

from kvtransfer.client.blocking import REQUEST_TIMEOUT
from kvtransfer.client.calls import Calls
from kvtransfer.client.values import Logprobs, Sampling, Step, WorkerInfo
from kvtransfer.errors import KVTransferError
from kvtransfer.keys import Prompt
from kvtransfer.rpc.channel import PEER_TIMEOUT, dial_async
from kvtransfer.rpc.status import typed_errors
from kvtransfer.rpc.ticket import Ticket
from kvtransfer.rpc.trust import Address


class AsyncPrefill:
    """A prefill in progress. Its ticket can be used at once: a pull waits for the KV."""

    def __init__(self, ticket: Ticket, cached_tokens: int, events: Any, address: Address) -> None:
        self.ticket = ticket
        self.cached_tokens = cached_tokens
        """How many of the prompt's tokens were in the worker's prefix cache."""
        self._scores: list[Logprobs] = []
        self._events, self._address = events, address

    async def wait(self) -> tuple[Logprobs, ...]:
        """Return once the prompt is computed: if asked for, its logprobs from token 1 on."""
        with typed_errors(self._address):
            while (event := await self._events.read()) is not grpc.aio.EOF:
                self._scores += map(Logprobs.from_proto, event.done.prompt_logprobs)
        return tuple(self._scores)


class AsyncWorkerClient:
    """Create it in the event loop that will use it. The token defaults to KVTRANSFER_TOKEN."""

    def __init__(
        self, address: str, *, token: str | None = None, peer_timeout: float = PEER_TIMEOUT
    ) -> None:
        self._address = Address.parse(address)
        self._channel = dial_async(self._address, peer_timeout)
        self._calls = Calls(self._address, self._channel, token, peer_timeout)
        self._releases: set[asyncio.Task[None]] = set()

    async def describe(self) -> WorkerInfo:
        with typed_errors(self._address):
            return WorkerInfo.from_proto(await self._calls.describe())

    @asynccontextmanager
    async def prefill(
        self,
        prompt: Prompt | Sequence[int],
        *,
        prompt_logprobs: int | None = None,
        request_id: str = "",
        timeout: float = REQUEST_TIMEOUT,
    ) -> AsyncIterator[AsyncPrefill]:
        """Have the prompt computed. Leaving the block gives back a ticket that nobody pulled."""
        events = self._calls.prefill(prompt, prompt_logprobs, request_id, timeout)
        ticket = None
        try:
            with typed_errors(self._address):
                first = await events.read()
                ticket = self._calls.ticket_in(first)
            yield AsyncPrefill(ticket, first.cached_tokens, events, self._address)
        finally:
            events.cancel()
            if ticket is not None:
                # In its own task, so that it outlives a cancelled caller and delays no other.
                task = asyncio.create_task(self._release(ticket))
                self._releases.add(task)
                task.add_done_callback(self._releases.discard)

    async def _release(self, ticket: Ticket) -> None:
        # If this fails, the lease expires by itself.
        with suppress(KVTransferError), typed_errors(self._address):
            await self._calls.release(ticket)

    async def decode(
        self,
        prompt: Prompt | Sequence[int],
        sampling: Sampling,
        ticket: Ticket | None = None,
        *,
        prompt_logprobs: int | None = None,
        request_id: str = "",
        timeout: float = REQUEST_TIMEOUT,
    ) -> AsyncGenerator[Step, None]:
        """Generate from the ticket's KV, or without one from scratch. Closing it cancels.

        KV holds no logits, so with `prompt_logprobs` this worker computes the prompt itself. To
        keep the transfer, ask `prefill` for them instead.
        """
        steps = self._calls.decode(prompt, sampling, ticket, prompt_logprobs, request_id, timeout)
        try:
            with typed_errors(self._address):
                async for step in steps:
                    yield Step.from_proto(step)
        finally:
            steps.cancel()

    async def close(self) -> None:
        await asyncio.gather(*self._releases)
        await self._channel.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()
