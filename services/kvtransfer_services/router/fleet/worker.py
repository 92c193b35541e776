"""One worker, as a router knows it."""

import asyncio
import logging
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from functools import cached_property

from kvtransfer import AsyncWorkerClient, Report, WorkerInfo
from kvtransfer.client.values import EMBEDDED, SGLANG, VLLM
from kvtransfer_services.router.fleet.compatibility import WorkerSpec, spec_of
from kvtransfer_services.router.fleet.discovery import Target
from kvtransfer_services.router.fleet.index import Chain, KeySpace, PrefixIndex

log = logging.getLogger(__name__)

REPORT_DELAY = 1.0
"""The seconds for which a finished request's blocks count as cached, while the worker's report of
them is on its way. A program's next turn can be faster than that report."""
_NO_SPACE = KeySpace("", "", 1)


@dataclass(eq=False, kw_only=True)
class WorkerState:
    """A worker's cache and load, which is all that a routing policy needs. It has no socket."""

    space: KeySpace = _NO_SPACE
    index: PrefixIndex = field(default_factory=PrefixIndex)
    requests: int = 0
    backlog: int = 0
    chosen_at: int = 0
    uses_store: bool = False
    computed: float = 0
    """The tokens that it was lately given to prefill."""

    def add_load(self, requests: int, tokens: int) -> None:
        self.requests += requests
        self.backlog += tokens


@dataclass(eq=False)
class RemoteWorker(WorkerState):
    """A worker of the fleet: its client, and what its reports have said."""

    target: Target
    role: str
    client: AsyncWorkerClient
    on_room: Callable[[], None]
    """Called when it may have room for another request."""
    state: str = "unknown"
    reason: str | None = None
    """Why it is not ready."""
    info: WorkerInfo | None = None
    """Its latest description of itself, which is kept after it has gone."""
    spec: WorkerSpec | None = None
    watch_error: str | None = None
    """Why its reports have stopped, if they have."""
    draining: bool = False
    is_listed: bool = True
    is_drained: bool = False
    """Whether an operator has drained it."""
    open_calls: int = 0
    _others: tuple[int, int] = (0, 0)
    """The requests and the backlog that other routers have put on it."""

    @cached_property
    def address(self) -> str:
        return str(self.target)

    @property
    def model(self) -> str:
        """Its fingerprint, as its reports last gave it."""
        return self.space.model

    @property
    def engine(self) -> str:
        """Its engine's name. A worker of the first release gives none, but its address shows it."""
        return (self.info and self.info.engine) or (VLLM if self.target.scheme else EMBEDDED)

    @property
    def max_model_len(self) -> int:
        return self.info.max_model_len if self.info else 0

    @property
    def others_requests(self) -> int:
        return self._others[0]

    @property
    def needs_prefill(self) -> bool:
        """Whether it is a decode worker that cannot compute a prompt itself."""
        return self.role == "decode" and self.engine == SGLANG

    def on_report(self, report: Report) -> bool:
        """Apply a report, and return whether the worker's state may have changed."""
        if info := report.info:
            # It may have restarted or changed its weights, so this report replaces all before it.
            layout, self.index, self.watch_error = info.layout, PrefixIndex(), None
            self.info = info
            self.take_role(self.role)
            self.uses_store = bool(info.store)
            self.space = KeySpace(layout.model, layout.planes[0].dtype, info.block_size)
        self.index.update(report.stored, report.evicted)
        (requests, backlog), self._others = self._others, (report.requests, report.backlog)
        self.add_load(report.requests - requests, report.backlog - backlog)
        if report.requests < requests:
            self.on_room()
        was_draining, self.draining = self.draining, report.draining
        return info is not None or self.draining != was_draining

    def take_role(self, role: str) -> None:
        self.role = role
        if info := self.info:
            self.spec = spec_of(
                role if info.role == "both" else info.role, info.layouts, info.allow_lossy
            )

    def set_state(self, state: str, reason: str | None = None) -> None:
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

    def has_room(self, tokens: int) -> bool:
        """Say whether it can take a request that may grow this long."""
        info = self.info
        return bool(info and self.requests < info.max_requests and tokens <= info.max_model_len)

    def expect(self, chain: Chain) -> Callable[[], object]:
        """Count a prompt as cached here, until shortly after the result is called."""
        forget = self.index.expect(chain)
        return lambda: asyncio.get_running_loop().call_later(REPORT_DELAY, forget)


class Reservation(AbstractContextManager["Reservation"]):
    """What one call of ours adds to a worker's load. Workers report only what other routers add.

    While it is open, even with no load, the fleet does not close the worker's client.
    """

    def __init__(self, worker: RemoteWorker, tokens: int = 0, *, requests: int = 1) -> None:
        self.worker, self._requests, self._tokens, self._open = worker, requests, tokens, True
        worker.open_calls += 1
        worker.add_load(requests, tokens)

    def resize(self, tokens: int) -> None:
        if self._open:
            self.worker.add_load(0, tokens - self._tokens)
            self._tokens = tokens

    def __exit__(self, *_: object) -> None:
        if self._open:
            self._open = False
            self.worker.open_calls -= 1
            self.worker.add_load(-self._requests, -self._tokens)
            self.worker.on_room()
