"""Run a plan: one kernel for each kind of device."""

import torch

from kvtransfer import host
from kvtransfer.errors import ConfigError
from kvtransfer.kernels.base import Kernel

__all__ = ["Kernel", "kernel_for"]

_DEFAULT_THREADS = 8
"""More threads than this seldom add memory bandwidth."""


def kernel_for(device: torch.device, threads: int | None = None) -> Kernel:
    """Compiles the kernel now, so that no request has to."""
    if device.type == "cuda":
        from kvtransfer.kernels.cuda import CudaKernel

        return CudaKernel(device)
    if threads is not None and threads < 1:
        raise ConfigError(f"threads is {threads}; it must be 1 or more")
    from kvtransfer.kernels.cpu import CpuKernel

    return CpuKernel(threads or min(host.cores(), _DEFAULT_THREADS))
