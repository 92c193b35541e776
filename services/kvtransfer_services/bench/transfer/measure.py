"""Times our transfer and its baselines in turns, so that other load falls on all of them alike."""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from statistics import median

import numpy as np
import torch

from kvtransfer import Receipt
from kvtransfer_services.bench.harness import memory_bytes, timed
from kvtransfer_services.bench.transfer.baselines import PEERS, contiguous_copy, tcp_stream
from kvtransfer_services.bench.transfer.pools import PoolPair, TransferCase
from kvtransfer_services.bench.transfer.shapes import BlockTables

OURS = "kvtransfer"
_WARM_UPS = 2
_MAX_SECONDS = 4
"""A contender that has taken this long is not repeated any more."""

Contenders = dict[tuple[str, str], Callable[[], float]]
"""By name and kind of blocks, a function that returns the seconds of one transfer."""


@dataclass(frozen=True)
class Timing:
    """One contender's median."""

    name: str
    blocks: str
    """Either "random", in the result's runs, or "contiguous"."""
    median_ms: float
    gb_per_s: float
    runs: int


@dataclass(frozen=True)
class TransferResult:
    """The report on one shape. Its fields are the keys of `--json`."""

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


def measure(case: TransferCase) -> TransferResult:
    def pull(tables: BlockTables) -> float:
        ticket, blocks = pools.offer(tables), tables.ours.tolist()
        return timed(lambda: receipts.append(pools.connector.pull(ticket, tokens, blocks).result()))

    def checked(move: Callable[[BlockTables], float], blocks: str = "random") -> float:
        tables = shape.draw(random, case.run if blocks == "random" else None)
        result = move(tables)
        checks.append(pools.check_and_clear(tables))
        return result

    with ExitStack() as stack:
        pools, random = PoolPair(stack, case), np.random.default_rng(0)
        shape, cache, source = pools.shape, pools.cache, pools.source
        tokens, receipts, checks = list(range(shape.tokens)), list[Receipt](), list[bool]()
        staging = checked(lambda tables: _peak_growth(source.process.pid, partial(pull, tables)))
        transport, size = receipts[0].transport, receipts[0].bytes
        if transport == "zmq":
            port = source.call("serve_stream", size)
            name, limit = "raw TCP stream", tcp_stream(stack, size, port)
        else:
            name, limit = "contiguous copy", contiguous_copy(size, cache.device, case.threads)
        moves: dict[str, Callable[[BlockTables], float]] = {OURS: pull}
        for peer in case.peers:
            library = PEERS[peer](cache)
            library.connect(shape, *source.call("serve_peer", peer))
            moves[peer] = partial(timed, library.read)
        contenders: Contenders = {
            (mover, blocks): partial(checked, move, blocks)
            for blocks in ["random", "contiguous"][: 2 if case.peers else 1]
            for mover, move in moves.items()
        }
        timings = _in_turns(contenders | {(name, "contiguous"): limit}, size, case.repeats)
        kernels = []
        if cache.device.type == "cuda" and transport == "local":
            for work, kernel in ((partial(checked, pull), "_copy"), (limit, "Memcpy DtoD")):
                kernels.append(_device_ms(work, kernel, case.repeats))

    ours, best = timings[0], timings[-1]
    stray = any(tensor.view(torch.int64).count_nonzero() for tensor in cache.tensors)
    return TransferResult(
        case.shape,
        shape.tokens,
        case.run,
        torch.cuda.get_device_name(cache.device) if cache.device.type == "cuda" else "cpu",
        case.threads,
        transport,
        size,
        ours.median_ms,
        ours.gb_per_s,
        best.name,
        best.gb_per_s,
        ours.gb_per_s / best.gb_per_s,
        int(staging),
        all(checks) and size == shape.nbytes and not stray,
        timings,
        *kernels,
    )


def _in_turns(contenders: Contenders, size: int, repeats: int) -> list[Timing]:
    runs, timings = {key: list[float]() for key in contenders}, []
    for _ in range(_WARM_UPS + repeats):
        for key, times in runs.items():
            if len(times) < 2 or sum(times[1:]) < _MAX_SECONDS:
                times.append(contenders[key]())
    for key, times in runs.items():
        middle = median(warm := times[min(_WARM_UPS, len(times) - 1) :])
        timings.append(Timing(*key, middle * 1e3, size / middle / 1e9, len(warm)))
    return timings


def _device_ms(work: Callable[[], object], kernel: str, repeats: int) -> float:
    """Return a kernel's time on the GPU. The profiler slows the host, so these are extra runs."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        for _ in range(repeats):
            work()
    events = [event for event in profile.events() or () if event.name.startswith(kernel)]
    return float(median(event.device_time for event in events)) / 1e3


def _peak_growth(source_pid: int, work: Callable[[], object]) -> int:
    """Return the peak growth of both processes' private memory. The pools are shared memory."""

    def private() -> int:
        return sum(memory_bytes(pid)["RssAnon"] for pid in (os.getpid(), source_pid))

    before = peak = private()
    with ThreadPoolExecutor(1) as thread:
        working = thread.submit(work)
        while wait([working], 0.002).not_done:
            peak = max(peak, private())
        working.result()
    return max(peak, private()) - before
