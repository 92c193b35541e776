"""How much of a device's memory this process could still take, and how much it keeps."""

import ctypes

import torch

from kvtransfer import host

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def free_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        free, _ = torch.cuda.mem_get_info(device)
        return free
    return host.free_memory()


def keep_freed_memory() -> None:
    """Or glibc gives back each layer's activations, and page faults take a tenth of a prefill."""
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(_M_MMAP_THRESHOLD, 32 << 20)
        mallopt(_M_TRIM_THRESHOLD, 256 << 20)
