"""Move one request's KV between two processes, through the public interface, and time it."""

import random
import time
from collections.abc import Callable
from dataclasses import dataclass
from statistics import median

import torch

from kvtransfer import Connector, PagedCache, Receipt, Ticket
from kvtransfer.errors import ConfigError
from kvtransfer_services.bench import pattern
from kvtransfer_services.bench.limit import ContiguousCopy
from kvtransfer_services.bench.shapes import SHAPES, Shape
from kvtransfer_services.bench.source import source_process

_WARM_UPS = 2


@dataclass(frozen=True)
class Result:
    shape: str
    device: str
    threads: int
    transport: str
    bytes: int
    median_ms: float
    """From the call of `pull` to its confirmed result."""
    gb_per_s: float
    limit_ms: float
    limit_gb_per_s: float
    of_limit: float
    verified: bool
    kernel_ms: float | None = None
    """On a GPU over `local`: the copy kernel alone, and the contiguous copy, by the GPU's clock."""
    limit_kernel_ms: float | None = None


class _Puller:
    """Pulls the shape between newly drawn blocks, and checks what arrived."""

    def __init__(
        self, shape: Shape, connector: Connector, offer: Callable[[list[int]], Ticket]
    ) -> None:
        self._shape, self._connector, self._offer = shape, connector, offer
        self._layouts = shape.source, shape.destination
        self._tokens, self._random = list(range(shape.tokens)), random.Random(0)
        self.intact = True

    def pull(self) -> tuple[float, Receipt]:
        shape, cache = self._shape, self._connector.cache
        theirs, ours = (
            self._random.sample(range(shape.pool_blocks(at)), at.groups[0].blocks(shape.tokens))
            for at in self._layouts
        )
        if cache.device.type == "cuda":
            torch.cuda.synchronize(cache.device)
        ticket = self._offer(theirs)
        began = time.perf_counter()
        receipt = self._connector.pull(ticket, self._tokens, ours).result()
        seconds = time.perf_counter() - began
        self.intact &= pattern.check_and_clear(cache, self._layouts[0], theirs, ours, shape.tokens)
        if cache.device.type == "cuda":
            torch.cuda.synchronize(cache.device)
        return seconds, receipt


def measure(name: str, transport: str, device: str, threads: int, repeats: int) -> Result:
    if name not in SHAPES:
        raise ConfigError(f"shape {name!r} is unknown; choose from {', '.join(SHAPES)}")
    torch.set_num_threads(1)  # torch's idle threads spin, and would steal from the timed copy.
    shape = SHAPES[name]
    cache = PagedCache.allocate(shape.destination, shape.pool_blocks(shape.destination), device)
    with (
        Connector(cache, transport=transport, threads=threads) as connector,
        source_process(name, device, threads) as offer,
    ):
        puller = _Puller(shape, connector, offer)
        _, receipt = puller.pull()
        limit = ContiguousCopy(receipt.bytes, cache.device, threads)
        # In turns, so that whatever else the machine does falls on both.
        pairs = [(puller.pull()[0], limit.seconds()) for _ in range(_WARM_UPS + repeats)]
        ours, best = (median(times) for times in zip(*pairs[_WARM_UPS:], strict=True))
        on_gpu = cache.device.type == "cuda" and receipt.transport == "local"
        kernels = _device_times(puller, limit, repeats) if on_gpu else ()
    return Result(
        name,
        torch.cuda.get_device_name(cache.device) if cache.device.type == "cuda" else "cpu",
        threads,
        receipt.transport,
        receipt.bytes,
        ours * 1e3,
        receipt.bytes / ours / 1e9,
        best * 1e3,
        receipt.bytes / best / 1e9,
        best / ours,
        puller.intact and pattern.is_clear(cache),
        *kernels,
    )


def _device_times(puller: _Puller, limit: ContiguousCopy, repeats: int) -> tuple[float, float]:
    """Apart from the timed runs, since the profiler slows the host down."""

    def milliseconds(work: Callable[[], object], kernel: str) -> float:
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
            for _ in range(repeats):
                work()
        events = [event for event in profile.events() or () if event.name.startswith(kernel)]
        return float(median(event.device_time for event in events)) / 1e3

    return milliseconds(puller.pull, "_copy"), milliseconds(limit.seconds, "Memcpy DtoD")
