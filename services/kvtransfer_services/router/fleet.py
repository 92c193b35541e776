"""The workers that a router knows, and the state of each."""

import asyncio
import itertools
import logging
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Self

from kvtransfer.client import AsyncWorkerClient, WorkerInfo
from kvtransfer.errors import KVTransferError, PeerUnavailableError
from kvtransfer_services.router import policy
from kvtransfer_services.router.settings import RouterSettings

log = logging.getLogger(__name__)

POLL_INTERVAL = 0.5
REFRESH_TIMEOUT = 2.0


@dataclass(eq=False)
class Worker:
    address: str
    role: str
    client: AsyncWorkerClient
    state: str = "unknown"
    """After the first poll: "ready", "unreachable" or "incompatible"."""
    reason: str | None = None
    """Why it is not ready."""
    info: WorkerInfo | None = None
    """Its last answer. It outlives the worker, so that a death never changes the agreed model."""
    load: int = 0
    asking: asyncio.Lock = field(default_factory=asyncio.Lock)
    """One question at a time, or an older answer could replace a newer one."""

    def become(self, state: str, reason: str | None = None) -> None:
        changed, self.state, self.reason = state != self.state, state, reason
        if not changed:
            return
        if reason is None:
            log.info("%s worker %s is %s", self.role, self.address, state)
        elif self.info is None:  # Daemons start in any order, so this is no cause for alarm.
            log.info("waiting for %s worker %s; /cluster says why", self.role, self.address)
        else:
            log.warning("%s worker %s is %s: %s", self.role, self.address, state, reason)

    @contextmanager
    def serving(self) -> Iterator[AsyncWorkerClient]:
        """Counts as load. A worker that fails to answer gets no traffic until it answers a poll."""
        self.load += 1
        try:
            yield self.client
        except PeerUnavailableError as error:
            self.become("unreachable", str(error))
            raise
        finally:
            self.load -= 1


class Fleet:
    """Polls its workers while it is entered."""

    def __init__(self, settings: RouterSettings, fingerprint: str) -> None:
        self._settings = settings
        self._own_model = self._model = fingerprint
        self._turns = {"prefill": itertools.count(), "decode": itertools.count()}
        self._polls: list[asyncio.Task[None]] = []
        self._was_complete = False
        self.workers: list[Worker] = []

    async def __aenter__(self) -> Self:
        settings = self._settings
        for role, addresses in (("prefill", settings.prefill), ("decode", settings.decode)):
            for address in dict.fromkeys(addresses):
                worker = Worker(address, role, AsyncWorkerClient(address, token=settings.token))
                self.workers.append(worker)
                self._polls.append(asyncio.create_task(self._poll(worker)))
        return self

    async def __aexit__(self, *_: object) -> None:
        for poll in self._polls:
            poll.cancel()
        await asyncio.gather(*(worker.client.close() for worker in self.workers))

    @property
    def is_ready(self) -> bool:
        """At first every role needs a worker. Later, decode alone can serve."""
        return self._was_complete and bool(self.ready("decode"))

    @property
    def max_model_len(self) -> int:
        """The most tokens that any ready decode worker can be given."""
        limits = [worker.info.max_model_len for worker in self.ready("decode") if worker.info]
        if not limits:
            raise PeerUnavailableError("no decode worker is ready")
        return min(limits)

    def ready(self, role: str) -> list[Worker]:
        return [w for w in self.workers if w.role == role and w.state == "ready"]

    def pick(self, role: str) -> Worker:
        ready = {worker.address: worker for worker in self.ready(role)}
        if not ready:
            raise PeerUnavailableError(f"no {role} worker is ready")
        candidates = [policy.Candidate(worker.address, worker.load) for worker in ready.values()]
        return ready[policy.least_loaded(candidates, next(self._turns[role])).address]

    async def refresh(self) -> None:
        """Bring the counters up to date, without waiting long for a frozen worker."""
        with suppress(TimeoutError):
            async with asyncio.timeout(REFRESH_TIMEOUT):
                await asyncio.gather(*map(self._ask, self.ready("prefill") + self.ready("decode")))

    async def _poll(self, worker: Worker) -> None:
        while True:
            await self._ask(worker)
            await asyncio.sleep(POLL_INTERVAL)

    async def _ask(self, worker: Worker) -> None:
        try:
            async with worker.asking:
                before, worker.info = worker.info, await worker.client.describe()
        except KVTransferError as error:
            worker.become("unreachable", str(error))
            return
        if before is None or before.layout.model != worker.info.layout.model:
            self._agree()
        self._judge(worker)
        if not self._was_complete:
            self._was_complete = all(map(self.ready, {worker.role for worker in self.workers}))

    def _agree(self) -> None:
        reported = [worker.info.layout.model for worker in self.workers if worker.info]
        self._model = policy.agreed_model(self._own_model, reported)
        for worker in self.workers:
            if worker.state in ("ready", "incompatible"):
                self._judge(worker)

    def _judge(self, worker: Worker) -> None:
        assert worker.info is not None
        reason = policy.misfit(worker.info, worker.role, self._model)
        worker.become("incompatible" if reason else "ready", reason)
