"""The time to first token of a prompt, computed and then loaded from the store."""

import random
import time
from collections.abc import Callable
from statistics import median

from kvtransfer.errors import TransferError
from kvtransfer.layout.canonical import ENTRY_TOKENS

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
