"""A worker without a model, served over real gRPC."""

import threading
import uuid
from dataclasses import replace

from kvtransfer.client import Handoff, Sampling, Step, WorkerInfo
from kvtransfer.layout import KVLayout
from kvtransfer.rpc.codec import prompt_from_proto
from kvtransfer.rpc.server import Server, Service
from kvtransfer.rpc.ticket import Source, Ticket
from kvtransfer.rpc.trust import Address, Trust
from kvtransfer.rpc.v1 import connector_pb2, worker_pb2

MAX_MODEL_LEN = 256
BYTES_PER_TOKEN = 100
EOS = 2


class FakeWorker:
    """Answers with its `script`, or else with the prompt itself, and then with EOS."""

    def __init__(self, role, model, *, fingerprint=None, port=0, token=None):
        layout = KVLayout.from_model(model, block_size=16)
        self.role, self.layout = role, replace(layout, model=fingerprint or layout.model)
        self.script = None
        self.hang_after = None
        """After this many messages, a call waits to be cancelled."""
        self.fail_after, self.error = 0, None
        self.requests, self.leases, self.calls = [], set(), set()
        services = [
            Service(worker_pb2.DESCRIPTOR.services_by_name["Worker"], self),
            Service(connector_pb2.DESCRIPTOR.services_by_name["Connector"], self),
        ]
        self.server = Server(Address("127.0.0.1", port), Trust(token), services)
        self.address = f"127.0.0.1:{self.server.port}"
        self.server.start()

    def Describe(self, request, context):
        return WorkerInfo(
            role=self.role,
            layout=self.layout,
            max_model_len=MAX_MODEL_LEN,
            blocks_total=16,
            blocks_in_use=len(self.calls),
            leases=len(self.leases),
            requests_total=len(self.requests),
            prompt_tokens_computed=0,
            tokens_pulled=0,
            pull_failures={"lease_expired": 3},
            fallbacks={},
        ).to_proto()

    def Prefill(self, request, context):
        def events():
            prompt, lease = prompt_from_proto(request.prompt), uuid.uuid4().bytes
            self.leases.add(lease)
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

    Claim = Renew = Confirm = None

    def _steps(self, request):
        prompt, handoff = prompt_from_proto(request.prompt), Handoff("local")
        if request.HasField("ticket"):
            Ticket.from_proto(request.ticket).check_matches(self.layout.model, prompt.digest)
            moved = len(prompt) - 1
            handoff = Handoff("disaggregated", "zmq", moved, moved * BYTES_PER_TOKEN, 0.5)
        answer = [*(self.script or prompt.tokens), EOS]
        tokens = answer[: Sampling.from_proto(request.sampling).max_tokens]
        reasons = {len(tokens): "stop" if tokens == answer else "length"}
        for count, token in enumerate(tokens, 1):
            yield Step((token,), reasons.get(count), handoff if count == 1 else None).to_proto()

    def _stream(self, request, context, messages):
        ended = threading.Event()
        self.requests.append(request)
        self.calls.add(ended)

        def end():
            self.calls.discard(ended)
            ended.set()

        if not context.add_callback(end):
            end()
        for sent in range(MAX_MODEL_LEN + 1):
            if self.error and sent == self.fail_after:
                raise self.error
            if sent == self.hang_after:
                ended.wait()
                return
            if (message := next(messages, None)) is None:
                return
            yield message
