"""Workers in this process, reached over real gRPC."""

from dataclasses import dataclass

from kvtransfer import Handoff, WorkerClient
from kvtransfer.keys import Prompt
from kvtransfer.rpc.channel import dial
from kvtransfer.rpc.codec import prompt_to_proto
from kvtransfer.rpc.ticket import Ticket
from kvtransfer.rpc.trust import Address, Trust
from kvtransfer.rpc.v1 import worker_pb2, worker_pb2_grpc
from kvtransfer_services.worker.settings import WorkerSettings
from kvtransfer_services.worker.worker import Worker
from tests.engine.driving import DEFAULTS, PATIENCE, eventually, greedy, poison


@dataclass(frozen=True)
class Answer:
    tokens: list[int]
    handoff: Handoff


def read_answer(steps):
    steps = list(steps)
    assert [step.HasField("handoff") for step in steps] == [True] + [False] * (len(steps) - 1)
    assert [bool(step.finish_reason) for step in steps] == [False] * (len(steps) - 1) + [True]
    tokens = [token for step in steps for token in step.tokens]
    return Answer(tokens, Handoff.from_proto(steps[0].handoff))


class Node:
    """Its calls go through the bare stub, since the client would give tickets back by itself.

    Leases outlast any test, so one that ends was ended on purpose.
    """

    def __init__(self, role, **settings):
        defaults = DEFAULTS | {"num_blocks": 20, "lease_ttl": 600}
        self.worker = Worker(WorkerSettings(role=role, **{"port": 0} | defaults | settings))
        self.engine, self.connector = self.worker.engine, self.worker.connector
        poison(self.engine.cache)
        self.client = WorkerClient(self.worker.address, trust=settings.get("trust"))
        self._channel = dial(Address.parse(self.worker.address), Trust())
        self.stub = worker_pb2_grpc.WorkerStub(self._channel)
        self.closed = False

    @property
    def info(self):
        return self.client.describe()

    def start_prefill(self, prompt):
        request = worker_pb2.PrefillRequest(prompt=prompt_to_proto(Prompt.of(prompt)))
        return self.stub.Prefill(request, timeout=PATIENCE)

    def prefill(self, prompt):
        """A ticket for KV that is already computed."""
        events = list(self.start_prefill(prompt))
        assert events[-1].HasField("done")
        return Ticket.from_proto(events[0].ticket)

    def start_decode(self, prompt, ticket=None, count=8):
        request = worker_pb2.DecodeRequest(
            prompt=prompt_to_proto(Prompt.of(prompt)),
            sampling=greedy(count).to_proto(),
            ticket=ticket.to_proto() if isinstance(ticket, Ticket) else ticket,
        )
        return self.stub.Decode(request, timeout=PATIENCE)

    def decode(self, prompt, ticket=None, count=8):
        return read_answer(self.start_decode(prompt, ticket, count))

    def fill_pool(self):
        """A job that holds every block until it is closed."""
        job = self.engine.submit([0] * self.engine.limits.max_model_len, None)
        job.wait(PATIENCE)
        return job

    def await_requests(self, count):
        eventually(lambda: self.info.requests_total == count)

    def await_idle(self):
        eventually(lambda: (self.info.blocks_in_use, self.info.leases) == (0, 0))

    def close(self):
        self.closed = True
        self.client.close()
        self._channel.close()
        self.worker.close()
