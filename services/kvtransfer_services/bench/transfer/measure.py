"""Time us, the limit and the peers in turns, so that the machine's other work falls on all."""

import os
import re
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack, closing
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from statistics import median

import numpy as np
import torch

from kvtransfer import Connector, PagedCache, Receipt
from kvtransfer_services.bench.transfer import pools as pattern
from kvtransfer_services.bench.transfer.baselines import (
    PEERS,
    ContiguousCopy,
    PeerLibrary,
    TcpStream,
)
from kvtransfer_services.bench.transfer.pools import SourceProcess
from kvtransfer_services.bench.transfer.shapes import SHAPES, BlockTables, Shape

OURS = "kvtransfer"
_WARM_UPS = 2
_PATIENCE_SECONDS = 4
"""A contender that has taken this long is not repeated any more."""


@dataclass(frozen=True)
class TransferCase:
    shape: str
    transport: str
    device: str
    threads: int
    repeats: int
    tokens: int | None = None
    peers: Sequence[str] = ()
    verify_checksums: bool = False
    run: int = 1


@dataclass(frozen=True)
class Timing:
    name: str
    blocks: str
    """Either "random", in the result's runs, or "contiguous"."""
    median_ms: float
    gb_per_s: float
    runs: int


@dataclass(frozen=True)
class TransferResult:
    shape: str
    tokens: int
    run: int
    """How many blocks in a row are neighbours."""
    device: str
    threads: int
    transport: str
    bytes: int
    median_ms: float
    """From the call of `pull` to its confirmed result, on random blocks."""
    gb_per_s: float
    limit: str
    limit_gb_per_s: float
    of_limit: float
    staging_bytes: int
    verified: bool
    contenders: list[Timing]
    kernel_ms: float | None = None
    """On a GPU over `local`: the copy kernel alone, and the contiguous copy, by the GPU's clock."""
    limit_kernel_ms: float | None = None


@dataclass
class _Contender:
    name: str
    blocks: str
    seconds: Callable[[], float]
    times: list[float] = field(default_factory=list)

    def take_turn(self) -> None:
        if len(self.times) < 2 or sum(self.times[1:]) < _PATIENCE_SECONDS:
            self.times.append(self.seconds())

    def figure(self, size: int) -> Timing:
        timed = self.times[min(_WARM_UPS, len(self.times) - 1) :]
        middle = median(timed)
        return Timing(self.name, self.blocks, middle * 1e3, size / middle / 1e9, len(timed))


class _Requests:
    """Moves the shape between newly drawn blocks, and checks what arrived."""

    def __init__(self, shape: Shape, run: int, connector: Connector, source: SourceProcess) -> None:
        self._shape, self._run, self._connector, self._source = shape, run, connector, source
        self._tokens, self._random = list(range(shape.tokens)), np.random.default_rng(0)
        self.intact = True

    def pull(self, tables: BlockTables) -> float:
        ticket = self._source.offer(tables)
        blocks, began = tables.ours.tolist(), time.perf_counter()
        self.receipt: Receipt = self._connector.pull(ticket, self._tokens, blocks).result()
        return time.perf_counter() - began

    def checked(self, move: Callable[[BlockTables], float], blocks: str = "random") -> float:
        tables = self._shape.draw(self._random, self._run if blocks == "random" else None)
        cache, seconds = self._connector.cache, move(tables)
        self.intact &= pattern.check_and_clear(cache, self._shape, tables)
        if cache.device.type == "cuda":
            torch.cuda.synchronize(cache.device)
        return seconds


def _read(peer: PeerLibrary, tables: BlockTables) -> float:
    began = time.perf_counter()
    peer.read(tables)
    return time.perf_counter() - began


def measure(setting: TransferCase) -> TransferResult:
    torch.set_num_threads(1)  # torch's idle threads spin, and would steal from the timed copy.
    shape = replace(SHAPES[setting.shape], tokens=setting.tokens or SHAPES[setting.shape].tokens)
    with ExitStack() as stack:
        source = SourceProcess(
            setting.shape, shape.tokens, setting.transport, setting.device, setting.threads
        )
        stack.callback(source.close)
        blocks = shape.pool_blocks(shape.destination)
        cache = PagedCache.allocate(shape.destination, blocks, setting.device)
        connector = Connector(
            cache,
            transport=setting.transport,
            threads=setting.threads,
            verify_checksums=setting.verify_checksums,
        )
        requests = _Requests(shape, setting.run, stack.enter_context(connector), source)
        source.ask("ready")
        staging = requests.checked(
            lambda tables: peak_growth([os.getpid(), source.pid], partial(requests.pull, tables))
        )
        transport, size = requests.receipt.transport, requests.receipt.bytes

        limit: ContiguousCopy | TcpStream
        if transport == "zmq":
            limit = stack.enter_context(closing(TcpStream(size, source.ask("stream", size))))
        else:
            limit = ContiguousCopy(size, cache.device, setting.threads)
        moves = {OURS: requests.pull}
        for name in setting.peers:
            peer = PEERS[name](cache)
            peer.connect(shape, *source.ask("peer", name))
            moves[name] = partial(_read, peer)
        contenders = [
            _Contender(name, blocks, partial(requests.checked, move, blocks))
            for blocks in ["random", "contiguous"][: 2 if setting.peers else 1]
            for name, move in moves.items()
        ]
        contenders.append(_Contender(limit.name, "contiguous", limit.seconds))
        for _ in range(_WARM_UPS + setting.repeats):
            for contender in contenders:
                contender.take_turn()
        kernels = []
        if cache.device.type == "cuda" and transport == "local":
            for contender, kernel in ((contenders[0], "_copy"), (contenders[-1], "Memcpy DtoD")):
                kernels.append(_device_ms(contender.seconds, kernel, setting.repeats))

    ours, *_, best = figures = [contender.figure(size) for contender in contenders]
    return TransferResult(
        setting.shape,
        shape.tokens,
        setting.run,
        torch.cuda.get_device_name(cache.device) if cache.device.type == "cuda" else "cpu",
        setting.threads,
        transport,
        size,
        ours.median_ms,
        ours.gb_per_s,
        best.name,
        best.gb_per_s,
        ours.gb_per_s / best.gb_per_s,
        int(staging),
        requests.intact and size == shape.nbytes and pattern.is_clear(cache),
        figures,
        *kernels,
    )


def _device_ms(work: Callable[[], object], kernel: str, repeats: int) -> float:
    """Apart from the timed runs, since the profiler slows the host down."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        for _ in range(repeats):
            work()
    events = [event for event in profile.events() or () if event.name.startswith(kernel)]
    return float(median(event.device_time for event in events)) / 1e3


def peak_growth(pids: Sequence[int], work: Callable[[], object]) -> int:
    """The most bytes by which the processes' private memory grows. Pools are shared memory."""

    def private() -> int:
        texts = (Path(f"/proc/{pid}/status").read_text() for pid in pids)
        return 1024 * sum(int(re.findall(r"RssAnon:\s*(\d+)", text)[0]) for text in texts)

    before = peak = private()
    with ThreadPoolExecutor(1) as thread:
        working = thread.submit(work)
        while wait([working], 0.002).not_done:
            peak = max(peak, private())
        working.result()
    return max(peak, private()) - before
