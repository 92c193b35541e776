"""The gRPC service of an engine that serves its own HTTP API, such as vLLM.

Our routers ask it for the engine's layouts, cache and load, and for how each request's KV came.
"""

import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import NoReturn

import grpc

from kvtransfer.adapter.base import Request
from kvtransfer.adapter.status import Reporter
from kvtransfer.client import Handoff, WorkerInfo
from kvtransfer.errors import ConfigError
from kvtransfer.rpc.server import Server, Service
from kvtransfer.rpc.trust import Address, Trust
from kvtransfer.rpc.v1 import connector_pb2, vllm_pb2
from kvtransfer.rpc.v1 import worker_pb2 as pb

MAX_CALLS = 1 << 14
"""How many calls are remembered for a router that has yet to ask about them."""
_MAX_NAME = 128


@dataclass
class _HttpCall:
    """One HTTP request, which the engine splits into a request for each prompt and sample."""

    handoffs: dict[str, Handoff] = field(default_factory=dict)
    kv_seconds: float = 0.0
    first_token_seconds: float = 0.0
    release: Callable[[], object] | None = None
    abandoned: bool = False


@dataclass(frozen=True)
class _RunningRequest:
    """A request in the engine, and the HTTP call that it is part of."""

    request: Request
    name: str
    call: _HttpCall
    """A long answer may outlive the service's memory of its call, so it is kept here."""
    prefills: bool


class StatusService:
    """Serves routers from an engine's scheduler, whose thread calls the `on_` methods.

    Other threads call `describe` and each `release`.
    """

    def __init__(self, listen: Address, trust: Trust, describe: Callable[[], WorkerInfo]) -> None:
        self._describe, self.reporter = describe, Reporter(self._backlogs)
        self._running: dict[str, _RunningRequest] = {}
        self._before_first_token: dict[str, _RunningRequest] = {}
        self._named, self._lock = OrderedDict[str, _HttpCall](), threading.Lock()
        services = {**pb.DESCRIPTOR.services_by_name, **vllm_pb2.DESCRIPTOR.services_by_name}
        self._server = Server(listen, trust, [Service(each, self) for each in services.values()])
        self.port, self.close = self._server.port, self._server.stop
        self._server.start()

    def _backlogs(self) -> Iterator[tuple[str, int]]:
        for running in self._running.copy().values():
            request, router = running.request, running.name.partition("/")[0]
            done = request.num_computed_tokens if running.prefills else 0
            yield router, max(int(request.num_prompt_tokens - done), 0)

    def on_request(self, request: Request, name: str, prefills: bool) -> None:
        """Note a new request. `name` is that of its call, if a router sent it."""
        name = name[:_MAX_NAME]
        with self._lock:
            call = self._remember(name) if name else _HttpCall()
        running = _RunningRequest(request, name, call, prefills)
        self._running[request.request_id] = running
        if name:
            self._before_first_token[request.request_id] = running
        self.reporter.wake()

    def on_handoff(self, request: Request, handoff: Handoff) -> None:
        """Note how its KV came. The last word counts, and none means that it was computed."""
        call = self._running[request.request_id].call
        with self._lock:
            call.handoffs[request.request_id] = handoff
            call.kv_seconds = time.time() - request.arrival_time

    def on_offer(self, request: Request, release: Callable[[], object]) -> None:
        """Keep the function that frees the request's offer, unless a pull has claimed it."""
        call = self._running[request.request_id].call
        with self._lock:
            call.release, abandoned = release, call.abandoned
        if abandoned:
            release()

    def on_step(self) -> None:
        for running in list(self._before_first_token.values()):
            self._time_first_token(running)

    def on_finish(self, request: Request) -> None:
        running = self._running.pop(request.request_id)
        self._time_first_token(running)
        self._before_first_token.pop(request.request_id, None)
        if running.name:
            with self._lock:
                self._remember(running.name, running.call)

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
        if len(self._named) > MAX_CALLS:
            self._named.popitem(last=False)
        return call

    def Describe(self, request: object, context: object) -> pb.WorkerInfo:
        return self._describe().to_proto()

    def Watch(self, request: pb.WatchRequest, context: grpc.ServicerContext) -> Iterator[pb.Report]:
        for report in self.reporter.watch(self._describe, context, request.caller):
            yield report.to_proto()

    def GetHandoffs(self, request: vllm_pb2.VllmCall, context: object) -> vllm_pb2.Handoffs:
        with self._lock:
            call = self._named.get(request.name, _HttpCall())
            return vllm_pb2.Handoffs(
                handoffs=[each.to_proto() for each in call.handoffs.values()],
                kv_seconds=call.kv_seconds,
                first_token_seconds=call.first_token_seconds,
            )

    def Abandon(self, request: vllm_pb2.VllmCall, context: object) -> connector_pb2.Ack:
        with self._lock:
            call = self._remember(request.name[:_MAX_NAME])
            call.abandoned, release, call.release = True, call.release, None
        if release:
            release()
        return connector_pb2.Ack()

    def _refuse(self, request: object, context: object) -> NoReturn:
        raise ConfigError("this is a vLLM worker; name it by its API, as http://HOST:PORT")

    Prefill = Decode = Drop = OfferCached = _refuse
