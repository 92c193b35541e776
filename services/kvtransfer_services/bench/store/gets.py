"""A get from a store in another process, beside its limit: a direct pull, or a plain read."""

import os
import random
import re
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from statistics import median

import numpy as np
import torch

from kvtransfer import Connector, PagedCache, Prompt, StoreClient, Ticket
from kvtransfer.errors import CorruptDataError
from kvtransfer_services.bench.store.mooncake import mooncake_get
from kvtransfer_services.bench.transfer import pattern
from kvtransfer_services.bench.transfer.shapes import SHAPES
from kvtransfer_services.bench.transfer.source import SourceProcess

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
