"""The other work in a process that moves KV, as an engine would do it."""

import threading
import time
from typing import Literal

import torch

Kind = Literal["idle", "ops", "python"]
"""Nothing; tiny torch operations, as a model runner issues; or pure Python, as in a scheduler."""


class Load:
    """A thread that works between `start` and `stop`, and counts its steps."""

    def __init__(self, kind: Kind) -> None:
        self._kind, self._working, self._steps, self._began = kind, threading.Event(), 0, (0, 0.0)
        if kind != "idle":
            threading.Thread(target=self._work, daemon=True).start()

    def _work(self) -> None:
        small = torch.ones(8)
        while self._working.wait():
            if self._kind == "ops":
                small.add_(0)
            sum(range(200))
            self._steps += 1

    def start(self) -> None:
        self._began = self._steps, time.perf_counter()
        self._working.set()

    def stop(self) -> tuple[int, float]:
        """Return the steps since `start`, and the seconds."""
        self._working.clear()
        return self._steps - self._began[0], time.perf_counter() - self._began[1]
