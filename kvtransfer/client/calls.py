"""What the blocking and the asyncio client share: their settings and their requests."""

from collections.abc import Sequence
from typing import Any
from weakref import WeakKeyDictionary

from kvtransfer.client.values import Sampling, check_logprobs
from kvtransfer.errors import InvalidRequestError, InvalidTicketError, PeerUnavailableError
from kvtransfer.keys import Prompt
from kvtransfer.rpc.codec import prompt_to_proto
from kvtransfer.rpc.ticket import Ticket
from kvtransfer.rpc.tracing import metadata
from kvtransfer.rpc.trust import Address, Trust
from kvtransfer.rpc.v1 import (
    connector_pb2,
    connector_pb2_grpc,
    vllm_pb2,
    vllm_pb2_grpc,
    worker_pb2,
    worker_pb2_grpc,
)

_encoded: WeakKeyDictionary[Prompt, worker_pb2.Prompt] = WeakKeyDictionary()


def _encode(prompt: Prompt) -> worker_pb2.Prompt:
    """It goes to prefill and then to decode, and its tokens are most of the work of either call."""
    if (message := _encoded.get(prompt)) is None:
        _encoded[prompt] = message = prompt_to_proto(prompt)
    return message


class Calls:
    """Starts each call on a channel of either kind."""

    def __init__(self, address: Address, channel: Any, trust: Trust, timeout: float) -> None:
        self._address, self._timeout = address, timeout
        self._trust = trust
        self._worker = worker_pb2_grpc.WorkerStub(channel)
        self._named = vllm_pb2_grpc.VllmCallsStub(channel)
        self._connector = connector_pb2_grpc.ConnectorStub(channel)

    def describe(self) -> Any:
        request = connector_pb2.DescribeRequest()
        return self._worker.Describe(request, timeout=self._timeout, metadata=metadata(self._trust))

    def watch(self, caller: str = "") -> Any:
        request = worker_pb2.WatchRequest(caller=caller)
        return self._worker.Watch(request, metadata=metadata(self._trust))

    def recount(self, name: str) -> Any:
        request = vllm_pb2.VllmCall(name=name)
        return self._named.GetHandoffs(
            request, timeout=self._timeout, metadata=metadata(self._trust)
        )

    def abandon(self, name: str) -> Any:
        request = vllm_pb2.VllmCall(name=name)
        return self._named.Abandon(request, timeout=self._timeout, metadata=metadata(self._trust))

    def offer_cached(self, prompt: Prompt | Sequence[int], timeout: float) -> Any:
        request = worker_pb2.OfferCachedRequest(prompt=_encode(Prompt.of(prompt)))
        return self._worker.OfferCached(request, timeout=timeout, metadata=metadata(self._trust))

    def prefill(
        self,
        prompt: Prompt | Sequence[int],
        ticket: Ticket | None,
        prompt_logprobs: int | None,
        to_store: bool,
        request_id: str,
        timeout: float,
    ) -> Any:
        check_logprobs("prompt_logprobs", prompt_logprobs)
        request = worker_pb2.PrefillRequest(
            to_store=to_store,
            request_id=request_id,
            prompt=_encode(Prompt.of(prompt)),
            prompt_logprobs=prompt_logprobs,
            ticket=ticket.to_proto() if ticket else None,
        )
        return self._worker.Prefill(request, timeout=timeout, metadata=metadata(self._trust))

    def decode(
        self,
        prompt: Prompt | Sequence[int],
        sampling: Sampling | None,
        ticket: Ticket | None,
        n: int,
        generated: Sequence[int],
        prompt_logprobs: int | None,
        request_id: str,
        timeout: float,
    ) -> Any:
        check_logprobs("prompt_logprobs", prompt_logprobs)
        try:
            request = worker_pb2.DecodeRequest(
                request_id=request_id,
                prompt=_encode(Prompt.of(prompt)),
                sampling=sampling.to_proto() if sampling else None,
                ticket=ticket.to_proto() if ticket else None,
                prompt_logprobs=prompt_logprobs,
                n=n,
                generated=generated,
            )
        except (TypeError, ValueError) as error:
            raise InvalidRequestError(f"n or generated cannot be sent: {error}") from None
        return self._worker.Decode(request, timeout=timeout, metadata=metadata(self._trust))

    def drop(self, request_id: str, sample: int) -> Any:
        request = worker_pb2.DropRequest(request_id=request_id, sample=sample)
        return self._worker.Drop(request, timeout=self._timeout, metadata=metadata(self._trust))

    def release(self, ticket: Ticket) -> Any:
        if len(ticket.sources) != 1:
            raise InvalidTicketError("release a ticket of several ranks through a Connector")
        source = ticket.sources[0]
        request = connector_pb2.Reader(incarnation=source.incarnation, lease=source.lease)
        return self._connector.Release(
            request, timeout=self._timeout, metadata=metadata(self._trust)
        )

    def ticket_in(self, event: object) -> Ticket:
        if not isinstance(event, worker_pb2.PrefillEvent) or not event.HasField("ticket"):
            raise PeerUnavailableError(f"{self._address} sent no ticket")
        return Ticket.from_proto(event.ticket)
