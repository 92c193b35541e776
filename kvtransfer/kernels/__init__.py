"""Runs a plan's copies, with one kernel for each kind of device."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext

import torch

from kvtransfer import host
from kvtransfer.errors import ConfigError
from kvtransfer.plan import Copy

_DEFAULT_THREADS = 8
"""More threads than this seldom add memory bandwidth."""


class Kernel(ABC):
    """Runs copies on one device, and trusts every address. Safe to share among threads."""

    device: torch.device
    threads: int = 1
    """How many of the host's threads a copy may keep busy."""

    def attach_thread(self) -> None:  # noqa: B027
        """Bind a new thread to the device. CUDA would otherwise make it a context on GPU 0."""

    @abstractmethod
    def run(self, copies: Sequence[Copy]) -> None:
        """Run the copies. Return once every byte has landed, or nothing can land any more."""

    def fence(self) -> torch.cuda.Event | None:
        """Mark the work queued on the caller's current stream. None if there is none left."""
        return None

    def stream(self) -> AbstractContextManager[object]:
        """Return a context in which torch's work is ordered with `run`, apart from the engine's."""
        return nullcontext()

    @abstractmethod
    def close(self) -> None: ...


def kernel_for(device: torch.device, threads: int | None = None) -> Kernel:
    """Return the device's kernel, compiled now so that no request has to wait for that."""
    if device.type == "cuda":
        from kvtransfer.kernels.cuda import CudaKernel

        return CudaKernel(device)
    if threads is not None and threads < 1:
        raise ConfigError(f"threads is {threads}; it must be 1 or more")
    from kvtransfer.kernels.cpu import CpuKernel

    return CpuKernel(threads or min(host.cores(), _DEFAULT_THREADS))
