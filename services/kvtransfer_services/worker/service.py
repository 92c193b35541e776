"""The Worker service of worker.proto: from its messages to the two roles, and back."""

import logging
import threading
from collections.abc import Callable, Generator, Iterator
from contextlib import closing, contextmanager, suppress
from functools import partial
from typing import TYPE_CHECKING, TypeVar

import grpc

from kvtransfer import Prompt, Sampling, Ticket
from kvtransfer.errors import InvalidRequestError, InvalidTicketError, OverloadedError
from kvtransfer.rpc import tracing
from kvtransfer.rpc.codec import prompt_from_proto
from kvtransfer.rpc.v1 import connector_pb2
from kvtransfer.rpc.v1 import worker_pb2 as pb
from kvtransfer_services.worker.adapter import StoreQuarantinedError
from kvtransfer_services.worker.call import Call
from kvtransfer_services.worker.decode import decode, score
from kvtransfer_services.worker.prefill import prefill

if TYPE_CHECKING:
    from kvtransfer_services.worker.worker import Worker

_CACHED_OFFERS = 128
"""The most open offers of the prefix cache. Each holds a thread of the server."""

_Request = pb.PrefillRequest | pb.DecodeRequest
_Event = TypeVar("_Event")

log = logging.getLogger(__name__)


class WorkerService:
    def __init__(self, worker: "Worker") -> None:
        self._starting, self.opened = worker, threading.Event()
        self._offers = threading.Semaphore(_CACHED_OFFERS)

    @property
    def _worker(self) -> "Worker":
        """The worker, once it is whole. Its connector starts to serve an instant earlier."""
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
        with self._admit("prefill", request, context) as call:
            yield from _run(call, partial(prefill, self._worker.adapter, call, request.to_store))

    def Decode(self, request: pb.DecodeRequest, context: grpc.ServicerContext) -> Iterator[pb.Step]:
        with self._admit("decode", request, context) as call:
            adapter = self._worker.adapter
            if request.HasField("sampling"):
                sampling = Sampling.from_proto(request.sampling)
                n, generated = request.n if request.HasField("n") else 1, list(request.generated)
                steps = _run(call, partial(decode, adapter, call, sampling, n, generated))
            else:
                self._release(call.ticket)
                steps = score(adapter, call)
            with closing(steps):
                yield from (step.to_proto() for step in steps)

    def Drop(self, request: pb.DropRequest, context: grpc.ServicerContext) -> connector_pb2.Ack:
        if not request.request_id:
            raise InvalidRequestError("to drop a sample, give its decode call a request_id")
        for call in self._worker.active.calls:
            if (call.request_id, call.peer) == (request.request_id, context.peer()):
                call.drop(request.sample)
        return connector_pb2.Ack()

    def OfferCached(
        self, request: pb.OfferCachedRequest, context: grpc.ServicerContext
    ) -> Iterator[connector_pb2.Ticket]:
        worker = self._worker
        worker.active.check_open()
        # It does not count as a request, since the Decode call that follows it does.
        if not self._offers.acquire(blocking=False):
            raise OverloadedError("the worker has too many offers of its cache open; retry")
        try:
            with worker.adapter.offer_cached(_prompt(request.prompt), 1) as offer:
                if offer and context.add_callback(offer.revoke):
                    yield offer.ticket.to_proto()
                    offer.wait()
        finally:
            self._offers.release()

    def _release(self, ticket: connector_pb2.Ticket | None) -> None:
        if ticket is not None:
            with suppress(InvalidTicketError):
                self._worker.connector.release(Ticket.from_proto(ticket))

    @contextmanager
    def _admit(self, role: str, request: _Request, context: grpc.ServicerContext) -> Iterator[Call]:
        worker, settings = self._worker, self._worker.settings
        ticket = request.ticket if request.HasField("ticket") else None
        logprobs = request.prompt_logprobs if request.HasField("prompt_logprobs") else None
        if logprobs is not None:  # KV holds no logits, so a call that scores has no use for it.
            self._release(ticket)
            ticket = None
        try:
            if role != settings.role:
                raise InvalidRequestError(
                    f"this worker's role is {settings.role}; send the request to a {role} worker"
                )
            tracing.adopt(tracing.REQUEST_ID.get() or request.request_id)
            log.debug("%s of %d tokens", role, len(request.prompt.tokens))
            prompt, timeout = _prompt(request.prompt), settings.stall_timeout
            call = Call(request.request_id, context, timeout, prompt, ticket, logprobs)
            with worker.active.admit(call):
                worker.adapter.counters.add("requests")
                worker.reporter.wake()
                yield call
        except BaseException:
            # Refused or cancelled, perhaps before its pull: the source need not wait for expiry.
            self._release(ticket)
            raise


def _run(call: Call, role: Callable[[], Iterator[_Event]]) -> Generator[_Event, None, None]:
    """Run a role. If the store leaves its blocks in quarantine, run it again in others."""
    try:
        yield from role()
    except StoreQuarantinedError:  # It has yielded nothing yet.
        call.is_retry = True
        yield from role()


def _prompt(message: pb.Prompt) -> Prompt:
    prompt = prompt_from_proto(message)
    if prompt.adapter or prompt.media:
        raise InvalidRequestError(
            "the embedded engine takes no adapter or media; use a vLLM worker"
        )
    return prompt
