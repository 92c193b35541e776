"""The Worker service of worker.proto: from its messages to the two roles, and back."""

import logging
import threading
from collections.abc import Callable, Generator, Iterator
from contextlib import closing, contextmanager, suppress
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
        scored = _prompt_logprobs(request)
        with (
            self._ticket(request, usable=scored is None) as message,
            self._admit("prefill", request, context) as call,
        ):
            prefix = None if message is None else Ticket.from_proto(message)
            adapter, prompt = self._worker.adapter, _prompt(request.prompt)
            yield from _run(prefill, adapter, call, prompt, prefix, scored, request.to_store)

    def Decode(self, request: pb.DecodeRequest, context: grpc.ServicerContext) -> Iterator[pb.Step]:
        scored, generates = _prompt_logprobs(request), request.HasField("sampling")
        with (
            self._ticket(request, usable=generates and scored is None) as ticket,
            self._admit("decode", request, context) as call,
        ):
            adapter, prompt = self._worker.adapter, _prompt(request.prompt)
            if generates:
                sampling = Sampling.from_proto(request.sampling)
                n, generated = request.n if request.HasField("n") else 1, list(request.generated)
                steps = _run(decode, adapter, call, prompt, sampling, ticket, n, generated, scored)
            else:
                steps = score(adapter, call, prompt, scored)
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

    @contextmanager
    def _ticket(self, request: _Request, usable: bool) -> Iterator[connector_pb2.Ticket | None]:
        """Yield the ticket to pull. KV holds no logits, so a call that scores cannot use one."""
        ticket = request.ticket if request.HasField("ticket") else None
        if ticket is not None and not usable:
            self._release(ticket)
            ticket = None
        try:
            yield ticket
        except BaseException:
            # Refused or cancelled, perhaps before its pull: the source need not wait for expiry.
            if ticket is not None:
                self._release(ticket)
            raise

    def _release(self, ticket: connector_pb2.Ticket) -> None:
        with suppress(InvalidTicketError):
            self._worker.connector.release(Ticket.from_proto(ticket))

    @contextmanager
    def _admit(self, role: str, request: _Request, context: grpc.ServicerContext) -> Iterator[Call]:
        worker = self._worker
        if role != worker.settings.role:
            raise InvalidRequestError(
                f"this worker's role is {worker.settings.role}; send the request to a {role} worker"
            )
        tracing.adopt(tracing.REQUEST_ID.get() or request.request_id)
        log.debug("%s of %d tokens", role, len(request.prompt.tokens))
        timeout, backlog = worker.settings.stall_timeout, len(request.prompt.tokens)
        with worker.active.admit(call := Call(request.request_id, context, timeout, backlog)):
            worker.adapter.counters.add("requests")
            worker.reporter.wake()
            yield call


def _run(
    role: Callable[..., Iterator[_Event]], *arguments: object
) -> Generator[_Event, None, None]:
    """Run a role. If the store leaves its blocks in quarantine, retry in others without loads."""
    try:
        yield from role(*arguments, retry=False)
    except StoreQuarantinedError:  # It has yielded nothing yet.
        yield from role(*arguments, retry=True)


def _prompt_logprobs(request: _Request) -> int | None:
    return request.prompt_logprobs if request.HasField("prompt_logprobs") else None


def _prompt(message: pb.Prompt) -> Prompt:
    prompt = prompt_from_proto(message)
    if prompt.adapter or prompt.media:
        raise InvalidRequestError(
            "the embedded engine takes no adapter or media; use a vLLM worker"
        )
    return prompt
