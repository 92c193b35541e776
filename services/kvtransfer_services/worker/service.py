"""The Worker service of worker.proto: from its messages to the two roles, and back."""

import logging
import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from typing import TYPE_CHECKING

import grpc

from kvtransfer import Prompt, Sampling, Ticket
from kvtransfer.errors import InvalidRequestError, InvalidTicketError, OverloadedError
from kvtransfer.rpc import tracing
from kvtransfer.rpc.codec import prompt_from_proto
from kvtransfer.rpc.v1 import connector_pb2
from kvtransfer.rpc.v1 import worker_pb2 as pb
from kvtransfer_services.worker.cached import offer_cached
from kvtransfer_services.worker.call import Call
from kvtransfer_services.worker.decode import decode, score
from kvtransfer_services.worker.prefill import prefill
from kvtransfer_services.worker.work import Work

if TYPE_CHECKING:
    from kvtransfer_services.worker.worker import Worker

_CACHED_OFFERS = 128
"""Each holds a thread of the server."""

_Request = pb.PrefillRequest | pb.DecodeRequest

log = logging.getLogger(__name__)


class WorkerService:
    def __init__(self, worker: "Worker") -> None:
        self._starting, self.opened = worker, threading.Event()
        self._offers = threading.Semaphore(_CACHED_OFFERS)

    @property
    def _worker(self) -> "Worker":
        """Its connector starts to serve an instant before the worker is whole."""
        if not self.opened.wait(self._starting.settings.peer_timeout):
            raise OverloadedError("the worker is still starting; retry")
        return self._starting

    def Describe(self, request: object, context: grpc.ServicerContext) -> pb.WorkerInfo:
        return self._worker.info().to_proto()

    def Watch(self, request: object, context: grpc.ServicerContext) -> Iterator[pb.Report]:
        for report in self._worker.reporter.watch(self._worker.info, context):
            yield report.to_proto()

    def Prefill(
        self, request: pb.PrefillRequest, context: grpc.ServicerContext
    ) -> Iterator[pb.PrefillEvent]:
        scored = _prompt_logprobs(request)
        with (
            self._ticket(request, usable=scored is None) as message,
            self._admit("prefill", request, context) as work,
        ):
            prefix = None if message is None else Ticket.from_proto(message)
            yield from work.run(prefill, _prompt(request.prompt), prefix, scored, request.to_store)

    def Decode(self, request: pb.DecodeRequest, context: grpc.ServicerContext) -> Iterator[pb.Step]:
        scored, generates = _prompt_logprobs(request), request.HasField("sampling")
        with (
            self._ticket(request, usable=generates and scored is None) as ticket,
            self._admit("decode", request, context) as work,
        ):
            prompt = _prompt(request.prompt)
            if generates:
                steps = work.run(
                    decode,
                    prompt,
                    Sampling.from_proto(request.sampling),
                    ticket,
                    n=request.n if request.HasField("n") else 1,
                    generated=list(request.generated),
                    prompt_logprobs=scored,
                )
            else:
                steps = score(work, prompt, scored)
            with closing(steps):
                yield from (step.to_proto() for step in steps)

    def Drop(self, request: pb.DropRequest, context: grpc.ServicerContext) -> connector_pb2.Ack:
        if not request.request_id:
            raise InvalidRequestError("to drop a sample, give its decode call a request_id")
        for call in self._worker.roster.calls:
            if (call.request_id, call.peer) == (request.request_id, context.peer()):
                call.drop(request.sample)
        return connector_pb2.Ack()

    def OfferCached(
        self, request: pb.OfferCachedRequest, context: grpc.ServicerContext
    ) -> Iterator[connector_pb2.Ticket]:
        worker = self._worker
        worker.roster.check_open()
        # It takes no seat, since it comes before the Decode call that the seat is counted for.
        if not self._offers.acquire(blocking=False):
            raise OverloadedError("the worker has too many offers of its cache open; retry")
        try:
            prompt, timeout = _prompt(request.prompt), worker.settings.stall_timeout
            with offer_cached(worker.engine, worker.connector, prompt, 1, timeout) as offer:
                if offer and context.add_callback(offer.revoke):
                    yield offer.ticket.to_proto()
                    offer.wait()
        finally:
            self._offers.release()

    @contextmanager
    def _ticket(self, request: _Request, usable: bool) -> Iterator[connector_pb2.Ticket | None]:
        """The ticket to pull. KV holds no logits, so it is of no use to one who must score."""
        ticket = request.ticket if request.HasField("ticket") else None
        if ticket is not None and not usable:
            self._give_back(ticket)
            ticket = None
        try:
            yield ticket
        except BaseException:
            # Refused or cancelled, perhaps before its pull: the source need not wait for expiry.
            if ticket is not None:
                self._give_back(ticket)
            raise

    def _give_back(self, ticket: connector_pb2.Ticket) -> None:
        with suppress(InvalidTicketError):
            self._worker.connector.release(Ticket.from_proto(ticket))

    @contextmanager
    def _admit(self, role: str, request: _Request, context: grpc.ServicerContext) -> Iterator[Work]:
        worker = self._worker
        if role != worker.settings.role:
            raise InvalidRequestError(
                f"this worker's role is {worker.settings.role}; send the request to a {role} worker"
            )
        tracing.adopt(tracing.REQUEST_ID.get() or request.request_id)
        log.debug("%s of %d tokens", role, len(request.prompt.tokens))
        timeout, backlog = worker.settings.stall_timeout, len(request.prompt.tokens)
        with worker.roster.seat(call := Call(request.request_id, context, timeout, backlog)):
            worker.counters.count_request()
            worker.reporter.wake()
            yield Work(worker.engine, worker.connector, worker.counters, call, worker.stored)


def _prompt_logprobs(request: _Request) -> int | None:
    return request.prompt_logprobs if request.HasField("prompt_logprobs") else None


def _prompt(message: pb.Prompt) -> Prompt:
    prompt = prompt_from_proto(message)
    if prompt.adapter or prompt.media:
        raise InvalidRequestError(
            "the embedded engine takes no adapter or media; use a vLLM worker"
        )
    return prompt
