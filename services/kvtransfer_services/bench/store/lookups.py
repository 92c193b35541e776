"""Whether a lookup takes longer in a fuller store."""

import random
import time
from contextlib import ExitStack
from statistics import median

from kvtransfer import Connector, KVLayout, PagedCache, Part, Prompt, StoreClient
from kvtransfer.errors import CorruptDataError
from kvtransfer_services.store.daemon import StoreDaemon
from kvtransfer_services.store.settings import StoreSettings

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
