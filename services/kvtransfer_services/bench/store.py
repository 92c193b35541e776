"""`kvtransfer bench store`: gets and puts in each tier, lookups, and the first token."""

import itertools
import os
import random
import subprocess
import threading
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from importlib import import_module
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import numpy as np
import torch

from kvtransfer import Connector, KVLayout, PagedCache, Part, Prompt, StoreClient, Ticket
from kvtransfer.errors import CorruptDataError, TransferError
from kvtransfer.layout.canonical import ENTRY_TOKENS
from kvtransfer_services.bench.harness import ChildObject, medians, memory_bytes, start, timed
from kvtransfer_services.bench.transfer.baselines import load_peers
from kvtransfer_services.bench.transfer.pools import PoolPair
from kvtransfer_services.cli.local import child, cluster
from kvtransfer_services.router.settings import RouterSettings
from kvtransfer_services.store.daemon import StoreDaemon
from kvtransfer_services.store.settings import StoreSettings
from kvtransfer_services.worker.settings import WorkerSettings

_PREFIX, _QUESTION = 2000, 16
"""The tokens of `first_token`. A worker's pool holds just one prompt, so the next evicts it."""
_MOONCAKE_PORT = 50051  # It is free, since the benchmark has a network of its own.
_READERS = 8


class _Bench:
    """Two pools in two processes and a store in a third. Each prompt has the same tokens, and
    differs by its salt."""

    def __init__(self, stack: ExitStack, tokens: int, device: str = "cpu") -> None:
        name = "vllm-gqa" if device == "cuda" else "mla64"
        self.pools = PoolPair(stack, name, tokens, device, {"transport": "local", "threads": 2})
        self.shape, self._store = self.pools.shape, ExitStack()
        self._tables = self.shape.draw(np.random.default_rng(0))
        self._blocks = self._tables.ours.tolist()
        stack.push(self._store)

    def start_store(self, memory: int, *options: str) -> None:
        """Start the store, or start it again with nothing in its memory."""
        self._store.close()
        command = ["store", "--port=0", "--transport=local", f"--memory={memory}", *options]
        lines = list[str]()
        self.store = child.Child("store", command, os.environ, lambda _, line: lines.append(line))
        self._store.callback(child.stop, [self.store])
        while not (ready := [line for line in lines if "store ready on " in line]):
            if failure := self.store.failure():
                raise failure
            time.sleep(0.1)
        self.client = self._store.enter_context(
            StoreClient(ready[0].split()[-1], self.shape.source)
        )

    def prompt(self, salt: str = "", share: float = 1) -> Prompt:
        return Prompt(range(round(self.shape.tokens * share)), salt=salt)

    def put(self, salt: str = "") -> float:
        prompt, ticket = self.prompt(salt), self.pools.offer(self._tables, salt)
        began = time.perf_counter()
        if self.client.put(prompt, ticket) != len(prompt):
            raise CorruptDataError("the store did not keep all of a put")
        return time.perf_counter() - began

    def pull(self, prompt: Prompt, offered: Ticket | None = None) -> None:
        if not (ticket := offered or self.client.get(prompt)):
            raise CorruptDataError("the store lacks a prompt that was put")
        self.pools.connector.pull(ticket, prompt, self._blocks).result()

    def get(self, salt: str = "", direct: bool = False) -> float:
        seconds = timed(
            self.pull, self.prompt(salt), self.pools.offer(self._tables) if direct else None
        )
        self.verify()
        return seconds

    def verify(self) -> None:
        if not self.pools.check_and_clear(self._tables):
            raise CorruptDataError("the destination does not hold exactly the source's bytes")

    def hits(self, tier: str) -> int:
        return self.client.stats().tiers[tier].hits

    def speeds(self, contenders: dict[str, Callable[[], float]], repeats: int) -> dict[str, float]:
        """Run them in turns. Return each one's speed, and the first's over the second's."""
        times = medians(lambda: [run() for run in contenders.values()], repeats)
        named = zip(contenders, times, strict=True)
        speeds = {f"{name}_gb_per_s": self.shape.nbytes / seconds / 1e9 for name, seconds in named}
        return speeds | {"of_limit": times[1] / times[0]}


def from_memory(tokens: int, repeats: int, peers: bool) -> dict[str, float]:
    """Time a get from memory against a direct pull, and with `peers` against Mooncake Store."""
    if peers:
        load_peers(["Mooncake"], tcp=True)
    with ExitStack() as stack:
        bench = _Bench(stack, tokens)
        bench.start_store(bench.shape.nbytes)
        bench.put()
        contenders = {"get": lambda: bench.get(), "direct_pull": lambda: bench.get(direct=True)}
        if peers:
            contenders["mooncake"] = _mooncake_get(
                stack, bench.shape.nbytes, tokens // ENTRY_TOKENS
            )
        return bench.speeds(contenders, repeats)


def with_gpu(tokens: int, repeats: int) -> dict[str, float]:
    """Time a get into a GPU and a put from it, against one copy from pinned memory."""

    def copy() -> float:
        return timed(target.copy_, pinned)  # It returns once the copy has ended.

    def put() -> float:
        bench.client.delete(bench.prompt())
        return bench.put()

    with ExitStack() as stack:
        bench = _Bench(stack, tokens, "cuda")
        pinned = torch.zeros(bench.shape.nbytes, dtype=torch.uint8, pin_memory=True)
        target = torch.empty_like(pinned, device="cuda")
        bench.start_store(bench.shape.nbytes)
        first = {"first_put_s": bench.put(), "first_get_s": bench.get()}
        figures = bench.speeds({"get": lambda: bench.get(), "copy": copy, "put": put}, repeats)
    return figures | {"put_of_limit": figures["put_gb_per_s"] / figures["copy_gb_per_s"]} | first


def from_disk(parent: Path | None, tokens: int, repeats: int) -> dict[str, float]:
    """Time a get of ten times the store's memory against a plain read of the same files.

    Neither has the page cache. Before each get, a prefix a tenth as long takes all of the memory.
    """

    def peak_during(work: Callable[[], object]) -> int:
        _drop_from_page_cache(folder.glob("entries/*"))
        Path(f"/proc/{bench.store.process.pid}/clear_refs").write_text("5")
        work()
        return memory_bytes(bench.store.process.pid)["VmHWM"] - memory

    def get() -> float:
        tenth = peak_during(partial(bench.pull, bench.prompt("other", 0.1)))
        seconds, reads = list[float](), bench.hits("disk")
        peaks.append((tenth, peak_during(lambda: seconds.append(bench.get()))))
        if bench.hits("disk") - reads != len(files):
            raise CorruptDataError("some entries came from memory, so the disk was not timed")
        return seconds[0]

    def read() -> float:
        _drop_from_page_cache(files)
        began = time.perf_counter()
        for path in files:
            with path.open("rb", buffering=0) as file:
                while file.readinto(buffer):
                    pass
        return time.perf_counter() - began

    with ExitStack() as stack:
        folder, bench = (
            Path(stack.enter_context(TemporaryDirectory(dir=parent))),
            _Bench(stack, tokens),
        )
        memory, buffer, peaks = (
            bench.shape.nbytes // 10,
            bytearray(16 << 20),
            list[tuple[int, int]](),
        )
        bench.start_store(memory, f"--disk={folder}")
        bench.put()
        files = sorted(folder.glob("entries/*"), key=os.path.getmtime)
        bench.put("other")
        bench.start_store(memory, f"--disk={folder}")  # It no longer maps the source's pool.
        figures = bench.speeds({"get": get, "read": read}, repeats)
    short, long = (max(each) / 2**20 for each in zip(*peaks, strict=True))
    return figures | {"peak_mib_beyond_memory": long, "peak_mib_for_a_tenth": short}


def cold_readers(parent: Path | None, tokens: int) -> dict[str, float]:
    """Count the disk's reads for eight readers of one prefix, in twice its size and in a tenth."""
    figures = {}
    with ExitStack() as stack:
        disk, bench = (
            f"--disk={stack.enter_context(TemporaryDirectory(dir=parent))}",
            _Bench(stack, tokens),
        )
        threads = stack.enter_context(ThreadPoolExecutor(_READERS))
        bench.start_store(bench.shape.nbytes, disk)
        bench.put()
        for name, share in (("reads_per_entry", 2), ("reads_per_entry_streamed", 0.1)):
            bench.start_store(int(share * bench.shape.nbytes), disk)
            list(threads.map(bench.pull, [bench.prompt()] * _READERS))
            bench.verify()
            figures[name] = bench.hits("disk") / (tokens // ENTRY_TOKENS)
    return figures


def busy_lookups(parent: Path | None, tokens: int, repeats: int) -> dict[str, float]:
    """Time lookups while one client puts new prefixes and another gets one from disk, nonstop."""

    def keep(work: Callable[[int], object]) -> int:
        return next(number for number in itertools.count() if (work(number), ended.is_set())[1]) + 1

    def lookup() -> float:
        time.sleep(0.01)
        began = time.perf_counter()
        if bench.client.lookup(prompt) != tokens:
            raise CorruptDataError("the store lacks a prompt that was put")
        return time.perf_counter() - began

    with ExitStack() as stack:
        disk, bench = (
            f"--disk={stack.enter_context(TemporaryDirectory(dir=parent))}",
            _Bench(stack, tokens),
        )
        size, prompt, ended = bench.shape.nbytes, bench.prompt(), threading.Event()
        bench.start_store(size // 2, disk, f"--disk-size={4 * size}")
        bench.put()
        threads, began = stack.enter_context(ThreadPoolExecutor(2)), time.perf_counter()
        stack.callback(ended.set)
        puts = threads.submit(keep, lambda number: bench.put(str(number)))
        gets = threads.submit(keep, lambda _: bench.pull(prompt))
        times = np.array([lookup() for _ in range(100 * repeats)]) * 1e3
        ended.set()
        moved = {"put_gb_per_s": puts.result() * size, "get_gb_per_s": gets.result() * size}
        speeds = {name: each / (time.perf_counter() - began) / 1e9 for name, each in moved.items()}
        bench.verify()
    return {
        "median_ms": float(np.median(times)),
        "p99_ms": float(np.percentile(times, 99)),
    } | speeds


def _drop_from_page_cache(paths: Iterable[Path]) -> None:
    for path in paths:
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


class MooncakeClient:
    """A client of Mooncake Store, which lends it `segment` bytes. It knows the values to store."""

    def __init__(self, segment: int, size: int, count: int) -> None:
        self.values = np.arange(size // 8).reshape(count, -1)
        self.store = import_module("mooncake.store").MooncakeDistributedStore()
        master = f"127.0.0.1:{_MOONCAKE_PORT}"
        if self.store.setup("127.0.0.1", "P2PHANDSHAKE", segment, 64 << 20, "tcp", "", master):
            raise TransferError("Mooncake Store could not start")

    def put(self) -> bool:
        return not any(self.store.put(str(i), row.tobytes()) for i, row in enumerate(self.values))


def _mooncake_get(stack: ExitStack, size: int, count: int) -> Callable[[], float]:
    """Return a function that times Mooncake Store's get from another process.

    It is one batch over TCP into a contiguous registered buffer, so unlike ours it fills no pages.
    """
    program = f"{import_module('mooncake').__path__[0]}/mooncake_master"
    start(stack, program, f"--rpc_port={_MOONCAKE_PORT}", stderr=subprocess.DEVNULL)
    client = MooncakeClient(0, size, count)
    stack.callback(client.store.close)
    if not ChildObject(stack, MooncakeClient, 2 * size, size, count).call("put"):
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
