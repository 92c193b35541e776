"""One worker, as a router knows it."""

import asyncio
import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Self

from kvtransfer.client import AsyncWorkerClient, Report, WorkerInfo
from kvtransfer_services.router.fleet.compatibility import Kind, kind_of
from kvtransfer_services.router.fleet.discovery import Target
from kvtransfer_services.router.fleet.index import Chain, KeySpace, PrefixIndex
from kvtransfer_services.router.scheduling.balancer import Standing
from kvtransfer_services.router.scheduling.request import Order

log = logging.getLogger(__name__)

LINGER = 1.0
"""Seconds for which a finished request's blocks are taken to be cached, while the worker's report
of them is on its way. A program's next turn can be faster than that report."""


@dataclass(eq=False, kw_only=True)
class Worker(Standing):
    target: Target
    role: str
    client: AsyncWorkerClient
    on_room: Callable[[], None]
    """Called when it may have room for another request."""
    state: str = "unknown"
    reason: str | None = None
    """Why it is not ready."""
    info: WorkerInfo | None = None
    """From its reports. It outlives the worker."""
    kind: Kind | None = None
    silence: str | None = None
    """Why its reports have stopped, if they have."""
    draining: bool = False
    claims: int = 0
    _others: tuple[int, int] = (0, 0)

    @property
    def address(self) -> str:
        return str(self.target)

    @property
    def model(self) -> str:
        """Its fingerprint, as its reports last gave it."""
        return self.space.model

    @property
    def listing(self) -> tuple[str, Target]:
        return self.role, self.target

    def hear(self, report: Report) -> bool:
        """Returns whether its state may have changed."""
        if info := report.info:
            # It may have restarted or changed its weights, so this report replaces all before it.
            layout, self.index, self.silence = info.layout, PrefixIndex(), None
            role = self.role if info.role == "both" else info.role
            self.info, self.kind = info, kind_of(role, info.layouts, info.allow_lossy)
            self.uses_store = bool(info.store)
            self.space = KeySpace(layout.model, layout.planes[0].dtype, info.block_size)
        self.index.update(report.stored, report.evicted)
        (requests, backlog), self._others = self._others, (report.requests, report.backlog)
        self.requests += report.requests - requests
        self.backlog += report.backlog - backlog
        if report.requests < requests:
            self.on_room()
        was_draining, self.draining = self.draining, report.draining
        return info is not None or self.draining != was_draining

    def become(self, state: str, reason: str | None = None) -> None:
        changed = state != self.state or (self.info is None and reason != self.reason)
        self.state, self.reason = state, reason
        if not changed:
            return
        if state not in ("unreachable", "incompatible", "waiting"):
            log.info("%s worker %s is %s", self.role, self.address, state)
        elif self.info is None:  # Daemons start in any order, so this is no cause for alarm.
            if "Connection refused" in (reason or ""):
                reason = f"nothing listens on port {self.target.watched.port} yet"
            log.info("waiting for %s worker %s: %s", self.role, self.address, reason)
        else:
            log.warning("%s worker %s is %s: %s", self.role, self.address, state, reason)

    def takes(self, tokens: int) -> bool:
        """Whether it has a seat for a request that may grow this long."""
        info = self.info
        return bool(info and self.requests < info.max_requests and tokens <= info.max_model_len)

    def expect(self, chain: Chain) -> Callable[[], object]:
        """Count a prompt as cached here, until shortly after the result is called."""
        forget = self.index.expect(chain)
        return lambda: asyncio.get_running_loop().call_later(LINGER, forget)

    @contextmanager
    def prefilling(self, order: Order, cached: int) -> Iterator["Claim"]:
        """Keep the books of a prefill that it is given."""
        lacking = len(order.context) - cached
        self.computed += lacking
        settle = self.expect(order.chains[self.space])
        try:
            with Claim(self, lacking) as claim:
                yield claim
        finally:
            settle()


class Claim:
    """What one call adds to a worker's load. Workers report only what other routers add."""

    def __init__(self, worker: Worker, tokens: int, *, seats: int = 1) -> None:
        self.worker, self._seats, self._tokens, self._open = worker, seats, 0, True
        worker.claims += 1
        worker.requests += seats
        self.resize(tokens)

    def resize(self, tokens: int) -> None:
        if self._open:
            self.worker.backlog += tokens - self._tokens
            self._tokens = tokens

    def close(self) -> None:
        if self._open:
            self.resize(0)
            self._open = False
            self.worker.claims -= 1
            self.worker.requests -= self._seats
            self.worker.on_room()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
