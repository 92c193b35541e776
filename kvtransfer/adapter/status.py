"""What an engine tells routers and operators: its counters, its cache and its load.

An engine that serves its own HTTP API, such as vLLM, says it through a `StatusService`, along with
how each request's KV came.
"""

import threading
import time
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import NoReturn

import grpc

from kvtransfer.adapter.base import Request
from kvtransfer.client.values import Handoff, Report, WorkerInfo, short_key
from kvtransfer.errors import ConfigError
from kvtransfer.rpc.server import Server, Service
from kvtransfer.rpc.trust import Address, Trust
from kvtransfer.rpc.v1 import connector_pb2, vllm_pb2
from kvtransfer.rpc.v1 import worker_pb2 as pb

_BUSY_INTERVAL = 0.02
"""Changes are gathered for this long, so that a router gets at most 50 reports a second."""
STORE_COUNTS = {
    "loaded_tokens": ("store_tokens", "loaded"),
    "saved_tokens": ("store_tokens", "saved"),
    "misses": ("store_events", "miss"),
    "failures": ("store_events", "failure"),
    "dropped": ("store_events", "dropped_write"),
}
"""The keys of `WorkerInfo.store`, with the counter and the label of each."""
MAX_REMEMBERED = 1 << 14
"""How many calls are remembered for a router that has yet to ask about them."""
_MAX_NAME = 128


class Counters:
    """What an engine has done since it started, by name and label. Safe to share among threads."""

    def __init__(self) -> None:
        self._totals, self._lock = defaultdict[str, Counter[str]](Counter), threading.Lock()
        self.listener: Callable[[str, str, float], object] = lambda name, label, amount: None
        """Is told each increase, and each pull's time under the name `pull_seconds`."""

    def __getitem__(self, name: str) -> Counter[str]:
        with self._lock:
            return self._totals[name].copy()

    def add(self, name: str, label: str = "", amount: int = 1) -> None:
        if amount:
            with self._lock:
                self._totals[name][label] += amount
            self.listener(name, label, amount)

    def add_pull(self, handoff: Handoff) -> None:
        transport = handoff.transport or ""
        self.add("pulls", transport)
        self.add("pull_tokens", transport, handoff.tokens)
        self.add("pull_bytes", transport, handoff.bytes)
        self.add("store_tokens", "loaded", handoff.tokens if transport == "store" else 0)
        self.listener("pull_seconds", transport, handoff.seconds)


@dataclass(eq=False)
class _Watcher:
    """One router's open `Watch` call."""

    news: dict[int, bool]
    """Keys stored or evicted since its last report. Opposite changes cancel, so however slow the
    watcher, these never outnumber twice the pool's blocks and none need be dropped."""
    needs_info: bool = True
    woken: threading.Event = field(default_factory=threading.Event)


class Reporter:
    """Streams the changes of an engine's prefix cache and load to each router that watches.

    `backlogs` returns the caller and the tokens of work of each call in progress.
    """

    def __init__(self, backlogs: Callable[[], Iterable[tuple[str, int]]]) -> None:
        self._backlogs, self.draining = backlogs, False
        self._held: set[int] = set()
        self._watchers: set[_Watcher] = set()
        self._lock = threading.Lock()

    def on_cache_event(self, key: bytes, stored: bool) -> None:
        """Note that a block entered or left the prefix cache."""
        short = short_key(key)
        with self._lock:
            if stored == (short in self._held):
                return
            self._held ^= {short}
            for watcher in self._watchers:
                if watcher.news.pop(short, None) is None:
                    watcher.news[short] = stored
                if not watcher.woken.is_set():
                    watcher.woken.set()

    def wake(self) -> None:
        """Report now, since a call has come or the worker has begun to drain."""
        with self._lock:
            for watcher in self._watchers:
                watcher.woken.set()

    def start_over(self) -> None:
        """Send each watcher the whole state again, since the worker's model has changed."""
        with self._lock:
            for watcher in self._watchers:
                watcher.news, watcher.needs_info = dict.fromkeys(self._held, True), True
                watcher.woken.set()

    def watch(
        self, describe: Callable[[], WorkerInfo], context: grpc.ServicerContext, caller: str = ""
    ) -> Iterator[Report]:
        """Yield reports until the call ends. They leave out the watcher's own calls: those of its
        connection, or those that name `caller`."""
        with self._lock:
            watcher = _Watcher(dict.fromkeys(self._held, True))
            self._watchers.add(watcher)
        try:
            context.add_callback(watcher.woken.set)
            peer = caller or context.peer()
            yield (last := self._report(watcher, peer, describe))
            while context.is_active():
                if not last.requests:  # A call's progress and its end are polled.
                    watcher.woken.wait()
                report = self._report(watcher, peer, describe)
                if report != replace(last, info=None, stored=[], evicted=[]):
                    yield (last := report)
                time.sleep(_BUSY_INTERVAL)
        finally:
            with self._lock:
                self._watchers.remove(watcher)

    def _report(self, watcher: _Watcher, peer: str, describe: Callable[[], WorkerInfo]) -> Report:
        with self._lock:
            watcher.woken.clear()
            news, watcher.news = watcher.news, {}
            needs_info, watcher.needs_info = watcher.needs_info, False
        others = [tokens for caller, tokens in self._backlogs() if caller != peer]
        return Report(
            info=describe() if needs_info else None,
            stored=[key for key, stored in news.items() if stored],
            evicted=[key for key, stored in news.items() if not stored],
            requests=len(others),
            backlog=sum(others),
            draining=self.draining,
        )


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
        if len(self._named) > MAX_REMEMBERED:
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
