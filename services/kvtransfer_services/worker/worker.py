"""A worker: one engine, one connector over its cache, and the Worker service on their port."""

import logging
import secrets
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from typing import Self

import grpc
from prometheus_client.core import Metric

from kvtransfer import Prompt, Sampling, Ticket, WorkerInfo
from kvtransfer.client.reports import Reporter
from kvtransfer.connector.hosted import HostedConnector
from kvtransfer.connector.routes import check_transport, resolve_ucx_devices
from kvtransfer.errors import (
    InvalidRequestError,
    InvalidTicketError,
    OverloadedError,
)
from kvtransfer.rpc import tracing
from kvtransfer.rpc.codec import prompt_from_proto
from kvtransfer.rpc.server import Service, check_port, server_credentials
from kvtransfer.rpc.trust import Address
from kvtransfer.rpc.v1 import connector_pb2
from kvtransfer.rpc.v1 import worker_pb2 as pb
from kvtransfer_services.engine.engine import Engine
from kvtransfer_services.worker.cached import offer_cached
from kvtransfer_services.worker.call import Call
from kvtransfer_services.worker.counters import Counters
from kvtransfer_services.worker.decode import decode, score
from kvtransfer_services.worker.metrics import describe
from kvtransfer_services.worker.prefill import prefill
from kvtransfer_services.worker.roster import Roster
from kvtransfer_services.worker.settings import WorkerSettings
from kvtransfer_services.worker.stored import Stored
from kvtransfer_services.worker.work import Work

_DRAIN_INTERVAL = 0.05
_CACHED_OFFERS = 128
"""Each holds a thread of the server."""

_Request = pb.PrefillRequest | pb.DecodeRequest

log = logging.getLogger(__name__)


class Worker:
    """It listens only once it is loaded and warm, so a worker that answers is ready."""

    def __init__(self, settings: WorkerSettings) -> None:
        listen = _check(settings)
        self._settings, self._counters = settings, Counters()
        self._incarnation, self._roster = secrets.token_hex(8), Roster(settings.max_requests)
        self._reporter = Reporter(self._roster)
        self._offers = threading.Semaphore(_CACHED_OFFERS)
        self._opened = threading.Event()
        with ExitStack() as resources:
            self.engine = Engine(settings)
            resources.callback(self.engine.close)
            self.engine.pool.listener = self._reporter.hear
            self.connector = HostedConnector(
                self.engine.cache,
                listen=str(listen),
                advertise_host=settings.advertise_host,
                data_port=settings.data_port,
                transport=settings.transport,
                ucx_devices=settings.ucx_devices,
                allow_lossy=settings.allow_lossy,
                verify_checksums=settings.verify_checksums,
                trust=settings.trust,
                threads=settings.threads,
                peer_timeout=settings.peer_timeout,
                lease_ttl=settings.lease_ttl,
                services=[Service(pb.DESCRIPTOR.services_by_name["Worker"], self)],
            )
            resources.callback(self.connector.close)
            self._stored = Stored(settings, self.engine, self.connector) if settings.store else None
            if self._stored:
                resources.callback(self._stored.close)
            self._resources = resources.pop_all()
        self._opened.set()

    @property
    def address(self) -> str:
        return str(self.connector.address)

    def collect(self) -> Iterator[Metric]:
        """For Prometheus."""
        yield from describe(self._info(), self.engine, self._roster.calls)
        yield from self._counters.pulls.collect()

    def drain(self, seconds: float) -> int:
        """Take no new work, and wait for the calls and leases to end. Returns how many did not."""
        self._roster.draining = True
        self.connector.drain()
        self._reporter.wake()
        deadline = time.monotonic() + seconds
        while left := len(self._roster.calls) + self.connector.leases:
            if time.monotonic() >= deadline:
                break
            time.sleep(_DRAIN_INTERVAL)
        return left

    def close(self) -> None:
        """Ends the calls in progress, revokes the offers and drains the pulls."""
        self._resources.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    # The Worker service of worker.proto.

    def Describe(self, request: object, context: grpc.ServicerContext) -> pb.WorkerInfo:
        return self._info().to_proto()

    def Watch(self, request: object, context: grpc.ServicerContext) -> Iterator[pb.Report]:
        for report in self._reporter.watch(self._info(), context):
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
        for call in self._roster.calls:
            if (call.request_id, call.peer) == (request.request_id, context.peer()):
                call.drop(request.sample)
        return connector_pb2.Ack()

    def OfferCached(
        self, request: pb.OfferCachedRequest, context: grpc.ServicerContext
    ) -> Iterator[connector_pb2.Ticket]:
        self._await_connector()
        self._roster.check_open()
        # It takes no seat, since it comes before the Decode call that the seat is counted for.
        if not self._offers.acquire(blocking=False):
            raise OverloadedError("the worker has too many offers of its cache open; retry")
        try:
            prompt, timeout = _prompt(request.prompt), self._settings.stall_timeout
            with offer_cached(self.engine, self.connector, prompt, 1, timeout) as offer:
                if offer and context.add_callback(offer.revoke):
                    yield offer.ticket.to_proto()
                    offer.wait()
        finally:
            self._offers.release()

    def _info(self) -> WorkerInfo:
        self._await_connector()
        return WorkerInfo(
            role=self._settings.role,
            layout=self.engine.cache.layout,
            max_model_len=self.engine.limits.max_model_len,
            blocks_total=self.engine.pool.total,
            blocks_in_use=self.engine.pool.in_use,
            leases=self.connector.leases,
            requests_total=self._counters.requests,
            prompt_tokens_computed=self.engine.prompt_tokens_computed,
            tokens_pulled=self._counters.tokens_pulled,
            pull_failures=dict(self._counters.pulls.failures),
            fallbacks=self.connector.fallbacks,
            incarnation=self._incarnation,
            max_requests=self._settings.max_requests,
            allow_lossy=self._settings.allow_lossy,
            store=self._stored.counts if self._stored else {},
        )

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
        self._await_connector()
        with suppress(InvalidTicketError):
            self.connector.release(Ticket.from_proto(ticket))

    def _await_connector(self) -> None:
        """The connector starts to serve an instant before its constructor hands it to us."""
        if not self._opened.wait(self._settings.peer_timeout):
            raise OverloadedError("the worker is still starting; retry")

    @contextmanager
    def _admit(self, role: str, request: _Request, context: grpc.ServicerContext) -> Iterator[Work]:
        self._await_connector()
        if role != self._settings.role:
            raise InvalidRequestError(
                f"this worker's role is {self._settings.role}; send the request to a {role} worker"
            )
        tracing.adopt(tracing.REQUEST_ID.get() or request.request_id)
        log.debug("%s of %d tokens", role, len(request.prompt.tokens))
        timeout, backlog = self._settings.stall_timeout, len(request.prompt.tokens)
        with self._roster.seat(call := Call(request.request_id, context, timeout, backlog)):
            self._counters.count_request()
            self._reporter.wake()
            yield Work(self.engine, self.connector, self._counters, call, self._stored)


def _check(settings: WorkerSettings) -> Address:
    """Refuse now what the connector would refuse only after the weights had loaded."""
    check_transport(settings.transport)
    host, trust = settings.host, settings.trust
    server_credentials(trust)
    for port in (settings.port, settings.data_port):
        check_port(Address(host, port), trust)
    resolve_ucx_devices(settings.ucx_devices, None, trust)
    return Address(host, settings.port)


def _prompt_logprobs(request: _Request) -> int | None:
    return request.prompt_logprobs if request.HasField("prompt_logprobs") else None


def _prompt(message: pb.Prompt) -> Prompt:
    prompt = prompt_from_proto(message)
    if prompt.adapter or prompt.media:
        raise InvalidRequestError(
            "the embedded engine takes no adapter or media; use a vLLM worker"
        )
    return prompt
