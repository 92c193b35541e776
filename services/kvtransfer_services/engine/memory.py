"""How much of a device's memory this process could still take, and how much it keeps."""

import ctypes
import os
import re
from contextlib import suppress
from pathlib import Path

import torch

_MEMINFO, _CGROUP = Path("/proc/meminfo"), Path("/sys/fs/cgroup")
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def free_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        free, _ = torch.cuda.mem_get_info(device)
        return free
    bounds = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    with suppress(OSError, ValueError):
        bounds.append(_field(_MEMINFO, "MemAvailable:") << 10)
    with suppress(OSError, ValueError):  # A container's limit, less what it cannot reclaim.
        held = sum(_field(_CGROUP / "memory.stat", name) for name in ("anon", "shmem"))
        bounds.append(int((_CGROUP / "memory.max").read_text()) - held)
    return min(bounds)


def keep_freed_memory() -> None:
    """Or glibc gives back each layer's activations, and page faults take a tenth of a prefill."""
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(_M_MMAP_THRESHOLD, 32 << 20)
        mallopt(_M_TRIM_THRESHOLD, 256 << 20)


def _field(path: Path, name: str) -> int:
    [value] = re.findall(rf"^{name} +(\d+)", path.read_text(), re.MULTILINE)
    return int(value)
