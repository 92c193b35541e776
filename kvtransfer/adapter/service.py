"""The gRPC services on `kv_port`, for an engine that takes its requests over HTTP.

They give a router what that API cannot: the engine's cache and load, a ticket before its prompt is
computed, an offer of the prefix cache, and how each request's KV came.
"""

import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError, Future
from contextlib import suppress
from dataclasses import dataclass, field
from queue import SimpleQueue
from typing import NoReturn

import grpc

from kvtransfer.adapter.base import Request
from kvtransfer.adapter.ranks import GroupOffer
from kvtransfer.adapter.status import Reporter
from kvtransfer.client.values import Handoff, WorkerInfo
from kvtransfer.errors import ConfigError
from kvtransfer.keys import Prompt
from kvtransfer.rpc.codec import prompt_from_proto
from kvtransfer.rpc.server import Server, Service
from kvtransfer.rpc.ticket import Ticket
from kvtransfer.rpc.trust import Address, Trust
from kvtransfer.rpc.v1 import connector_pb2, vllm_pb2
from kvtransfer.rpc.v1 import worker_pb2 as pb

MAX_REMEMBERED = 1 << 14
"""How many calls are remembered for a router that has yet to ask about them."""
_MAX_NAME = 128

_EarlyOffers = SimpleQueue[tuple[str, Ticket, Sequence[int], int] | None]


@dataclass
class _HttpCall:
    """One HTTP request, which the engine splits into a request for each prompt and sample."""

    handoffs: dict[str, Handoff] = field(default_factory=dict)
    kv_seconds: float = 0.0
    first_token_seconds: float = 0.0
    revoke: Callable[[], object] | None = None
    abandoned: bool = False
    requests: dict[str, Request] = field(default_factory=dict)
    """Those that have not ended."""


@dataclass(frozen=True)
class _RunningRequest:
    """A request in the engine, and the HTTP call that it is part of."""

    request: Request
    name: str
    call: _HttpCall
    """A long answer may outlive the service's memory of its call, so it is kept here."""
    prefills: bool

    @property
    def caller(self) -> str:
        return self.name.partition("/")[0]


class StatusService:
    """Serves routers from an engine's scheduler, whose thread calls the `on_` methods.

    Other threads call `describe`, `offer_cached` and each `revoke`.
    """

    def __init__(
        self,
        describe: Callable[[], WorkerInfo],
        offer_cached: Callable[[Prompt], Future[GroupOffer | None]] | None = None,
    ) -> None:
        self._describe, self._offer_cached = describe, offer_cached
        self.reporter, self._watchers = Reporter(self._backlogs), dict[str, _EarlyOffers]()
        self._running: dict[str, _RunningRequest] = {}
        self._before_first_token: dict[str, _RunningRequest] = {}
        self._named, self._lock = OrderedDict[str, _HttpCall](), threading.Lock()
        self.close: Callable[[], None] = lambda: None

    def listen(self, address: Address, trust: Trust, *others: Service) -> None:
        """Start to serve, with any other services that share the port."""
        ours = {**pb.DESCRIPTOR.services_by_name, **vllm_pb2.DESCRIPTOR.services_by_name}
        server = Server(address, trust, [*(Service(each, self) for each in ours.values()), *others])
        self.port, self.close = server.port, server.stop
        server.start()

    def _backlogs(self) -> Iterator[tuple[str, int]]:
        for running in self._running.copy().values():
            request = running.request
            done = request.num_computed_tokens if running.prefills else 0
            yield running.caller, max(int(request.num_prompt_tokens - done), 0)

    def on_request(self, request: Request, name: str, prefills: bool) -> None:
        """Note a new request. `name` is that of its call, if a router sent it."""
        name = name[:_MAX_NAME]
        with self._lock:
            call = self._remember(name) if name else _HttpCall()
        running = _RunningRequest(request, name, call, prefills)
        self._running[request.request_id], call.requests[request.request_id] = running, request
        if name:
            self._before_first_token[request.request_id] = running
        self.reporter.wake(running.caller)

    def on_handoff(self, request: Request, handoff: Handoff) -> None:
        """Note how its KV came. The last word counts, and none means that it was computed."""
        call = self._running[request.request_id].call
        with self._lock:
            call.handoffs[request.request_id] = handoff
            call.kv_seconds = time.time() - request.arrival_time

    def on_offer(self, request: Request, revoke: Callable[[], object]) -> None:
        """Keep the function that ends the request's offer, for when its router abandons it."""
        call = self._running[request.request_id].call
        with self._lock:
            call.revoke, abandoned = revoke, call.abandoned
        if abandoned:
            revoke()

    def on_early_ticket(
        self, request: Request, ticket: Ticket, tokens: Sequence[int], cached: int
    ) -> None:
        """Send a ticket to the request's router. If that does not watch, the reply has it too."""
        running = self._running[request.request_id]
        if offers := self._watchers.get(running.caller):
            offers.put((running.name, ticket, tokens, cached))

    def on_step(self) -> None:
        for running in list(self._before_first_token.values()):
            self._time_first_token(running)

    def on_finish(self, request: Request) -> tuple[float, float]:
        """Forget a request. Return the seconds until its call's KV came, and its first token."""
        running = self._running.pop(request.request_id)
        running.call.requests.pop(request.request_id, None)
        self._time_first_token(running)
        self._before_first_token.pop(request.request_id, None)
        if running.name:
            with self._lock:
                self._remember(running.name, running.call)
        return running.call.kv_seconds, running.call.first_token_seconds

    def _time_first_token(self, running: _RunningRequest) -> None:
        request, call = running.request, running.call
        if request.num_output_tokens and request.request_id in self._before_first_token:
            del self._before_first_token[request.request_id]
            call.first_token_seconds = (
                call.first_token_seconds or time.time() - request.arrival_time
            )

    def _remember(self, name: str, call: _HttpCall | None = None) -> _HttpCall:
        call = self._named.setdefault(name, call or _HttpCall())
        self._named.move_to_end(name)
        if len(self._named) > MAX_REMEMBERED:
            self._named.popitem(last=False)
        return call

    def Describe(self, request: object, context: object) -> pb.WorkerInfo:
        return self._describe().to_proto()

    def Watch(self, request: pb.WatchRequest, context: grpc.ServicerContext) -> Iterator[pb.Report]:
        for report in self.reporter.watch(self._describe, context, request.caller):
            yield report.to_proto()

    def WatchOffers(
        self, request: pb.WatchRequest, context: grpc.ServicerContext
    ) -> Iterator[vllm_pb2.EarlyOffer]:
        offers = self._watchers[request.caller] = _EarlyOffers()
        try:
            if context.add_callback(lambda: offers.put(None)):
                yield vllm_pb2.EarlyOffer()
                for call, ticket, tokens, cached in iter(offers.get, None):
                    yield vllm_pb2.EarlyOffer(
                        call=call, ticket=ticket.to_proto(), tokens=tokens, cached_tokens=cached
                    )
        finally:
            if self._watchers.get(request.caller) is offers:  # Or the router has called again.
                del self._watchers[request.caller]

    def OfferCached(
        self, request: pb.OfferCachedRequest, context: grpc.ServicerContext
    ) -> Iterator[connector_pb2.Ticket]:
        if not self._offer_cached:
            return
        asked, ended = self._offer_cached(prompt_from_proto(request.prompt)), threading.Event()

        def end() -> None:
            asked.cancel()
            ended.set()

        if not context.add_callback(end):
            end()
        with suppress(CancelledError):
            if offer := asked.result():
                try:
                    offer.add_done_callback(lambda _: ended.set())
                    yield offer.ticket.to_proto()
                    ended.wait()
                finally:
                    offer.revoke()

    def GetHandoffs(self, request: vllm_pb2.VllmCall, context: object) -> vllm_pb2.Handoffs:
        with self._lock:
            call = self._named.get(request.name, _HttpCall())
            return vllm_pb2.Handoffs(
                handoffs=[each.to_proto() for each in call.handoffs.values()],
                kv_seconds=call.kv_seconds,
                first_token_seconds=call.first_token_seconds,
                progress=sum(each.num_computed_tokens for each in list(call.requests.values())),
            )

    def Abandon(self, request: vllm_pb2.VllmCall, context: object) -> connector_pb2.Ack:
        with self._lock:
            call = self._remember(request.name[:_MAX_NAME])
            call.abandoned, revoke, call.revoke = True, call.revoke, None
        if revoke:
            revoke()
        return connector_pb2.Ack()

    def _refuse(self, request: object, context: object) -> NoReturn:
        raise ConfigError(
            "this is a vLLM or SGLang worker; name it by its API, as http://HOST:PORT"
        )

    Prefill = Decode = Drop = _refuse
