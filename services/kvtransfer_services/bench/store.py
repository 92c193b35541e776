"""A get from a store in another process, beside its limit: a direct pull, or a plain read."""

import multiprocessing
import os
import random
import re
import subprocess
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from importlib import import_module
from multiprocessing.connection import Connection
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
import torch

from kvtransfer import Connector, KVLayout, PagedCache, Part, Prompt, StoreClient, Ticket
from kvtransfer.errors import CorruptDataError, TransferError
from kvtransfer.layout.canonical import ENTRY_TOKENS
from kvtransfer_services.bench.transfer import pools as pattern
from kvtransfer_services.bench.transfer.pools import SourceProcess
from kvtransfer_services.bench.transfer.shapes import SHAPES
from kvtransfer_services.store.daemon import StoreDaemon
from kvtransfer_services.store.settings import StoreSettings

SHAPE = SHAPES["mla64"]
"""The store's memory must hold just one such prompt, so that two take turns on disk."""
Figures = dict[str, float]


class _Bench:
    def __init__(self, stack: ExitStack, address: str) -> None:
        self._source = SourceProcess("mla64", SHAPE.tokens, "local", "cpu", 2)
        stack.callback(self._source.close)
        cache = PagedCache.allocate(SHAPE.destination, SHAPE.pool_blocks(SHAPE.destination))
        self._connector = stack.enter_context(Connector(cache, transport="local", threads=2))
        self.client = stack.enter_context(StoreClient(address, SHAPE.source))
        self._tables = SHAPE.draw(np.random.default_rng(0))
        self._tokens = list(range(SHAPE.tokens))

    def put(self, salt: str) -> None:
        self.client.put(Prompt(self._tokens, salt=salt), self._source.offer(self._tables, salt))

    def direct(self) -> float:
        ticket = self._source.offer(self._tables)
        return self._timed("", lambda _: ticket)

    def get(self, salt: str) -> float:
        return self._timed(salt, self.client.get)

    def _timed(self, salt: str, ticket_for: Callable[[Prompt], Ticket | None]) -> float:
        prompt, blocks = Prompt(self._tokens, salt=salt), self._tables.ours.tolist()
        began = time.perf_counter()
        if ticket := ticket_for(prompt):
            self._connector.pull(ticket, prompt, blocks).result()
        seconds = time.perf_counter() - began
        if not pattern.check_and_clear(self._connector.cache, SHAPE, self._tables):
            raise CorruptDataError("the destination does not hold exactly the source's bytes")
        return seconds


@contextmanager
def _bench(address: str) -> Iterator[_Bench]:
    torch.set_num_threads(1)
    with ExitStack() as stack:
        yield _Bench(stack, address)


def _in_turns(contenders: dict[str, Callable[[], float]], repeats: int) -> Figures:
    """Each one's speed, and the first's over the second's."""
    runs = [[run() for run in contenders.values()] for _ in range(1 + repeats)]
    speeds = [SHAPE.nbytes / median(times[1:]) / 1e9 for times in zip(*runs, strict=True)]
    named = {f"{name}_gb_per_s": speed for name, speed in zip(contenders, speeds, strict=True)}
    return named | {"of_limit": speeds[0] / speeds[1]}


def from_memory(address: str, repeats: int, peers: bool) -> Figures:
    with _bench(address) as bench, ExitStack() as stack:
        bench.put("")
        contenders = {"get": lambda: bench.get(""), "direct_pull": bench.direct}
        if peers:
            entries = bench.client.stats().tiers["memory"].entries
            contenders["mooncake"] = stack.enter_context(mooncake_get(SHAPE.nbytes, entries))
        return _in_turns(contenders, repeats)


def from_disk(address: str, pid: int, folder: Path, repeats: int) -> Figures:
    """`folder` holds the store's own, named "store". The page cache is emptied before each read."""
    plain, buffer, salts = folder / "plain", bytearray(16 << 20), ["a", "b"]
    with plain.open("wb") as file:
        file.writelines([random.randbytes(SHAPE.nbytes // 16)] * 16)
        os.fsync(file.fileno())

    def get() -> float:
        _uncache(list(folder.glob("store/entries/*")))
        salts.reverse()
        return bench.get(salts[0])

    def read() -> float:
        _uncache([plain])
        began = time.perf_counter()
        with plain.open("rb", buffering=0) as file:
            while file.readinto(buffer):
                pass
        return time.perf_counter() - began

    with _bench(address) as bench:
        for salt in reversed(salts):
            bench.put(salt)
        figures, tiers = _in_turns({"get": get, "read": read}, repeats), bench.client.stats().tiers
        # Its shared memory is the memory tier and, while the source lives, the source's pool.
        status = dict(re.findall(r"(\w+):\s*(\d+) kB", Path(f"/proc/{pid}/status").read_text()))
    if tiers["memory"].hits:
        raise CorruptDataError("some entries came from memory, so the disk was not timed")
    beyond = int(status["VmHWM"]) - int(status["RssShmem"])
    return figures | {"peak_mib_beyond_memory": beyond / 1024}


def _uncache(paths: Sequence[Path]) -> None:
    for path in paths:
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


_SIZES = 10_000, 100_000
_CHAIN = 250
"""Entries in each prompt that is put."""
_LAYOUT = KVLayout.from_parts("bench", [Part(0, "k", 1, 1, "uint8")], block_size=256)


def lookups(repeats: int) -> dict[str, float]:
    """Of 4,096 tokens, through the client, in a store of each size in turn."""
    tokens, clients = range(256 * _CHAIN), dict[int, StoreClient]()

    def seconds(size: int) -> float:
        prompt = Prompt(tokens[:4096], salt=str(random.randrange(size // _CHAIN)))
        began = time.perf_counter()
        if clients[size].lookup(prompt) != len(prompt):
            raise CorruptDataError("the store lacks a prompt that was put")
        return time.perf_counter() - began

    with ExitStack() as stack:
        cache = PagedCache.allocate(_LAYOUT, _CHAIN)
        source = stack.enter_context(Connector(cache, listen="127.0.0.1:0"))
        for size in _SIZES:
            daemon = stack.enter_context(StoreDaemon(StoreSettings(port=0, memory=str(256 * size))))
            clients[size] = stack.enter_context(StoreClient(daemon.address, _LAYOUT))
            for salt in range(size // _CHAIN):
                prompt = Prompt(tokens, salt=str(salt))
                clients[size].put(prompt, source.offer(prompt, range(_CHAIN)).ticket)
        runs = zip(*([*map(seconds, _SIZES)] for _ in range(100 * repeats)), strict=True)
        return {
            f"ms_at_{n}_entries": median(run) * 1e3 for n, run in zip(_SIZES, runs, strict=True)
        }


_PORT = 50051
"""The benchmark has a network of its own."""


def _client(segment: int) -> Any:
    client = import_module("mooncake.store").MooncakeDistributedStore()
    if client.setup(
        "127.0.0.1", "P2PHANDSHAKE", segment, 64 << 20, "tcp", "", f"127.0.0.1:{_PORT}"
    ):
        raise TransferError("Mooncake Store could not start")
    return client


def _values(size: int, count: int) -> Any:
    return np.arange(size // 8).reshape(count, -1)


def _lend(size: int, count: int, pipe: Connection) -> None:
    client = _client(2 * size)
    values = enumerate(_values(size, count))
    pipe.send_bytes(bytes([any(client.put(str(key), value.tobytes()) for key, value in values)]))
    pipe.recv_bytes()


@contextmanager
def mooncake_get(size: int, count: int) -> Iterator[Callable[[], float]]:
    expected = _values(size, count)
    buffer, keys = np.zeros_like(expected), [str(key) for key in range(count)]

    def get() -> float:
        buffer[:], began = 0, time.perf_counter()
        client.batch_get_into(keys, [row.ctypes.data for row in buffer], [size // count] * count)
        seconds = time.perf_counter() - began
        if not np.array_equal(buffer, expected):
            raise TransferError("Mooncake Store gave other bytes than were put")
        return seconds

    program = Path(import_module("mooncake").__path__[0], "mooncake_master")
    with ExitStack() as stack:
        master = subprocess.Popen([program, f"--rpc_port={_PORT}"], stderr=subprocess.DEVNULL)
        stack.enter_context(master)
        stack.callback(master.kill)
        client, (ours, theirs) = _client(0), multiprocessing.Pipe()
        stack.callback(client.close)
        lender = multiprocessing.get_context("spawn").Process(
            target=_lend, args=(size, count, theirs)
        )
        lender.start()
        stack.callback(lender.kill)
        if not ours.poll(120) or ours.recv_bytes() != b"\0":
            raise TransferError("Mooncake Store did not take the values")
        client.register_buffer(buffer.ctypes.data, size)
        yield get


PREFIX, QUESTION = 2000, 16
"""Each worker's pool must hold just one such prompt, so that the next drives it out."""


def first_token(
    complete: Callable[[list[int]], int], settle: Callable[[], None], repeats: int
) -> dict[str, float]:
    """`complete` returns the cached tokens, and `settle` waits for the writes behind."""

    def seconds(prefix: list[int], expected: int) -> float:
        began = time.perf_counter()
        cached = complete([*prefix, *random.choices(range(100), k=QUESTION)])
        took = time.perf_counter() - began
        if cached != expected:
            raise TransferError(f"{cached} tokens were cached, and not the store's {expected}")
        settle()
        return took

    prefixes = [random.choices(range(100), k=PREFIX) for _ in range(max(repeats, 2))]
    cold = median(seconds(prefix, 0) for prefix in prefixes)
    warm = median(seconds(prefix, PREFIX // ENTRY_TOKENS * ENTRY_TOKENS) for prefix in prefixes)
    return {"computed_ms": cold * 1e3, "stored_ms": warm * 1e3, "speedup": cold / warm}
