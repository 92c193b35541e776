"""The clients of a worker, blocking and asyncio."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Generator, Iterator, Sequence
from contextlib import aclosing, asynccontextmanager, closing, contextmanager, suppress
from typing import Any, Generic, TypeVar
from weakref import WeakKeyDictionary

import grpc

from kvtransfer.client.base import AsyncioClient, Awaited, BlockingClient, Client
from kvtransfer.client.values import Logprobs, Report, Sampling, Step, WorkerInfo, check_logprobs
from kvtransfer.errors import (
    InvalidRequestError,
    InvalidTicketError,
    KVTransferError,
    PeerUnavailableError,
)
from kvtransfer.keys import Prompt, PromptLike
from kvtransfer.rpc.channel import PEER_TIMEOUT
from kvtransfer.rpc.codec import prompt_to_proto
from kvtransfer.rpc.status import typed_errors
from kvtransfer.rpc.ticket import Ticket
from kvtransfer.rpc.trust import Address, Trust
from kvtransfer.rpc.v1 import connector_pb2, connector_pb2_grpc, worker_pb2_grpc
from kvtransfer.rpc.v1 import worker_pb2 as pb

REQUEST_TIMEOUT = 3600.0
_TICKET_WAIT_SECONDS = 0.25
"""How long a cancelled prefill waits for a ticket on its way, so as to give it back."""

_encoded: WeakKeyDictionary[Prompt, pb.Prompt] = WeakKeyDictionary()

# What the calls return: a value or a generator when blocking, and the asyncio form otherwise.
_Info = TypeVar("_Info")
_Reports = TypeVar("_Reports")
_Steps = TypeVar("_Steps")
_Nothing = TypeVar("_Nothing")


class _WorkerCalls(Client, Generic[_Info, _Reports, _Steps, _Nothing]):
    def __init__(
        self, address: str, *, trust: Trust | None = None, peer_timeout: float = PEER_TIMEOUT
    ) -> None:
        super().__init__(address, trust, peer_timeout)
        self._timeout = peer_timeout
        self._worker = worker_pb2_grpc.WorkerStub(self._channel)
        self._connector = connector_pb2_grpc.ConnectorStub(self._channel)

    def describe(self) -> _Info:
        """Return the worker's role, layout, limits and counters."""
        request = connector_pb2.DescribeRequest()
        return self._call(
            lambda: self._start(self._worker.Describe, request, self._timeout),
            WorkerInfo.from_proto,
        )

    def watch(self) -> _Reports:
        """Stream the worker's whole state, and then each change of its cache or load."""
        return self._watch(caller="")

    def _watch(self, caller: str) -> _Reports:
        request = pb.WatchRequest(caller=caller)
        return self._stream(
            lambda: self._start(self._worker.Watch, request, None), Report.from_proto
        )

    def decode(
        self,
        prompt: PromptLike,
        sampling: Sampling | None,
        ticket: Ticket | None = None,
        *,
        n: int = 1,
        generated: Sequence[int] = (),
        prompt_logprobs: int | None = None,
        request_id: str = "",
        timeout: float = REQUEST_TIMEOUT,
    ) -> _Steps:
        """Generate from the ticket's KV, or without one from scratch. Closing it cancels.

        The steps of `n` samples are interleaved. To carry on from what was `generated` elsewhere,
        keep the prompt and the sampling as they were; a ticket must then cover both.

        KV holds no logits, so with `prompt_logprobs` this worker computes the prompt itself. To
        keep the transfer, ask `prefill` for them instead. With no `sampling`, it only scores.
        """

        def start() -> Any:
            try:
                shared = _request_fields(prompt, ticket, prompt_logprobs, request_id)
                sent = sampling.to_proto() if sampling else None
                request = pb.DecodeRequest(**shared, sampling=sent, n=n, generated=generated)
            except (TypeError, ValueError) as error:
                names = "prompt, n, generated, prompt_logprobs or request_id"
                raise InvalidRequestError(f"{names} cannot be sent: {error}") from None
            return self._start(self._worker.Decode, request, timeout)

        return self._stream(start, Step.from_proto)

    def drop(self, request_id: str, sample: int) -> _Nothing:
        """End one sample of this client's `decode`, after its first step. The others go on."""
        request = pb.DropRequest(request_id=request_id, sample=sample)
        return self._call(lambda: self._start(self._worker.Drop, request, self._timeout))

    def _offer_cached(self, prompt: PromptLike, timeout: float) -> Any:
        request = pb.OfferCachedRequest(prompt=_encode(prompt))
        return self._stream(
            lambda: self._start(self._worker.OfferCached, request, timeout), Ticket.from_proto
        )

    def _prefill(self, shared: dict[str, Any], to_store: bool, timeout: float) -> Any:
        request = pb.PrefillRequest(**shared, to_store=to_store)
        return self._start(self._worker.Prefill, request, timeout)

    def _release(self, ticket: Ticket) -> _Nothing:
        """Give a ticket back. Callers ignore a failure, since the lease then expires by itself."""
        if len(ticket.sources) != 1:
            raise InvalidTicketError("release a ticket of several ranks through a Connector")
        request = ticket.sources[0].reader()
        return self._call(lambda: self._start(self._connector.Release, request, self._timeout))


def _request_fields(
    prompt: PromptLike, ticket: Ticket | None, prompt_logprobs: int | None, request_id: str
) -> dict[str, Any]:
    """Return the fields that the requests to prefill and to decode share."""
    check_logprobs("prompt_logprobs", prompt_logprobs)
    return {
        "request_id": request_id,
        "prompt": _encode(prompt),
        "ticket": ticket.to_proto() if ticket else None,
        "prompt_logprobs": prompt_logprobs,
    }


def _encode(prompt: PromptLike) -> pb.Prompt:
    """Encode a prompt once for prefill and decode. Its tokens are most of either call's work."""
    if (message := _encoded.get(prompt := Prompt.of(prompt))) is None:
        _encoded[prompt] = message = prompt_to_proto(prompt)
    return message


class _PrefillEvents:
    """The stream of a prefill, whose first event has the ticket."""

    def __init__(self, first: object, events: Any, address: Address) -> None:
        if not isinstance(first, pb.PrefillEvent) or not first.HasField("ticket"):
            raise PeerUnavailableError(f"{address} sent no ticket")
        self.ticket = Ticket.from_proto(first.ticket)
        self.cached_tokens = first.cached_tokens
        """How many of the prompt's tokens the worker had cached, or pulled."""
        self.spent = False
        """Internal. Set once a decode worker has used the ticket, to spare giving it back."""
        self._scores: list[Logprobs] = []
        self._events, self._address = events, address

    def _on_event(self, event: pb.PrefillEvent, on_progress: Callable[[int], object]) -> None:
        if event.HasField("watermark"):
            on_progress(event.watermark.tokens)
        self._scores += map(Logprobs.from_proto, event.done.prompt_logprobs)


class Prefill(_PrefillEvents):
    """A prefill in progress. Its ticket can be used at once: a pull waits for the KV."""

    def wait(
        self, *, on_progress: Callable[[int], object] = lambda tokens: None
    ) -> tuple[Logprobs, ...]:
        """Wait until the prompt is computed. If asked for, return its logprobs from token 1 on.

        `on_progress` is called with the number of tokens that are computed so far.
        """
        with typed_errors(self._address):
            for event in self._events:
                self._on_event(event, on_progress)
        return tuple(self._scores)


class AsyncPrefill(_PrefillEvents):
    """The asyncio form of `Prefill`."""

    async def wait(
        self, *, on_progress: Callable[[int], object] = lambda tokens: None
    ) -> tuple[Logprobs, ...]:
        with typed_errors(self._address):
            while (event := await self._events.read()) is not grpc.aio.EOF:
                self._on_event(event, on_progress)
        return tuple(self._scores)


class WorkerClient(
    _WorkerCalls[WorkerInfo, Generator[Report, None, None], Generator[Step, None, None], None],
    BlockingClient,
):
    """The blocking client of a worker. Safe to share among threads."""

    @contextmanager
    def offer_cached(
        self, prompt: PromptLike, *, timeout: float = REQUEST_TIMEOUT
    ) -> Iterator[Ticket | None]:
        """Get a ticket for as much of the prompt as is cached. Leaving the block revokes it."""
        with closing(self._offer_cached(prompt, timeout)) as tickets:
            yield next(tickets, None)

    @contextmanager
    def prefill(
        self,
        prompt: PromptLike,
        ticket: Ticket | None = None,
        *,
        prompt_logprobs: int | None = None,
        to_store: bool = False,
        request_id: str = "",
        timeout: float = REQUEST_TIMEOUT,
    ) -> Iterator[Prefill]:
        """Have the prompt computed. Leaving the block gives back a ticket that nobody pulled.

        With a `ticket` from `offer_cached`, the worker pulls that much instead of computing it.
        With `to_store`, `wait` returns only once the worker's store has had the prompt.
        """
        shared = _request_fields(prompt, ticket, prompt_logprobs, request_id)
        events = self._prefill(shared, to_store, timeout)
        prefill = None
        try:
            with typed_errors(self._address):
                prefill = Prefill(next(events, None), events, self._address)
            yield prefill
        finally:
            events.cancel()
            if prefill is not None:
                with suppress(KVTransferError):
                    self._release(prefill.ticket)


class AsyncWorkerClient(
    _WorkerCalls[
        Awaited[WorkerInfo], AsyncGenerator[Report, None], AsyncGenerator[Step, None], Awaited[None]
    ],
    AsyncioClient,
):
    """The asyncio form of `WorkerClient`. Create it in the event loop that will use it."""

    @asynccontextmanager
    async def offer_cached(
        self, prompt: PromptLike, *, timeout: float = REQUEST_TIMEOUT
    ) -> AsyncIterator[Ticket | None]:
        async with aclosing(self._offer_cached(prompt, timeout)) as tickets:
            yield await anext(tickets, None)

    @asynccontextmanager
    async def prefill(
        self,
        prompt: PromptLike,
        ticket: Ticket | None = None,
        *,
        prompt_logprobs: int | None = None,
        to_store: bool = False,
        request_id: str = "",
        timeout: float = REQUEST_TIMEOUT,
    ) -> AsyncIterator[AsyncPrefill]:
        shared = _request_fields(prompt, ticket, prompt_logprobs, request_id)
        events = self._prefill(shared, to_store, timeout)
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

    async def _open(self, events: Any) -> AsyncPrefill:
        with typed_errors(self._address):
            return AsyncPrefill(await events.read(), events, self._address)

    async def _give_back(self, events: Any, opening: asyncio.Task[AsyncPrefill]) -> None:
        """Cancel the call and release its ticket. A cancel revokes nothing once prefill is done."""
        with suppress(TimeoutError, KVTransferError):
            try:
                prefill = await asyncio.wait_for(opening, _TICKET_WAIT_SECONDS)
            finally:
                events.cancel()
            await self._release(prefill.ticket)
