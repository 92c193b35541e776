"""The workers that a router knows, and the state of each."""

import asyncio
import logging
import time
from collections.abc import Mapping
from contextlib import aclosing, suppress
from statistics import fmean
from typing import Self

from kvtransfer.client import AsyncWorkerClient
from kvtransfer.errors import KVTransferError, PeerUnavailableError
from kvtransfer.model.fingerprint import Fingerprint, Side, fields_of
from kvtransfer_services.router.backends.vllm.client import VllmClient
from kvtransfer_services.router.fleet.compatibility import misfits
from kvtransfer_services.router.fleet.discovery import Target
from kvtransfer_services.router.fleet.groups import Group, groups_of
from kvtransfer_services.router.fleet.worker import Claim, Worker
from kvtransfer_services.router.http.tls import client_context
from kvtransfer_services.router.settings import RouterSettings

log = logging.getLogger(__name__)

ROLES = ("prefill", "decode")
REDIAL_INTERVAL = 0.25
LOOKUP_INTERVAL = 2.0
DESCRIBE_TIMEOUT = 2.0

Listing = tuple[str, Target]
"""A role, and an address or a name."""


class Fleet:
    """Finds and watches its workers while it is entered."""

    def __init__(self, settings: RouterSettings, config: Mapping[str, object]) -> None:
        self._settings = settings
        self._model = Side("in the router", str(Fingerprint.of(config, "")), fields_of(config))
        self._found: dict[Listing, list[Target]] = {listing: [] for listing in settings.listings}
        self._listed: set[Listing] = set()
        self._workers: dict[Listing, Worker] = {}
        self._watches: dict[Worker, asyncio.Task[None]] = {}
        self._lookups: list[asyncio.Task[None]] = []
        secure = any(target.scheme == "https" for _, target in self._found)
        self._tls = client_context(settings.trust) if secure else None
        self._was_complete = False
        self._max_model_len = 0
        self.unresolved: dict[Listing, str] = {}
        """Names that stand for no worker, and why."""
        self.ready: dict[str, list[Worker]] = {role: [] for role in ROLES}
        self.groups: list[Group] = []
        self.changed = asyncio.Event()
        """Set whenever a request that waits for a decode worker should look again."""
        self.deserted_at: float | None = time.monotonic()
        """Since when no decode worker has been ready."""

    async def __aenter__(self) -> Self:
        for role, target in self._found:
            if target.is_name:
                self.unresolved[role, target] = "it is being looked up"
                self._lookups.append(asyncio.create_task(self._keep_looking_up(role, target)))
            else:
                self._found[role, target] = [target]
        await self._reconcile()
        return self

    async def __aexit__(self, *_: object) -> None:
        for task in (*self._lookups, *self._watches.values()):
            task.cancel()
        await asyncio.gather(*(worker.client.close() for worker in self.workers))

    @property
    def workers(self) -> list[Worker]:
        return list(self._workers.values())

    @property
    def roles(self) -> list[str]:
        """Those under which anything is listed."""
        return sorted({role for role, _ in self._found})

    @property
    def missing_roles(self) -> list[str]:
        return [role for role in self.roles if not self.ready[role]]

    @property
    def is_ready(self) -> bool:
        """At first every role needs a worker. Later, decode alone can serve."""
        return self._was_complete and bool(self.ready["decode"])

    @property
    def max_model_len(self) -> int:
        """The most tokens that every ready decode worker takes, so that any can take over."""
        if not self.ready["decode"]:
            raise PeerUnavailableError("no decode worker is ready")
        return self._max_model_len

    async def refresh(self, worker: Worker) -> None:
        """Ask for its counters, without waiting long for a frozen worker."""
        # One that is no longer listed may be closed at any moment, and must not be kept from it.
        if worker.info and not worker.silence and worker.listing in self._listed:
            with suppress(TimeoutError, KVTransferError):
                async with asyncio.timeout(DESCRIBE_TIMEOUT):
                    with Claim(worker, 0, seats=0):
                        worker.info = await worker.client.describe()

    async def _keep_looking_up(self, role: str, name: Target) -> None:
        while True:
            try:
                await self._look_up(role, name)
                await self._reconcile()
            except Exception:  # Without this task, no new worker would ever be found.
                log.exception("could not look for %s workers at %s", role, name)
            await asyncio.sleep(LOOKUP_INTERVAL)

    async def _look_up(self, role: str, name: Target) -> None:
        listing = role, name
        try:
            self._found[listing] = await name.resolve()
            self.unresolved.pop(listing, None)
        except OSError as error:
            # An outage of the name server must not take workers that still answer.
            workers = (self._workers.get((role, at)) for at in self._found[listing])
            kept = self._found[listing] = [w.target for w in workers if w and not w.silence]
            reason = f"the name does not resolve: {error}"
            if not kept and reason != self.unresolved.get(listing):
                log.info("waiting for %s workers at %s: %s", role, name, reason)
                self.unresolved[listing] = reason

    async def _reconcile(self) -> None:
        """Watch each listed address, and let go of the others once their requests have ended."""
        listed = [(role, at) for (role, _), found in self._found.items() for at in found]
        self._listed = set(listed)
        for role, target in listed:
            if (role, target) not in self._workers:
                client = self._dial(target)
                worker = Worker(target=target, role=role, client=client, on_room=self.changed.set)
                self._workers[role, target] = worker
                self._watches[worker] = asyncio.create_task(self._watch(worker))
        unlisted = self._workers.keys() - self._listed
        gone = [self._workers.pop(each) for each in unlisted if not self._workers[each].claims]
        self._judge()
        for worker in gone:
            worker.become("gone")
            self._watches.pop(worker).cancel()
        await asyncio.gather(*(worker.client.close() for worker in gone))

    def _dial(self, target: Target) -> AsyncWorkerClient:
        trust, peer_timeout = self._settings.trust, self._settings.peer_timeout
        if target.scheme:
            return VllmClient(target, trust, peer_timeout, self._tls)
        return AsyncWorkerClient(str(target), trust=trust, peer_timeout=peer_timeout)

    async def _watch(self, worker: Worker) -> None:
        while True:
            silence = "it ended its reports"
            try:
                async with aclosing(worker.client.watch()) as reports:
                    async for report in reports:
                        if worker.hear(report):
                            self._judge()
            except KVTransferError as error:
                silence = str(error)
            except Exception as error:  # Unwatched, it would look ready for ever.
                silence = f"its report could not be read: {error!r}"
            if silence != worker.silence:
                worker.silence = silence
                self._judge()
            await asyncio.sleep(REDIAL_INTERVAL)

    def _judge(self) -> None:
        """Derive every worker's state from what is known of them all."""
        # A newcomer must not look as if it had been spared all the work so far.
        level = fmean([worker.computed for worker in self.ready["prefill"]] or [0])
        live = {}
        for worker in self.workers:
            if worker.state != "ready" and worker.role == "prefill":
                worker.computed = level
            if worker.silence:
                worker.become("unreachable", worker.silence)
            elif worker.kind is None:
                continue
            elif worker.draining:
                worker.become("draining", "it was told to stop")
            elif worker.listing not in self._listed:
                worker.become("draining", "its name no longer resolves to it")
            else:
                live[worker] = worker.role, worker.kind
        fit: dict[str, Worker] = {}
        for worker, reason in zip(live, misfits(self._model, list(live.values())), strict=True):
            assert worker.info
            if reason:
                worker.become("incompatible", reason)
            elif (twin := fit.setdefault(worker.info.incarnation, worker)) is not worker:
                worker.become("duplicate", f"it is another address of {twin.address}")
        self._enlist(list(fit.values()))

    def _enlist(self, fit: list[Worker]) -> None:
        self.groups, roles = groups_of(fit), {worker.role for worker in fit}
        for group in self.groups:
            # With no decode worker at all, it is not prefill that is out of step.
            reason = group.reason if "decode" in roles else None
            for worker in (*group.prefill, *group.decode):
                worker.become("waiting" if reason else "ready", reason)
        self.ready = {r: [w for w in fit if (w.role, w.state) == (r, "ready")] for r in ROLES}
        limits = [worker.info.max_model_len for worker in self.ready["decode"] if worker.info]
        self._max_model_len = min(limits, default=0)
        self._was_complete = self._was_complete or roles.issuperset(self.roles)
        self.deserted_at = None if limits else self.deserted_at or time.monotonic()
        self.changed.set()
