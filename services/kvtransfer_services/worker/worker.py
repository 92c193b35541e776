"""A worker: one engine, one connector over its cache, and the Worker service on their port."""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from typing import Self

import grpc

from kvtransfer import Connector, Prompt, Sampling, Ticket, WorkerInfo
from kvtransfer.connector.routes import check_transport, resolve_ucx_devices
from kvtransfer.errors import (
    InvalidRequestError,
    InvalidTicketError,
    OverloadedError,
)
from kvtransfer.rpc.codec import prompt_from_proto
from kvtransfer.rpc.server import Service, check_port
from kvtransfer.rpc.trust import Address, Trust
from kvtransfer.rpc.v1 import connector_pb2
from kvtransfer.rpc.v1 import worker_pb2 as pb
from kvtransfer_services.engine.engine import Engine
from kvtransfer_services.worker.call import Call
from kvtransfer_services.worker.counters import Counters
from kvtransfer_services.worker.decode import Decoding
from kvtransfer_services.worker.prefill import prefill
from kvtransfer_services.worker.settings import WorkerSettings


class Worker:
    """It listens only once it is loaded and warm, so a worker that answers is ready."""

    def __init__(self, settings: WorkerSettings) -> None:
        listen = _check(settings)
        self._settings, self._counters = settings, Counters()
        self._seats = threading.Semaphore(settings.max_requests)
        self._opened = threading.Event()
        with ExitStack() as resources:
            self.engine = Engine(settings)
            resources.callback(self.engine.close)
            self.connector = Connector(
                self.engine.cache,
                listen=str(listen),
                advertise_host=settings.advertise_host,
                data_port=settings.data_port,
                transport=settings.transport,
                ucx_devices=settings.ucx_devices,
                allow_lossy=settings.allow_lossy,
                token=settings.token,
                insecure=settings.insecure,
                threads=settings.threads,
                peer_timeout=settings.peer_timeout,
                lease_ttl=settings.lease_ttl,
                services=[Service(pb.DESCRIPTOR.services_by_name["Worker"], self)],
            )
            resources.callback(self.connector.close)
            self._resources = resources.pop_all()
        self._opened.set()

    @property
    def address(self) -> str:
        return str(self.connector.address)

    def close(self) -> None:
        """Ends the calls in progress, revokes the offers and drains the pulls."""
        self._resources.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    # The Worker service of worker.proto.

    def Describe(self, request: object, context: grpc.ServicerContext) -> pb.WorkerInfo:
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
            pull_failures=dict(self._counters.pull_failures),
            fallbacks=self.connector.fallbacks,
        ).to_proto()

    def Prefill(
        self, request: pb.PrefillRequest, context: grpc.ServicerContext
    ) -> Iterator[pb.PrefillEvent]:
        with self._admit("prefill", request.request_id, context) as call:
            prompt, scored = _prompt(request.prompt), _prompt_logprobs(request)
            yield from prefill(self.engine, self.connector, call, prompt, scored)

    def Decode(self, request: pb.DecodeRequest, context: grpc.ServicerContext) -> Iterator[pb.Step]:
        ticket = request.ticket if request.HasField("ticket") else None
        if (scored := _prompt_logprobs(request)) is not None and ticket is not None:
            self._give_back(ticket)  # Its KV would not give us the prompt's logits.
            ticket = None
        started = False
        try:
            with self._admit("decode", request.request_id, context) as call:
                prompt, sampling = _prompt(request.prompt), Sampling.from_proto(request.sampling)
                decoding = Decoding(self.engine, self.connector, self._counters, call, prompt)
                with closing(decoding.run(sampling, ticket, scored)) as steps:
                    for step in steps:
                        started = True
                        yield step.to_proto()
        finally:
            # Refused or cancelled, perhaps before its pull: the source need not wait for expiry.
            if ticket is not None and not started:
                self._give_back(ticket)

    def _give_back(self, ticket: connector_pb2.Ticket) -> None:
        self._await_connector()
        with suppress(InvalidTicketError):
            self.connector.release(Ticket.from_proto(ticket))

    def _await_connector(self) -> None:
        """The connector starts to serve an instant before its constructor hands it to us."""
        if not self._opened.wait(self._settings.peer_timeout):
            raise OverloadedError("the worker is still starting; retry")

    @contextmanager
    def _admit(self, role: str, request_id: str, context: grpc.ServicerContext) -> Iterator[Call]:
        self._await_connector()
        settings = self._settings
        if role != settings.role:
            raise InvalidRequestError(
                f"this worker's role is {settings.role}; send the request to a {role} worker"
            )
        if not self._seats.acquire(blocking=False):
            raise OverloadedError(
                f"the worker already has {settings.max_requests} requests; retry, or add workers"
            )
        try:
            self._counters.count_request()
            yield Call(request_id, context, settings.stall_timeout)
        finally:
            self._seats.release()


def _check(settings: WorkerSettings) -> Address:
    """Refuse now what the connector would refuse only after the weights had loaded."""
    check_transport(settings.transport)
    host, trust = settings.host.strip("[]"), Trust.of(settings.token, settings.insecure)
    for port in (settings.port, settings.data_port):
        check_port(Address(host, port), trust)
    resolve_ucx_devices(settings.ucx_devices, None, trust)
    return Address(host, settings.port)


def _prompt_logprobs(request: pb.PrefillRequest | pb.DecodeRequest) -> int | None:
    return request.prompt_logprobs if request.HasField("prompt_logprobs") else None


def _prompt(message: pb.Prompt) -> Prompt:
    prompt = prompt_from_proto(message)
    if prompt.adapter or prompt.media:
        raise InvalidRequestError(
            "the embedded engine takes no adapter or media; use a vLLM worker"
        )
    return prompt
