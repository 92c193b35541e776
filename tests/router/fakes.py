"""A worker without a model, served over real gRPC."""

import itertools
import threading
import uuid
from dataclasses import replace
from queue import SimpleQueue

from kvtransfer.client import Handoff, Report, Step, WorkerInfo
from kvtransfer.client.values import short_key
from kvtransfer.keys import Prompt, block_keys, root_key
from kvtransfer.layout import KVLayout
from kvtransfer.rpc.codec import prompt_from_proto
from kvtransfer.rpc.server import Server, Service
from kvtransfer.rpc.ticket import Source, Ticket
from kvtransfer.rpc.trust import Address, Trust
from kvtransfer.rpc.v1 import connector_pb2, worker_pb2

MAX_MODEL_LEN = 256
BYTES_PER_TOKEN = 100
EOS = 2
BLOCK_SIZE = 16
_LESSORS = {}


class FakeWorker:
    """Answers with its `script`, or else with the prompt itself, and then with EOS."""

    def __init__(
        self, role, model, *, fingerprint=None, dtype=None, host="127.0.0.1", port=0, **options
    ):
        layout = KVLayout.from_model(model, block_size=BLOCK_SIZE, dtype=dtype)
        self.role, self.layout = role, replace(layout, model=fingerprint or layout.model)
        self.script = None
        self.hang_after = None
        """After this many messages, a call waits to be cancelled, or for `go_on`."""
        self.fail_after, self.error = 0, None
        self.requests, self.dropped, self.leases, self.calls = [], [], set(), set()
        self.cache, self._watchers, self._broken = set(), set(), set()
        services = [
            Service(worker_pb2.DESCRIPTOR.services_by_name["Worker"], self),
            Service(connector_pb2.DESCRIPTOR.services_by_name["Connector"], self),
        ]
        self.server = Server(Address(host, port), Trust(options.pop("token", None)), services)
        self._options = {"incarnation": uuid.uuid4().hex, "max_requests": 256, "allow_lossy": False}
        self._options |= {"max_model_len": MAX_MODEL_LEN} | options
        self.address = str(Address(host, self.server.port))
        self.server.start()

    def keys(self, tokens):
        root = root_key(self.layout.model, self.layout.planes[0].dtype, Prompt(tokens))
        return [short_key(key) for key in block_keys(root, tokens, BLOCK_SIZE)]

    def report(self, **fields):
        for watcher in self._watchers.copy():
            watcher.put(Report(**fields))

    def break_reports(self):
        for watcher in self._watchers.copy():
            watcher.put(None)

    def break_calls(self):
        """Those that hang end without a word."""
        self._broken |= self.calls
        self.go_on()

    def go_on(self):
        self.hang_after = None
        for call in self.calls.copy():
            call.set()

    def _info(self):
        return WorkerInfo(
            role=self.role,
            layout=self.layout,
            blocks_total=16,
            blocks_in_use=len(self.calls),
            leases=len(self.leases),
            requests_total=len(self.requests),
            prompt_tokens_computed=0,
            tokens_pulled=0,
            pull_failures={"lease_expired": 3},
            fallbacks={},
            **self._options,
        )

    def Describe(self, request, context):
        return self._info().to_proto()

    def Watch(self, request, context):
        self._watchers.add(reports := SimpleQueue())
        context.add_callback(lambda: reports.put(None))
        yield Report(info=self._info(), stored=list(self.cache)).to_proto()
        yield from (report.to_proto() for report in iter(reports.get, None))
        self._watchers.remove(reports)

    def OfferCached(self, request, context):
        return iter(())

    def Drop(self, request, context):
        self.dropped.append(request.sample)
        return connector_pb2.Ack()

    def Prefill(self, request, context):
        def events():
            prompt, lease = prompt_from_proto(request.prompt), uuid.uuid4().bytes
            self.leases.add(lease)
            _LESSORS[lease] = self
            source = Source(Address.parse(self.address), b"incarnation", lease, ttl=60)
            ticket = Ticket(self.layout.model, prompt.digest, len(prompt), (source,))
            yield worker_pb2.PrefillEvent(ticket=ticket.to_proto())
            yield worker_pb2.PrefillEvent(done={})

        return self._stream(request, context, events())

    def Decode(self, request, context):
        return self._stream(request, context, self._steps(request))

    def Release(self, request, context):
        self.leases.discard(request.lease)
        return connector_pb2.Ack()

    Connect = Claim = Reread = Renew = Confirm = NextPiece = None

    def _steps(self, request):
        prompt, handoff = prompt_from_proto(request.prompt), Handoff("local")
        if request.HasField("ticket"):
            ticket = Ticket.from_proto(request.ticket)
            context = replace(prompt, tokens=(*prompt.tokens, *request.generated))
            ticket.check_matches(self.layout.model, context.digest)
            _LESSORS[ticket.sources[0].lease].leases.discard(ticket.sources[0].lease)
            moved = len(context) - 1
            handoff = Handoff("disaggregated", "zmq", moved, moved * BYTES_PER_TOKEN, 0.5)
        if not request.HasField("sampling"):
            yield Step((), "length", handoff).to_proto()
            return
        answer, sampling = [*(self.script or prompt.tokens), EOS], request.sampling
        tokens = answer[: sampling.max_tokens]
        reasons = {len(tokens) - 1: "stop" if tokens == answer else "length"}
        for at in range(len(request.generated), len(tokens)):
            for sample in range(sampling.sample, sampling.sample + request.n):
                yield Step((tokens[at],), reasons.get(at), handoff, sample=sample).to_proto()
                handoff = None

    def _stream(self, request, context, messages):
        ended = threading.Event()
        self.requests.append(request)
        self.calls.add(ended)

        def end():
            self.calls.discard(ended)
            ended.set()

        if not context.add_callback(end):
            end()
        for sent in itertools.count():
            if self.error and sent == self.fail_after:
                raise self.error
            if sent == self.hang_after:
                ended.wait()
            if ended in self._broken or not context.is_active():
                return
            if (message := next(messages, None)) is None:
                return
            yield message
