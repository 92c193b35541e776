"""A pool in host memory that readers on this host can map, as they can map one on a GPU.

Private memory works too, but the system must copy it for them, which is slower and needs the
right to trace its owner.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from kvtransfer.cache import PagedCache, memfd
from kvtransfer.cache.paged import allocate_bytes


class SharedAllocation(TorchFunctionMode):
    """Puts vLLM's pool in shared memory. vLLM makes it here, as a flat `torch.zeros` of int8."""

    def __init__(self) -> None:
        self._files: dict[int, memfd.SharedFile | None] = {}

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: object,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        flat = len(args) == 1 and isinstance(args[0], int) and args[0] > 0
        if not (func is torch.zeros and flat and kwargs.get("dtype") is torch.int8):
            return func(*args, **kwargs)
        memory, file = allocate_bytes(args[0], "cpu", "lower --kv-cache-memory-bytes")
        self._files[memory.data_ptr()] = file
        return memory.view(torch.int8)

    def share(self, cache: PagedCache) -> None:
        """Give the cache the file behind its memory. A pool made in another way stays private."""
        starts = {tensor.untyped_storage().data_ptr() for tensor in cache.tensors}
        if len(starts) == 1:
            cache.file = self._files.get(starts.pop())
