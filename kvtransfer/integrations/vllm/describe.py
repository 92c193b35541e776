"""What a vLLM worker tells our routers: its layouts, its cache, its load, and how KV arrived."""

import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NoReturn

import grpc

from kvtransfer.client import Handoff, WorkerInfo
from kvtransfer.client.reports import Reporter
from kvtransfer.client.values import CALL_FIELD
from kvtransfer.errors import ConfigError
from kvtransfer.integrations.vllm.events import Tap, Translator, TranslatorThread
from kvtransfer.integrations.vllm.params import params_of
from kvtransfer.rpc.server import Server, Service
from kvtransfer.rpc.trust import Address, Trust
from kvtransfer.rpc.v1 import connector_pb2, vllm_pb2
from kvtransfer.rpc.v1 import worker_pb2 as pb

MAX_CALLS = 1 << 14
"""How many calls are remembered for a router that has yet to ask about them."""
_MAX_NAME = 128


@dataclass(frozen=True)
class _Load:
    request: Any
    peer: str
    prefills: bool

    @property
    def backlog(self) -> int:
        done = self.request.num_computed_tokens if self.prefills else 0
        return max(int(self.request.num_prompt_tokens - done), 0)


@dataclass
class _Call:
    """One HTTP request, which vLLM splits into one of its own for each prompt and sample."""

    handoffs: dict[str, Handoff] = field(default_factory=dict)
    kv_seconds: float = 0.0
    first_token_seconds: float = 0.0
    give_back: Callable[[], object] | None = None
    abandoned: bool = False


class Describer:
    """Serves a router from vLLM's scheduler, whose thread calls it.

    `pool` and each `request` are vLLM's. Other threads call `describe` and each `give_back`.
    """

    draining = False

    def __init__(
        self, listen: Address, trust: Trust, describe: Callable[[], WorkerInfo], pool: Any
    ) -> None:
        self._describe, self._reporter = describe, Reporter(self)
        self._translator = TranslatorThread(Translator(describe(), self._reporter.hear))
        self._tap = Tap(pool)
        self._loads: dict[str, _Load] = {}
        self._named = OrderedDict[str, _Call]()
        self._running: dict[str, _Call] = {}
        """By request. A long answer may outlive what `_named` remembers."""
        self._silent: dict[str, Any] = {}
        """The requests that have yet to give a token."""
        self._lock = threading.Lock()
        services = {**pb.DESCRIPTOR.services_by_name, **vllm_pb2.DESCRIPTOR.services_by_name}
        self._server = Server(listen, trust, [Service(each, self) for each in services.values()])
        self.port = self._server.port
        self._server.start()

    def stepped(self) -> None:
        """Call it from `take_events`, just before which vLLM has taken the pool's own."""
        self._translator.put(self._tap.take())
        for request in list(self._silent.values()):
            self._time_first_token(request)

    def on_new_model(self) -> None:
        self._translator.put([self._describe()])
        self._reporter.start_over()

    def began(self, request: Any) -> None:
        prefills = bool(params_of(request).get("do_remote_decode"))
        name = _name(request)
        self._loads[request.request_id] = _Load(request, name.partition("/")[0], prefills)
        if name:
            with self._lock:
                self._running[request.request_id] = self._remember(name)
            self._silent[request.request_id] = request
        self._reporter.wake()

    def arrived(self, request: Any, handoff: Handoff) -> None:
        """How its KV came. The last word counts, and none at all means that it was computed."""
        if call := self._running.get(request.request_id):
            with self._lock:
                call.handoffs[request.request_id] = handoff
                call.kv_seconds = time.time() - request.arrival_time

    def offered(self, request: Any, give_back: Callable[[], object]) -> None:
        """`give_back` frees the offer unless a pull has claimed it, and may come after its end."""
        if call := self._running.get(request.request_id):
            with self._lock:
                call.give_back, abandoned = give_back, call.abandoned
            if abandoned:
                give_back()

    def ended(self, request: Any) -> None:
        self._loads.pop(request.request_id, None)
        if request.request_id in self._silent:
            self._time_first_token(request)
            self._silent.pop(request.request_id, None)
        if call := self._running.pop(request.request_id, None):
            with self._lock:
                self._remember(_name(request), call)

    def close(self) -> None:
        self._server.stop()
        self._translator.close()

    @property
    def calls(self) -> list[_Load]:
        return list(self._loads.copy().values())

    def _time_first_token(self, request: Any) -> None:
        if request.num_output_tokens:
            del self._silent[request.request_id]
            call = self._running[request.request_id]
            call.first_token_seconds = (
                call.first_token_seconds or time.time() - request.arrival_time
            )

    def _remember(self, name: str, call: _Call | None = None) -> _Call:
        call = self._named.setdefault(name, call or _Call())
        self._named.move_to_end(name)
        if len(self._named) > MAX_CALLS:
            self._named.popitem(last=False)
        return call

    def Describe(self, request: object, context: object) -> pb.WorkerInfo:
        return self._describe().to_proto()

    def Watch(self, request: pb.WatchRequest, context: grpc.ServicerContext) -> Iterator[pb.Report]:
        for report in self._reporter.watch(self._describe, context, request.caller):
            yield report.to_proto()

    def GetHandoffs(self, request: vllm_pb2.VllmCall, context: object) -> vllm_pb2.Handoffs:
        with self._lock:
            call = self._named.get(request.name, _Call())
            return vllm_pb2.Handoffs(
                handoffs=[each.to_proto() for each in call.handoffs.values()],
                kv_seconds=call.kv_seconds,
                first_token_seconds=call.first_token_seconds,
            )

    def Abandon(self, request: vllm_pb2.VllmCall, context: object) -> connector_pb2.Ack:
        with self._lock:
            call = self._remember(request.name[:_MAX_NAME])
            call.abandoned, give_back, call.give_back = True, call.give_back, None
        if give_back:
            give_back()
        return connector_pb2.Ack()

    def _refuse(self, request: object, context: object) -> NoReturn:
        raise ConfigError("this is a vLLM worker; name it by its API, as http://HOST:PORT")

    Prefill = Decode = Drop = OfferCached = _refuse


def _name(request: Any) -> str:
    name = params_of(request).get(CALL_FIELD)
    return name[:_MAX_NAME] if isinstance(name, str) else ""
