"""What a router does on an engine's `kv_port`, for tests that send the two legs themselves."""

import secrets
import threading
from contextlib import suppress
from queue import SimpleQueue

import grpc

from kvtransfer import Ticket, WorkerClient
from kvtransfer.rpc.v1.vllm_pb2 import VllmCall
from kvtransfer.rpc.v1.vllm_pb2_grpc import VllmCallsStub
from kvtransfer.rpc.v1.worker_pb2 import WatchRequest


class RouterSide(WorkerClient):
    def __init__(self, port):
        super().__init__(f"127.0.0.1:{port}")
        self._calls, self._caller = VllmCallsStub(self._channel), secrets.token_hex(8)
        offers = self._calls.WatchOffers(WatchRequest(caller=self._caller))
        self.offers = SimpleQueue()
        assert not next(offers).call

        def receive():
            with suppress(grpc.RpcError):
                for offer in offers:
                    self.offers.put(offer)

        threading.Thread(target=receive, daemon=True).start()

    def new_call(self):
        self.call = call = f"{self._caller}/{secrets.token_hex(8)}"
        return call

    def ticket(self):
        """The next early ticket."""
        return self.ticket_of(self.offers.get(timeout=60))

    @staticmethod
    def ticket_of(offer):
        return Ticket.from_proto(offer.ticket)

    def abandon(self):
        """The last call."""
        self._calls.Abandon(VllmCall(name=self.call), timeout=60)
