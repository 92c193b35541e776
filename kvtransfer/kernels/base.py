"""What a device must offer to run plans."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import AbstractContextManager

import torch

from kvtransfer.plan import Copy


class Kernel(ABC):
    """Compiled when it is built. Safe to share among threads. It trusts every address."""

    device: torch.device
    threads: int = 1
    """How many of the host's threads a copy may keep busy."""

    def attach_thread(self) -> None:  # noqa: B027
        """Call it first on a new thread. CUDA would otherwise make a context on GPU 0 for it."""

    @abstractmethod
    def run(self, copies: Sequence[Copy]) -> None:
        """Return once every byte has landed, or nothing can land any more."""

    @abstractmethod
    def fence(self) -> torch.cuda.Event | None:
        """Mark the work queued on the caller's current stream. None if there is none left."""

    @abstractmethod
    def stream(self) -> AbstractContextManager[object]:
        """Within this, torch's operations are ordered with `run`, apart from the engine's."""

    @abstractmethod
    def close(self) -> None: ...
