"""`kvtransfer bench store`: gets from memory and from disk, lookups, and the first token."""

import os
import random
import subprocess
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from importlib import import_module
from pathlib import Path
from statistics import median

import numpy as np

from kvtransfer import Connector, KVLayout, PagedCache, Part, Prompt, StoreClient, Ticket
from kvtransfer.errors import CorruptDataError, TransferError
from kvtransfer.layout.canonical import ENTRY_TOKENS
from kvtransfer_services.bench.harness import (
    ChildObject,
    medians,
    memory_bytes,
    running,
    timed,
)
from kvtransfer_services.bench.transfer.pools import PoolPair, TransferCase
from kvtransfer_services.bench.transfer.shapes import SHAPES
from kvtransfer_services.store.daemon import StoreDaemon
from kvtransfer_services.store.settings import StoreSettings

SHAPE = SHAPES["mla64"]
"""The prompt of a get. The store's memory must hold just one, so that two take turns on disk."""
PREFIX, QUESTION = 2000, 16
"""The tokens of `first_token`. A worker's pool must hold just one prompt, so the next evicts it."""
_MOONCAKE_PORT = 50051  # It is free, since the benchmark has a network of its own.


class _Gets:
    """Times pulls of one prompt from a store in another process, or straight from its source."""

    def __init__(self, stack: ExitStack, address: str) -> None:
        self._pools = PoolPair(stack, TransferCase("mla64", "local", "cpu", threads=2, repeats=1))
        self._tables, self._tokens = SHAPE.draw(np.random.default_rng(0)), list(range(SHAPE.tokens))
        self.client = stack.enter_context(StoreClient(address, SHAPE.source))

    def put(self, salt: str = "") -> None:
        self.client.put(Prompt(self._tokens, salt=salt), self._pools.offer(self._tables, salt))

    def direct(self) -> float:
        return self.get(offered=self._pools.offer(self._tables))

    def get(self, salt: str = "", offered: Ticket | None = None) -> float:
        def pull(prompt: Prompt, blocks: list[int]) -> None:
            if ticket := offered or self.client.get(prompt):
                self._pools.connector.pull(ticket, prompt, blocks).result()

        seconds = timed(pull, Prompt(self._tokens, salt=salt), self._tables.ours.tolist())
        if not self._pools.check_and_clear(self._tables):
            raise CorruptDataError("the destination does not hold exactly the source's bytes")
        return seconds


def _speeds(contenders: dict[str, Callable[[], float]], repeats: int) -> dict[str, float]:
    """Run the contenders in turns. Return each one's speed, and the first's over the second's."""
    times = medians(lambda: [run() for run in contenders.values()], repeats)
    named = zip(contenders, times, strict=True)
    speeds = {f"{name}_gb_per_s": SHAPE.nbytes / seconds / 1e9 for name, seconds in named}
    return speeds | {"of_limit": times[1] / times[0]}


def from_memory(address: str, repeats: int, peers: bool) -> dict[str, float]:
    """Time a get from memory against a direct pull, and with `peers` against Mooncake Store."""
    with ExitStack() as stack:
        gets = _Gets(stack, address)
        gets.put()
        contenders: dict[str, Callable[[], float]] = {"get": gets.get, "direct_pull": gets.direct}
        if peers:
            entries = gets.client.stats().tiers["memory"].entries
            contenders["mooncake"] = _mooncake_get(stack, entries)
        return _speeds(contenders, repeats)


def from_disk(address: str, pid: int, folder: Path, repeats: int) -> dict[str, float]:
    """Time a get from the store in `folder`/store against a plain read, with no page cache."""
    plain, buffer, salts = folder / "plain", bytearray(16 << 20), ["a", "b"]
    with plain.open("wb") as file:
        file.writelines([random.randbytes(SHAPE.nbytes // 16)] * 16)
        os.fsync(file.fileno())

    def get() -> float:
        _drop_from_page_cache(folder.glob("store/entries/*"))
        salts.reverse()
        return gets.get(salts[0])

    def read() -> None:
        with plain.open("rb", buffering=0) as file:
            while file.readinto(buffer):
                pass

    def timed_read() -> float:
        _drop_from_page_cache([plain])
        return timed(read)

    with ExitStack() as stack:
        gets = _Gets(stack, address)
        for salt in reversed(salts):
            gets.put(salt)
        figures = _speeds({"get": get, "read": timed_read}, repeats)
        if gets.client.stats().tiers["memory"].hits:
            raise CorruptDataError("some entries came from memory, so the disk was not timed")
        # The store's shared memory is its memory tier and, while the source lives, that pool too.
        memory = memory_bytes(pid)
    return figures | {"peak_mib_beyond_memory": (memory["VmHWM"] - memory["RssShmem"]) / 2**20}


def _drop_from_page_cache(paths: Iterable[Path]) -> None:
    for path in paths:
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


class MooncakeClient:
    """A client of Mooncake Store, which lends it `segment` bytes. It knows the values to store."""

    def __init__(self, segment: int, count: int) -> None:
        self.values = np.arange(SHAPE.nbytes // 8).reshape(count, -1)
        self.store = import_module("mooncake.store").MooncakeDistributedStore()
        master = f"127.0.0.1:{_MOONCAKE_PORT}"
        if self.store.setup("127.0.0.1", "P2PHANDSHAKE", segment, 64 << 20, "tcp", "", master):
            raise TransferError("Mooncake Store could not start")

    def put(self) -> bool:
        return not any(self.store.put(str(i), row.tobytes()) for i, row in enumerate(self.values))


def _mooncake_get(stack: ExitStack, count: int) -> Callable[[], float]:
    """Return a function that times Mooncake Store's get from another process.

    It is one batch over TCP into a contiguous registered buffer, so unlike ours it fills no pages.
    """
    program = f"{import_module('mooncake').__path__[0]}/mooncake_master"
    stack.enter_context(running(program, f"--rpc_port={_MOONCAKE_PORT}", stderr=subprocess.DEVNULL))
    client = MooncakeClient(0, count)
    stack.callback(client.store.close)
    if not ChildObject(stack, MooncakeClient, 2 * SHAPE.nbytes, count).call("put"):
        raise TransferError("Mooncake Store did not take the values")
    buffer, keys = np.zeros_like(client.values), [str(key) for key in range(count)]
    client.store.register_buffer(buffer.ctypes.data, buffer.nbytes)
    addresses, sizes = [row.ctypes.data for row in buffer], [row.nbytes for row in buffer]

    def get() -> float:
        buffer[:] = 0
        seconds = timed(client.store.batch_get_into, keys, addresses, sizes)
        if not np.array_equal(buffer, client.values):
            raise TransferError("Mooncake Store gave other bytes than were put")
        return seconds

    return get


def lookups(repeats: int) -> dict[str, float]:
    """Time a client's lookup of 4,096 tokens, in a store of 10,000 entries and one of 100,000."""
    layout = KVLayout.from_parts("bench", [Part(0, "k", 1, 1, "uint8")], block_size=256)
    per_prompt, clients = 250, dict[int, StoreClient]()
    tokens = range(256 * per_prompt)

    def look_up(size: int, prompt: Prompt) -> None:
        if clients[size].lookup(prompt) != len(prompt):
            raise CorruptDataError("the store lacks a prompt that was put")

    def seconds(size: int) -> float:
        salt = str(random.randrange(size // per_prompt))
        return timed(look_up, size, Prompt(tokens[:4096], salt=salt))

    with ExitStack() as stack:
        cache = PagedCache.allocate(layout, per_prompt)
        source = stack.enter_context(Connector(cache, listen="127.0.0.1:0"))
        for size in (10_000, 100_000):
            daemon = stack.enter_context(StoreDaemon(StoreSettings(port=0, memory=256 * size)))
            clients[size] = stack.enter_context(StoreClient(daemon.address, layout))
            for salt in range(size // per_prompt):
                prompt = Prompt(tokens, salt=str(salt))
                clients[size].put(prompt, source.offer(prompt, range(per_prompt)).ticket)
        times = medians(lambda: [*map(seconds, clients)], 100 * repeats, warm_ups=0)
    return {f"ms_at_{n}_entries": each * 1e3 for n, each in zip(clients, times, strict=True)}


def first_token(
    complete: Callable[[list[int]], int], settle: Callable[[], None], repeats: int
) -> dict[str, float]:
    """Time the first token of a prompt that is computed, and then of one loaded from the store.

    `complete` returns the number of cached tokens, and `settle` waits for background writes.
    """

    def ask(prefix: list[int], expected: int) -> None:
        if (cached := complete([*prefix, *random.choices(range(100), k=QUESTION)])) != expected:
            raise TransferError(f"{cached} tokens were cached, and not the store's {expected}")

    def seconds(prefix: list[int], expected: int) -> float:
        took = timed(ask, prefix, expected)
        settle()
        return took

    prefixes = [random.choices(range(100), k=PREFIX) for _ in range(max(repeats, 2))]
    cold = median(seconds(prefix, 0) for prefix in prefixes)
    warm = median(seconds(prefix, PREFIX // ENTRY_TOKENS * ENTRY_TOKENS) for prefix in prefixes)
    return {"computed_ms": cold * 1e3, "stored_ms": warm * 1e3, "speedup": cold / warm}
