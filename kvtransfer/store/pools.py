"""The store's memory, and for each model a connector that sees it as a pool of entries."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from google.protobuf.message import DecodeError

from kvtransfer.cache.paged import PagedCache, allocate_bytes
from kvtransfer.connector import Connector
from kvtransfer.errors import InvalidRequestError, OverloadedError
from kvtransfer.layout.canonical import EntryFormat
from kvtransfer.rpc.codec import layout_from_proto
from kvtransfer.rpc.v1 import layout_pb2

MAX_POOLS = 8

OpenConnector = Callable[[PagedCache, int], Connector]
"""Makes a listening connector. Each open one has its own number, below MAX_POOLS."""


@dataclass
class EntryPool:
    """One model's view of the store's memory, in which each block is one entry."""

    form: EntryFormat
    connector: Connector
    number: int
    users: int = 0


class EntryPools:
    """Owns the store's memory, and opens a pool for each canonical form that is asked for."""

    def __init__(self, size: int, open_connector: OpenConnector) -> None:
        self._memory, self._file = allocate_bytes(size, "cpu", "lower --memory")
        self.bytes = self._memory.numpy().data
        self._open, self._pools = open_connector, OrderedDict[bytes, EntryPool]()
        self._lock = threading.Lock()

    @property
    def leases(self) -> int:
        return sum(pool.connector.leases for pool in list(self._pools.values()))

    @contextmanager
    def use(self, form: bytes) -> Iterator[EntryPool]:
        with self._lock:
            pool = self._pools[form] = self._pools.get(form) or self._new(form)
            self._pools.move_to_end(form)
            pool.users += 1
        try:
            yield pool
        finally:
            with self._lock:
                pool.users -= 1

    def _new(self, message: bytes) -> EntryPool:
        try:
            form = EntryFormat.of(layout_from_proto(layout_pb2.Layout.FromString(message)))
        except DecodeError:
            raise InvalidRequestError("the form is not a serialised Layout") from None
        size = form.entry_bytes
        if size > len(self._memory):
            raise OverloadedError(f"one entry takes {size:,} bytes; raise the store's --memory")
        number = self._free_number()
        blocks = self._memory[: len(self._memory) // size * size].view(-1, size)
        cache = PagedCache(form.layout, [blocks])
        cache.file = self._file
        return EntryPool(form, self._open(cache, number), number)

    def _free_number(self) -> int:
        """Return a number for a new pool. Closing an idle one is safe: its entries outlive it."""
        if free := set(range(MAX_POOLS)) - {pool.number for pool in self._pools.values()}:
            return min(free)
        for form, pool in self._pools.items():
            if not (pool.users or pool.connector.leases):
                del self._pools[form]
                pool.connector.close()
                return pool.number
        raise OverloadedError(f"the store is busy with {MAX_POOLS} other models; retry")

    def close(self) -> None:
        with self._lock:
            while self._pools:
                self._pools.popitem()[1].connector.close()
