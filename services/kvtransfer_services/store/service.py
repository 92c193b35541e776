"""The Store service of store.proto, and its metrics."""

import logging
from collections.abc import Iterator

import grpc
from prometheus_client.core import Metric

from kvtransfer import InvalidRequestError, KVTransferError, Pull, Ticket
from kvtransfer.layout.canonical import ENTRY_TOKENS
from kvtransfer.rpc.codec import prompt_from_proto
from kvtransfer.rpc.v1 import connector_pb2
from kvtransfer.rpc.v1 import store_pb2 as pb
from kvtransfer.store.store import Store
from kvtransfer_services.daemon.metrics import counter, gauge
from kvtransfer_services.daemon.pulls import Pulls

_KEY_BYTES = 32
_TIER_METRICS = (
    (gauge, "entries", "Entries that a tier holds."),
    (gauge, "bytes", "Their size."),
    (gauge, "limit_bytes", "The most that a tier may hold, or 0 if it is not known."),
    (counter, "hits", "Entries that gets found in a tier, and in no faster one."),
    (counter, "errors", "Failed reads and writes, and damaged entries."),
)

log = logging.getLogger(__name__)


class StoreService:
    """Answers the store's gRPC calls, and collects its metrics for Prometheus."""

    def __init__(self, store: Store) -> None:
        self._store, self._pulls = store, Pulls()

    def collect(self) -> Iterator[Metric]:
        for kind, name, meaning in _TIER_METRICS:
            values = {tier: getattr(each, name) for tier, each in self._store.counters.items()}
            yield kind(f"store_{name}", meaning, values, "tier")
        yield counter("store_misses", "Gets that found nothing new.", self._store.misses)
        yield gauge("leases", "Offers that have not ended.", self._store.pools.leases)
        yield from self._pulls.collect()

    def _count(self, pull: Pull) -> None:
        try:
            self._pulls.count(pull.result())
        except KVTransferError as error:
            self._pulls.fail(error)

    def Lookup(self, request: pb.LookupRequest, context: object) -> pb.LookupReply:
        return pb.LookupReply(tokens=self._store.lookup(_keys(request.keys)) * ENTRY_TOKENS)

    def Put(self, request: pb.PutRequest, context: grpc.ServicerContext) -> pb.PutReply:
        prompt, ticket = prompt_from_proto(request.prompt), Ticket.from_proto(request.ticket)

        def on_pull(pull: Pull) -> None:
            pull.add_done_callback(self._count)
            if not context.add_callback(pull.cancel):
                pull.cancel()

        stored = self._store.put(request.form, prompt, ticket, on_pull)
        log.debug("put of %d tokens: %d are stored", len(prompt), stored)
        return pb.PutReply(tokens=stored)

    def Get(self, request: pb.GetRequest, context: object) -> pb.GetReply:
        prompt = prompt_from_proto(request.prompt)
        ticket = self._store.get(request.form, prompt, request.start)
        log.debug("get of %d tokens: %d are offered", len(prompt), ticket.tokens if ticket else 0)
        return pb.GetReply(ticket=ticket.to_proto() if ticket else None)

    def Delete(self, request: pb.DeleteRequest, context: object) -> connector_pb2.Ack:
        self._store.delete(_keys(request.keys))
        return connector_pb2.Ack()

    def Stats(self, request: object, context: object) -> pb.StoreStats:
        store = self._store
        tiers = {name: pb.TierStats(**vars(tier)) for name, tier in store.counters.items()}
        return pb.StoreStats(tiers=tiers, misses=store.misses, leases=store.pools.leases)


def _keys(data: bytes) -> list[bytes]:
    if len(data) % _KEY_BYTES:
        raise InvalidRequestError(
            f"{len(data)} bytes are no whole number of {_KEY_BYTES}-byte keys"
        )
    return [data[start : start + _KEY_BYTES] for start in range(0, len(data), _KEY_BYTES)]
