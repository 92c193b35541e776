"""The store's memory, and for each model a connector that sees it as a pool of blocks."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache

from google.protobuf.message import DecodeError

from kvtransfer.cache.paged import PagedCache, allocate_bytes
from kvtransfer.connector.connector import HostedConnector
from kvtransfer.errors import InvalidRequestError, OverloadedError
from kvtransfer.layout import Ints
from kvtransfer.layout.canonical import EntryFormat
from kvtransfer.plan.selection import absent_tables
from kvtransfer.rpc.codec import layout_from_proto
from kvtransfer.rpc.v1 import layout_pb2
from kvtransfer.store.memory import Slot

MAX_POOLS = 8

OpenConnector = Callable[[PagedCache, int], HostedConnector]
"""Makes a listening connector. Each open one has its own number, below MAX_POOLS."""


@lru_cache(4 * MAX_POOLS)
def parse_form(message: bytes) -> EntryFormat:
    try:
        return EntryFormat.of(layout_from_proto(layout_pb2.Layout.FromString(message)))
    except DecodeError:
        raise InvalidRequestError("the form is not a serialised Layout") from None


@dataclass
class EntryPool:
    """One model's view of the store's memory, in which each entry is a run of blocks."""

    form: EntryFormat
    connector: HostedConnector
    number: int
    users: int = 0

    def tables(self, tokens: int, slots: Iterable[Slot]) -> list[Ints]:
        """Return block tables for so many tokens, with only these slots' blocks in them."""
        tables = absent_tables(self.form.layout, tokens)
        for slot in slots:
            places = slot.entry.blocks
            tables[slot.entry.group][places.start : places.stop] = slot.blocks
        return tables


class EntryPools:
    """Owns the store's memory, and opens a pool for each canonical form that is asked for."""

    def __init__(self, size: int, open_connector: OpenConnector) -> None:
        self._memory, self._file = allocate_bytes(size, "cpu", "lower --memory")
        self.bytes = self._memory.numpy().data
        self._open, self._pools = open_connector, OrderedDict[int, EntryPool]()
        """By their numbers, the least recently used first."""
        self._lock = threading.Lock()

    @property
    def leases(self) -> int:
        return sum(pool.connector.leases for pool in list(self._pools.values()))

    @property
    def forms(self) -> list[EntryFormat]:
        return [pool.form for pool in list(self._pools.values())]

    @contextmanager
    def use(self, form: EntryFormat) -> Iterator[EntryPool]:
        with self._lock:
            pools = self._pools.values()
            pool = next((each for each in pools if each.form is form), None)
            pool = pool or next((each for each in pools if each.form == form), None)
            pool = pool or self._new(form)
            pool.form, self._pools[pool.number] = form, pool  # Comparing forms is slow.
            self._pools.move_to_end(pool.number)
            pool.users += 1
        try:
            yield pool
        finally:
            with self._lock:
                pool.users -= 1

    def _new(self, form: EntryFormat) -> EntryPool:
        memory = self._memory
        if (size := form.span_bytes) > len(memory):
            raise OverloadedError(f"one entry takes {size:,} bytes; raise the store's --memory")
        number = self._free_number()
        tensors = [memory[: len(memory) // n * n].view(-1, n) for n in form.block_bytes]
        cache = PagedCache(form.layout, tensors)
        cache.file, cache.pinnable = self._file, True
        return EntryPool(form, self._open(cache, number), number)

    def _free_number(self) -> int:
        """Return a number for a new pool. Closing an idle one is safe: its entries outlive it."""
        if free := set(range(MAX_POOLS)) - self._pools.keys():
            return min(free)
        for pool in self._pools.values():
            if not (pool.users or pool.connector.leases):
                del self._pools[pool.number]
                pool.connector.close()
                return pool.number
        raise OverloadedError(f"the store is busy with {MAX_POOLS} other models; retry")

    def close(self) -> None:
        with self._lock:
            while self._pools:
                self._pools.popitem()[1].connector.close()
