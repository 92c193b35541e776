"""`kvtransfer bench store`: gets from memory and from disk, lookups, and the first token."""

import os
import random
import subprocess
import time
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from importlib import import_module
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import numpy as np

from kvtransfer import Connector, KVLayout, PagedCache, Part, Prompt, StoreClient
from kvtransfer.errors import CorruptDataError, TransferError
from kvtransfer.layout.canonical import ENTRY_TOKENS
from kvtransfer_services.bench.harness import ChildObject, medians, memory_bytes, start, timed
from kvtransfer_services.bench.transfer.baselines import load_peers
from kvtransfer_services.bench.transfer.pools import PoolPair
from kvtransfer_services.bench.transfer.shapes import SHAPES
from kvtransfer_services.cli.local import child, cluster
from kvtransfer_services.router.settings import RouterSettings
from kvtransfer_services.store.daemon import StoreDaemon
from kvtransfer_services.store.settings import StoreSettings
from kvtransfer_services.worker.settings import WorkerSettings

SHAPE = SHAPES["mla64"]
"""The prompt of a get. The store's memory holds just one, so that two take turns on disk."""
_PREFIX, _QUESTION = 2000, 16
"""The tokens of `first_token`. A worker's pool holds just one prompt, so the next evicts it."""
_MOONCAKE_PORT = 50051  # It is free, since the benchmark has a network of its own.


class _Gets:
    """Starts a store, and times pulls of one prompt from it, or straight from its source."""

    def __init__(self, stack: ExitStack, *options: str) -> None:
        command, lines = ["store", "--port=0", f"--memory={SHAPE.nbytes}", *options], list[str]()
        self.store = child.Child("store", command, os.environ, lambda _, line: lines.append(line))
        stack.callback(child.stop, [self.store])
        while not (ready := [line for line in lines if "store ready on " in line]):
            if failure := self.store.failure():
                raise failure
            time.sleep(0.1)
        self._pools = PoolPair(stack, "mla64", None, "cpu", {"transport": "local", "threads": 2})
        self._tables, self._tokens = SHAPE.draw(np.random.default_rng(0)), list(range(SHAPE.tokens))
        self.client = stack.enter_context(StoreClient(ready[0].split()[-1], SHAPE.source))

    def put(self, salt: str = "") -> None:
        self.client.put(Prompt(self._tokens, salt=salt), self._pools.offer(self._tables, salt))

    def get(self, salt: str = "", direct: bool = False) -> float:
        def pull(prompt: Prompt, blocks: list[int]) -> None:
            if ticket := offered or self.client.get(prompt):
                self._pools.connector.pull(ticket, prompt, blocks).result()

        offered = self._pools.offer(self._tables) if direct else None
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


def from_memory(repeats: int, peers: bool) -> dict[str, float]:
    """Time a get from memory against a direct pull, and with `peers` against Mooncake Store."""
    if peers:
        load_peers(["Mooncake"], tcp=True)
    with ExitStack() as stack:
        gets = _Gets(stack)
        gets.put()
        contenders = {"get": lambda: gets.get(), "direct_pull": lambda: gets.get(direct=True)}
        if peers:
            entries = gets.client.stats().tiers["memory"].entries
            contenders["mooncake"] = _mooncake_get(stack, entries)
        return _speeds(contenders, repeats)


def from_disk(parent: Path | None, repeats: int) -> dict[str, float]:
    """Time a get from a store's disk against a plain read, with no page cache."""

    def get() -> float:
        _drop_from_page_cache(folder.glob("store/entries/*"))
        salts.reverse()
        return gets.get(salts[0])

    def read() -> float:
        _drop_from_page_cache([plain])
        began = time.perf_counter()
        with plain.open("rb", buffering=0) as file:
            while file.readinto(buffer):
                pass
        return time.perf_counter() - began

    with ExitStack() as stack:
        folder = Path(stack.enter_context(TemporaryDirectory(dir=parent)))
        plain, buffer, salts = folder / "plain", bytearray(16 << 20), ["a", "b"]
        with plain.open("wb") as file:
            file.writelines([random.randbytes(SHAPE.nbytes // 16)] * 16)
            os.fsync(file.fileno())
        gets = _Gets(stack, f"--disk={folder}/store")
        for salt in reversed(salts):
            gets.put(salt)
        figures = _speeds({"get": get, "read": read}, repeats)
        if gets.client.stats().tiers["memory"].hits:
            raise CorruptDataError("some entries came from memory, so the disk was not timed")
        # The store's shared memory is its memory tier and, while the source lives, that pool too.
        memory = memory_bytes(gets.store.process.pid)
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
    start(stack, program, f"--rpc_port={_MOONCAKE_PORT}", stderr=subprocess.DEVNULL)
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

    def seconds(size: int) -> float:
        prompt = Prompt(tokens[:4096], salt=str(random.randrange(size // per_prompt)))
        began = time.perf_counter()
        if clients[size].lookup(prompt) != len(prompt):
            raise CorruptDataError("the store lacks a prompt that was put")
        return time.perf_counter() - began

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


def first_token(model: str, repeats: int) -> dict[str, float]:
    """Time the first token of a prompt that is computed, and then of one loaded from the store."""

    def seconds(prefix: list[int], expected: int) -> float:
        body = {"prompt": [*prefix, *random.choices(range(100), k=_QUESTION)], "max_tokens": 1}
        began = time.perf_counter()
        *_, last = started.client.complete("/v1/completions", body)
        took = time.perf_counter() - began
        if (cached := last["usage"]["prompt_tokens_details"]["cached_tokens"]) != expected:
            raise TransferError(f"{cached} tokens were cached, and not the store's {expected}")
        time.sleep(0.5)  # The workers write to the store in the background.
        while any(worker["blocks_in_use"] for worker in started.client.workers()):
            time.sleep(0.1)
        return took

    prefixes = [random.choices(range(100), k=_PREFIX) for _ in range(max(repeats, 2))]
    worker = WorkerSettings(role="decode", model=model, port=0)
    worker = worker.replace(num_blocks=(_PREFIX + _QUESTION) // worker.block_size + 1)
    store = StoreSettings(port=0, memory=len(prefixes) * 96 << 20)
    spec = cluster.ClusterSpec(RouterSettings(model=model, port=0), worker, store=store)
    with cluster.running(spec) as started:
        cold = median(seconds(each, 0) for each in prefixes)
        warm = median(seconds(each, _PREFIX // ENTRY_TOKENS * ENTRY_TOKENS) for each in prefixes)
    return {"computed_ms": cold * 1e3, "stored_ms": warm * 1e3, "speedup": cold / warm}
