"""Times our transfer against its baselines, and times its planning alone."""

import os
import time
import tracemalloc
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from statistics import median
from typing import Any

import numpy as np
import torch

from kvtransfer import Receipt
from kvtransfer.plan import Joiner, Planner, block_tables
from kvtransfer.settings import Names
from kvtransfer_services.bench.harness import Figures, memory_bytes
from kvtransfer_services.bench.transfer.baselines import contiguous_copy, tcp_stream
from kvtransfer_services.bench.transfer.load import Kind
from kvtransfer_services.bench.transfer.pools import Pace, PoolPair
from kvtransfer_services.bench.transfer.shapes import BlockTables, Shape

OURS = "kvtransfer"
_WARM_UPS = 2
_MAX_SECONDS = 4
"""A contender that has taken this long is not repeated any more."""

_Contenders = dict[tuple[str, str], Callable[[], float]]
"""By name and kind of blocks, a function that returns the seconds of one transfer."""


def measure(
    name: str,
    tokens: int | None,
    device: str,
    peers: Names,
    run: int,
    repeats: int,
    load: Kind,
    **options: Any,
) -> Figures:
    """Time pulls from the call to the confirmed result, on random blocks in runs of `run`."""

    def pull(tables: BlockTables) -> float:
        ticket, blocks = pools.offer(tables), tables.ours.tolist()
        start = partial(pools.connector.pull, ticket, prompt, blocks)
        return pools.beside_load(lambda: receipts.append(start().result()), paces)

    def by_peer(move: Callable[[BlockTables], None], tables: BlockTables) -> float:
        return pools.beside_load(partial(move, tables))

    def checked(move: Callable[[BlockTables], float], blocks: str = "random") -> float:
        tables = shape.draw(random, run if blocks == "random" else None)
        result = move(tables)
        checks.append(pools.check_and_clear(tables))
        return result

    random, threads = np.random.default_rng(0), options["threads"]
    with ExitStack() as stack:
        pools = PoolPair(stack, name, tokens, device, options, load)
        paces = list[Pace]()
        shape, cache, source = pools.shape, pools.cache, pools.source
        prompt, receipts, checks = list(range(shape.tokens)), list[Receipt](), list[bool]()
        staging = checked(lambda tables: _peak_growth(source.process.pid, partial(pull, tables)))
        transport, size = receipts[0].transport, receipts[0].bytes
        if transport == "zmq":
            port = source.call("serve_stream", size)
            limit, at_limit = "raw TCP stream", tcp_stream(stack, size, port)
        else:
            limit, at_limit = "contiguous copy", contiguous_copy(size, cache.device, threads)
        moves: dict[str, Callable[[BlockTables], float]] = {OURS: pull}
        moves |= {peer: partial(by_peer, pools.connect_peer(peer)) for peer in peers}
        contenders: _Contenders = {
            (mover, blocks): partial(checked, move, blocks)
            for blocks in ["random", "contiguous"][: 2 if peers else 1]
            for mover, move in moves.items()
        }
        contenders[limit, "contiguous"] = at_limit
        ours, *others, best = _in_turns(contenders, size, repeats)
        progress = None if load == "idle" else _progress(pools, paces[1 + _WARM_UPS :] or paces)
        kernel_ms = limit_kernel_ms = None
        if device == "cuda" and transport == "local":
            kernel_ms = _device_ms(partial(checked, pull), "_copy", repeats)
            limit_kernel_ms = _device_ms(at_limit, "Memcpy DtoD", repeats)
    stray = any(tensor.view(torch.int64).count_nonzero() for tensor in cache.tensors)
    return {
        "shape": name,
        "tokens": shape.tokens,
        "run": run,
        "device": torch.cuda.get_device_name(cache.device) if device == "cuda" else "cpu",
        "threads": threads,
        "load": load,
        "load_progress": progress,
        "transport": transport,
        "bytes": size,
        "median_ms": ours["median_ms"],
        "gb_per_s": ours["gb_per_s"],
        "limit": limit,
        "limit_gb_per_s": best["gb_per_s"],
        "of_limit": ours["gb_per_s"] / best["gb_per_s"],
        "staging_bytes": staging,
        "verified": all(checks) and size == shape.nbytes and not stray,
        "contenders": [ours, *others, best],
        "kernel_ms": kernel_ms,
        "limit_kernel_ms": limit_kernel_ms,
    }


def _in_turns(contenders: _Contenders, size: int, repeats: int) -> Iterator[Figures]:
    """Time the contenders in turns, so that other load falls on all of them alike."""
    runs = {key: list[float]() for key in contenders}
    for _ in range(_WARM_UPS + repeats):
        for key, times in runs.items():
            if len(times) < 2 or sum(times[1:]) < _MAX_SECONDS:
                times.append(contenders[key]())
    for (name, blocks), times in runs.items():
        warm = times[min(_WARM_UPS, len(times) - 1) :]
        speed = {"median_ms": median(warm) * 1e3, "gb_per_s": size / median(warm) / 1e9}
        yield {"name": name, "blocks": blocks, **speed, "runs": len(warm)}


def _progress(pools: PoolPair, during: list[Pace]) -> Figures:
    """Return the pace of each side's other work beside our pulls, of its pace without them."""
    alone = list[Pace]()
    pools.beside_load(partial(time.sleep, 0.5), alone)
    beside, without = (np.sum(paces, 0) for paces in (during, alone))
    source, reader = beside[::2] / beside[1::2] / (without[::2] / without[1::2])
    return {"source": source, "reader": reader}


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


def planning(shape: Shape, tokens: int, repeats: int) -> Figures:
    """Time a pull's planning, from block tables to addresses, once the peer's layout is known."""
    shape = replace(shape, tokens=tokens)
    source, destination = shape.source, shape.destination
    planner, tables = Planner([source], destination), shape.draw(np.random.default_rng(0))
    bases = np.arange(len(source.tensors)) << 40
    joiner, blocks = Joiner(bases, bases), tables.ours.tolist()
    pool = shape.pool_blocks(destination)

    def plan() -> float:
        began = time.perf_counter()
        ours = block_tables(destination, [pool], blocks, range(tokens), tokens)
        joined = list(joiner.join(planner.plan(0, tokens), [tables.theirs], ours))
        seconds = time.perf_counter() - began
        assert sum(copy.nbytes for _, copies in joined for copy in copies) == shape.nbytes
        return seconds

    milliseconds = median(plan() for _ in range(repeats)) * 1e3
    tracemalloc.start()
    plan()
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return {"tokens": tokens, "median_ms": milliseconds, "peak_bytes": peak}
