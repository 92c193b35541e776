"""The limit of any transfer: one contiguous copy of as many bytes."""

import ctypes
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import cycle, pairwise

import torch

_MIN_SPAN = 512 << 20
"""Copies take turns over at least this much memory, so that none is served from a cache."""


class ContiguousCopy:
    def __init__(self, size: int, device: torch.device, threads: int) -> None:
        slots = max(2, _MIN_SPAN // size)
        src = torch.empty(slots, size // 8, dtype=torch.int64, device=device).random_()
        self._pairs = cycle(zip(src, src.clone(), strict=True))
        self._cuts = list(pairwise(size * part // threads for part in range(threads + 1)))
        self._helpers = ThreadPoolExecutor(threads)

    def seconds(self) -> float:
        src, dst = next(self._pairs)
        began = time.perf_counter()
        if src.is_cuda:
            dst.copy_(src)
            torch.cuda.synchronize(src.device)
        else:
            parts = [(dst.data_ptr() + a, src.data_ptr() + a, b - a) for a, b in self._cuts]
            others = [self._helpers.submit(ctypes.memmove, *part) for part in parts[1:]]
            ctypes.memmove(*parts[0])
            for other in others:
                other.result()
        return time.perf_counter() - began
