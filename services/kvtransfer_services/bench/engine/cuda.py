"""On CUDA: decode attention against memory bandwidth, and a long prompt's activation memory."""

import random
from collections.abc import Callable
from contextlib import closing
from statistics import median

import torch

from kvtransfer_services.bench.engine.subject import (
    Figures,
    generate,
    hardware,
    new_prompt,
    prepared,
)
from kvtransfer_services.engine.attention import Batch, Pattern, attend
from kvtransfer_services.engine.engine import Engine
from kvtransfer_services.engine.request import Request, Span
from kvtransfer_services.engine.settings import EngineSettings

_HEADS, _RANK, _CHANNELS = 16, 512, 576
_LAUNCHES = 20


def attention(device: torch.device, block_size: int, tokens: int, batch: int) -> Figures:
    """Absorbed MLA in bfloat16, over blocks drawn at random from a pool of twice the size."""
    width = -(-tokens // block_size)
    blocks = random.sample(range(2 * batch * width), batch * width)
    plane = torch.randn(2 * len(blocks) * block_size, 1, _CHANNELS, device=device).bfloat16()
    queries = torch.randn(batch, _HEADS, _CHANNELS, device=device).bfloat16()
    requests = [Request([0] * tokens, blocks=blocks[row::batch]) for row in range(batch)]
    spans = [Span(request, tokens - 1, tokens) for request in requests]
    [segment] = Batch(spans, {(0, "latent"): plane}, block_size).segments
    with torch.cuda.device(device):
        ours = _graphed(lambda: attend(queries, plane, _RANK, segment, Pattern(), 192**-0.5))
        limit = _bandwidth(device)
    rate = batch * tokens * plane[0].nbytes / ours
    return {
        "hardware": hardware(device),
        "tokens": tokens,
        "batch": batch,
        "us": ours * 1e6,
        "gb_per_s": rate / 1e9,
        "limit_gb_per_s": limit / 1e9,
        "of_limit": rate / limit,
    }


def _bandwidth(device: torch.device) -> float:
    """Bytes per second, read and written: the better of a large copy and a large sum."""
    source = torch.randn(1 << 29, device=device)
    target = torch.empty_like(source)
    # Not in a graph, where a copy runs a third slower and would flatter us.
    copy, read = _seconds(lambda: target.copy_(source)), _seconds(source.sum)
    return source.nbytes / min(copy / 2, read)


def _graphed(work: Callable[[], object]) -> float:
    """In a graph, as the engine runs it, so that Python's time to launch does not count."""
    work()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        for _ in range(_LAUNCHES):
            work()
    return _seconds(graph.replay) / _LAUNCHES


def _seconds(work: Callable[[], object]) -> float:
    times = []
    for _ in range(9):
        began, ended = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        work()  # Keeps the device busy while the timed one is launched.
        began.record()
        work()
        ended.record()
        ended.synchronize()
        times.append(began.elapsed_time(ended))
    return float(median(times)) / 1e3


def memory(settings: EngineSettings, tokens: int) -> Figures:
    """The most that a prompt takes beyond the weights and the pool, as its length doubles."""
    with prepared(settings, tokens) as settings, closing(Engine(settings)) as engine:
        device, peaks = engine.cache.device, {}
        generate(engine, [new_prompt(engine, tokens)], 2)  # Libraries keep their workspaces.
        for length in (max(tokens >> halvings, 1) for halvings in (2, 1, 0)):
            torch.cuda.reset_peak_memory_stats(device)
            resting = torch.cuda.memory_allocated(device)
            generate(engine, [new_prompt(engine, length)], 2)
            peaks[f"mib_at_{length}"] = (torch.cuda.max_memory_allocated(device) - resting) / 2**20
    return {
        "hardware": hardware(device),
        **peaks,
        "growth": max(peaks.values()) / min(peaks.values()),
    }
